"""A bridge's invalid options, unreachable peers and missing libraries are named."""

import sys

import pytest

from edge_runtime.cli.plc import check_bridge
from edge_runtime.errors import UserError
from tests.support.processes import find_free_port


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("profinet", "No such command"),
        ("s7 --plc '127.0.0.1", "No closing quotation"),
        ("s7 --plc 127.0.0.1", "Missing option '--db'"),
        ("s7 --plc s7://127.0.0.1 --db 1", "--plc s7://127.0.0.1 is not HOST"),
        ("s7 --plc 127.0.0.1:{port} --db 1", "S7 PLC at 127.0.0.1 port {port}.*Check --plc"),
        ("ethernet-ip --plc 127.0.0.1:{port}", "127.0.0.1 port {port}.*Check --plc"),
        ("ethernet-ip --plc 127.0.0.1:{port} --input-tag In[0]", "--input-tag .* is not a tag"),
        ("ethernet-ip --plc 127.0.0.1:{port} --input-tag inspectout", "are both inspectout"),
        ("opcua --listen 0.0.0.0:{port}", "not a loopback address.*--certificates"),
        ("mqtt --broker mqtt://127.0.0.1:{port}", "broker mqtt://127.0.0.1:{port}.*Check --broker"),
        ("mqtt --broker 127.0.0.1:{port}", "is not mqtt://HOST:PORT"),
        ("mqtt --broker mqtt://a:secret@127.0.0.1:{port}", "^(?!.*secret).*must not hold"),
        ("mqtt --broker mqtt://127.0.0.1:{port} --ca-file ca.pem", "need mqtts://"),
        ("mqtt --broker mqtts://127.0.0.1:{port} --ca-file absent.pem", "--ca-file absent.pem"),
    ],
)
def test_invalid_setup_is_explained(command_line, message):
    port = find_free_port()
    with pytest.raises(UserError, match=message.format(port=port)):
        check_bridge(command_line.format(port=port))


@pytest.mark.parametrize(
    ("command_line", "module", "library"),
    [
        ("opcua --listen 127.0.0.1:{port}", "opcua", "asyncua"),
        ("s7 --plc 127.0.0.1:{port} --db 1", "s7", "snap7"),
        ("ethernet-ip --plc 127.0.0.1:{port}", "ethernet_ip", "pylogix"),
        ("mqtt --broker mqtt://127.0.0.1:{port}", "mqtt_broker", "paho.mqtt.client"),
    ],
)
def test_missing_library_names_its_extra(monkeypatch, command_line, module, library):
    monkeypatch.delitem(sys.modules, f"edge_runtime.plc.{module}", raising=False)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(UserError, match=f"`{command_line.split()[0]}` extra"):
        check_bridge(command_line.format(port=find_free_port()))
