"""Aravis's fake GigE camera and its host, in two new network namespaces joined by a veth pair."""

import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

SERIAL = "GV01"
CAMERA_SCRIPT = f"""
import sys, gi
gi.require_version("Aravis", "0.8")
from gi.repository import Aravis
server = Aravis.GvFakeCamera.new("camera0", "{SERIAL}")
camera = server.get_fake_camera()
for line in sys.stdin:
    print(eval(line), flush=True)
"""
TRIGGER_SOURCE_REGISTER, TRIGGER_SOFTWARE_REGISTER, EXPOSURE_REGISTER = 0x304, 0x30C, 0x120


class GigENetwork(ExitStack):
    """`python` is an interpreter in the host's namespace, where discovery reaches nothing else."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        pytest.importorskip("gi")
        if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
            pytest.skip("creating a network namespace needs root")
        self._host, self._camera = self._create_namespace(), self._create_namespace()
        peer = f"peer name camera0 netns {self._camera[2]}"
        self._run_ip(self._host, f"link add host0 type veth {peer}")
        for index, (namespace, link) in enumerate(
            [(self._host, "host0"), (self._camera, "camera0")]
        ):
            self._run_ip(namespace, f"address add 192.0.2.{index + 1}/24 brd + dev {link}")
            self._run_ip(namespace, f"link set {link} up")
            self._run_ip(namespace, "link set lo up")
        self._server = self._start_process(*self._camera, sys.executable, "-c", CAMERA_SCRIPT)
        assert self.evaluate("server.is_running()") == "True"
        self.python = directory / "python"
        command = shlex.join([*self._host, "env", "-u", "PYLON_CAMEMU", sys.executable])
        self.python.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        self.python.chmod(0o755)

    def evaluate(self, expression: str) -> str:
        print(expression, file=self._server.stdin, flush=True)
        return self._server.stdout.readline().strip()

    def set_packet_loss(self, fraction: float) -> None:
        self.evaluate(f"server.set_property('gvsp-lost-ratio', {fraction})")

    def set_link(self, state: str) -> None:
        self._run_ip(self._camera, f"link set camera0 {state}")

    def pulse_trigger_line(self) -> None:
        """The fake camera has no input line, so this triggers it without the host's knowledge."""
        self.evaluate(f"camera.write_register({TRIGGER_SOURCE_REGISTER}, 1)")
        self.evaluate(f"camera.write_register({TRIGGER_SOFTWARE_REGISTER}, 1)")
        while self.evaluate(f"camera.read_register({TRIGGER_SOFTWARE_REGISTER})[1]") != "0":
            self.evaluate("__import__('time').sleep(0.005)")

    def _create_namespace(self) -> list[str]:
        holder = self._start_process("unshare", "--net", "sh", "-c", "echo; exec cat")
        holder.stdout.readline()
        return ["nsenter", "--target", str(holder.pid), "--net"]

    def _start_process(self, *command: str) -> subprocess.Popen:
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def _run_ip(self, namespace: list[str], arguments: str) -> None:
        subprocess.run([*namespace, "ip", *arguments.split()], check=True)
