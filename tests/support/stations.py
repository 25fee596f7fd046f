"""A real station in a directory of its own, with a client, that can be killed and started again."""

import os
from contextlib import suppress
from pathlib import Path

import cv2
import msgspec

from edge_runtime.client import Client, Link, NoReply, Subscriber
from edge_runtime.protocol.messages import Result
from tests.support.processes import BIN, RunningProcess, find_free_port, wait_until
from tests.support.tiny_model import ROOT, TIMEOUT_S, draw_part, write_model


def create_environment(directory_name: str) -> dict[str, str]:
    """Return the variables that load a sitecustomize.py from beside this file, and this tree."""
    return {"PYTHONPATH": f"{Path(__file__).with_name(directory_name)}{os.pathsep}{ROOT}"}


USB = create_environment("usb_camera")
HANGING_BACKEND = create_environment("hanging_network")
DIRECTORY_SOURCE = ["--source", "parts", "--loop"]
"""Gives a good part, a rusty one and a stained one, repeatedly."""
LONG_DEADLINE = ["--triggered", "--deadline-ms", 15_000, "--trigger-window-ms", 15_000]


class Station:
    def __init__(
        self, directory: Path, *options, name="line1", keys=None, prefix=(), env=None, link=None
    ):
        self.directory, self.state = directory, directory / "state"
        self.link = link or Link(*(f"tcp://127.0.0.1:{find_free_port()}" for _ in range(2)), keys)
        self.client = Client(self.link.control, keys, TIMEOUT_S)
        self._prefix, self._env, self._start_count = prefix, os.environ | (env or {}), 0
        self._options = [
            *("--publish", self.link.publish, "--control", self.link.control, "--state", "state"),
            *("--station", name, "--backend", "cpu", "--threads", 1, *options),
        ]
        write_model(directory / "model/model.onnx")
        (directory / "parts").mkdir()
        for index, label in enumerate(["good", "rust", "stain"]):
            cv2.imwrite(str(directory / f"parts/{index}.png"), draw_part(label))
        self.running = None

    def launch(self, *options) -> RunningProcess:
        self._start_count += 1
        arguments = [*self._prefix, BIN / "edge-infer", *self._options, *options]
        log = self.directory / f"station{self._start_count}.log"
        self.running = RunningProcess(arguments, log, cwd=self.directory, env=self._env)
        return self.running

    def start(self, *options) -> "Station":
        self.launch(*options)
        return self.wait_for_heartbeat(ready=True)

    def wait_for_heartbeat(self, **fields) -> "Station":
        def has_fields():
            assert self.running.process.poll() is None, self.running.log
            with Client(self.link.control, self.link.keys, 1) as client, suppress(NoReply):
                heartbeat = client.status().heartbeat
                return all(getattr(heartbeat, name) == value for name, value in fields.items())

        wait_until(has_fields, f"the heartbeat has {fields}")
        return self

    def read_journal(self, after=0) -> list:
        """Replay the journal with `replayed` cleared, for comparison with the live results."""
        return [
            msgspec.structs.replace(item, replayed=False) if isinstance(item, Result) else item
            for item in self.client.replay(after)
        ]

    def stop(self) -> None:
        self.running.process.terminate()
        self.running.finish()

    def kill(self) -> None:
        self.running.process.kill()
        self.running.process.wait()

    def ctl(self, *command, status=0) -> RunningProcess:
        arguments = [BIN / "edge-ctl", *command, "--control", self.link.control]
        timeout_option = ["--timeout-ms", 1000 * TIMEOUT_S]
        return RunningProcess(
            arguments + timeout_option, self.directory / "ctl.log", cwd=self.directory
        ).finish(status)

    def __enter__(self) -> "Station":
        return self

    def __exit__(self, *_) -> None:
        self.client.close()
        if self.running:
            self.running.end()


def collect_events_until(subscriber: Subscriber, is_last) -> list:
    """Collect events up to the first for which `is_last` holds."""
    events = []

    def receive_events():
        while (event := subscriber.receive(0.1)) is not None:
            events.append(event)
            if is_last(event):
                return True
            assert len(events) < 200_000, "the event never came"

    wait_until(receive_events, "the event comes")
    return events
