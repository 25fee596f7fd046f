"""The files that put a station on a device, as far as they can be tried without one."""

import json
import re
import shutil
import subprocess

import pytest
from typer.main import get_command

from edge_runtime.cli import ctl, infer
from tests.support.processes import BIN
from tests.support.tiny_model import ROOT

UNITS = sorted(ROOT.glob("deploy/*.service"))


def find_commands():
    """Every `edge-infer` and `edge-ctl` command line in the deployment files and the manual."""
    dockerfile = (ROOT / "Dockerfile.jetson").read_text()
    yield from map(json.loads, re.findall(r"CMD (\[.*\])", dockerfile))
    for path in [*UNITS, ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        text = path.read_text().replace("\\\n", " ")
        for line in re.findall(r"\bedge-(?:infer(?= -)|ctl) [^`\n|#\"]*", text):
            yield line.split()
        for name, options in re.findall(r"([A-Z_7]+)_OPTIONS=([^`'\n]*)", text):
            yield ["edge-ctl", name.lower().replace("_", "-"), *options.split()]


def test_documented_commands_and_options_exist():
    command_lines = list(find_commands())
    assert {"modbus", "screen", "labels", "doctor"} <= {arguments[1] for arguments in command_lines}
    for program, *arguments in command_lines:
        app = get_command(infer.app if program == "edge-infer" else ctl.app)
        command = app if program == "edge-infer" else app.commands[arguments[0]]
        known = {option for parameter in command.params for option in parameter.opts}
        assert {argument for argument in arguments if argument.startswith("--")} <= known, arguments


def test_systemd_accepts_the_units(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is not installed")
    copies = [tmp_path / unit.name.replace("@", "@line1") for unit in UNITS]
    for unit, copy in zip(UNITS, copies, strict=True):
        copy.write_text(unit.read_text().replace("/opt/edge-inspect/bin", str(BIN)))
    process = subprocess.run(["systemd-analyze", "verify", *copies], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert not [
        c for c in copies if c.name in process.stderr
    ]  # A misspelt setting is only warned of.


def test_screen_unit_has_temporary_directory():
    settings = (ROOT / "deploy/edge-screen.service").read_text().splitlines()
    assert "PrivateTmp=yes" in settings or "ProtectSystem=strict" not in settings


def test_units_start_after_bounded_wait_for_clock():
    for unit in UNITS:
        text = unit.read_text()
        if unit.name == "edge-clock.service":
            assert re.search(r"^ExecStart=-/usr/bin/timeout \d+ ", text, re.M)
        else:
            for key in ("Wants", "After"):
                assert re.search(f"^{key}=.* time-sync.target edge-clock.service", text, re.M)
