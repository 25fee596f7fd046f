"""What the OPC UA bridge adds to the contract: security, subscriptions and the trigger method."""

import json
import shutil
import socket
import sys

import pytest

from edge_runtime.cli.plc import check_bridge
from edge_runtime.errors import UserError
from edge_runtime.plc.opcua import NODES
from edge_runtime.plc.opcua_security import create_certificate
from tests.support.plcs import find_missing_counterpart
from tests.support.processes import BIN, find_free_port, wait_until
from tests.support.stations import DIRECTORY_SOURCE, LONG_DEADLINE, Station
from tests.support.tiny_model import ROOT


def test_encrypted_server_with_open62541_client(tmp_path, start):
    if reason := find_missing_counterpart("opcua"):
        pytest.skip(reason)
    for name in ("bridge", "plc", "stranger"):
        create_certificate(tmp_path / name, "127.0.0.1")
    shutil.copy(tmp_path / "plc/server.der", tmp_path / "bridge/trusted/plc.der")
    address = f"127.0.0.1:{find_free_port()}"
    options = ["--listen", address, "--certificates", "bridge", "--master-timeout-ms", 600_000]
    with Station(tmp_path, *DIRECTORY_SOURCE, *LONG_DEADLINE) as station:
        bridge = start(BIN / "edge-ctl", "opcua", *options, "--control", station.link.control)
        station.start()
        wait_until(lambda: "Serving" in bridge.log or bridge.process.poll(), "the bridge starts")
        script, uri = (
            ROOT / "tests/support/opcua_client.py",
            f"urn:{socket.gethostname()}:edge-inspect",
        )
        client = start(sys.executable, script, f"opc.tcp://{address}/", tmp_path, uri).finish()
    assert json.loads(next(line for line in client.lines if line.startswith("{"))) == {
        "unencrypted": "rejected",
        "untrusted": "rejected",
        "write result": "BAD_NOT_WRITABLE",
        "wrong type": "BAD_TYPE_MISMATCH",
        "after rejected writes": [0, 0],
        "jobs": [
            ["GOOD", 100, 0, 1, "001", 1, 1],
            ["GOOD", 200, 0, 2, "002", 2, 2],
            ["GOOD", 200, 0, 3, "003", 3, 3],
        ],
        "bad job": ["BAD_TYPE_MISMATCH"],
        "notified": [0, 100],
        "second session": "BAD_RESOURCE_UNAVAILABLE",
        "verdict after reconnection": 0,
        "job before acknowledgement": ["BAD_RESOURCE_UNAVAILABLE"],
    }
    bridge.process.terminate()
    bridge.finish()


def test_certificate_directory_errors_name_the_remedy(tmp_path):
    command_line = f"opcua --listen 127.0.0.1:{find_free_port()} --certificates {tmp_path}"
    with pytest.raises(UserError, match="Copy each client's certificate into"):
        check_bridge(command_line)
    assert (tmp_path / "server.pem").stat().st_mode & 0o077 == 0
    shutil.copy(tmp_path / "server.der", tmp_path / "trusted")
    assert "1 trusted client" in check_bridge(command_line)
    (tmp_path / "trusted/notes.txt").write_text("plc")
    with pytest.raises(UserError, match=r"notes.txt is not an X.509 certificate"):
        check_bridge(command_line)
    (tmp_path / "server.pem").write_text("")
    with pytest.raises(UserError, match="Delete both files"):
        check_bridge(command_line)


def test_manual_lists_every_node():
    rows = (ROOT / "docs/opcua.md").read_text().splitlines()
    for group, name in (node.split(".") for node in NODES):
        assert any(row.startswith(f"| `{group}`") and f"`{name}`" in row for row in rows), name
