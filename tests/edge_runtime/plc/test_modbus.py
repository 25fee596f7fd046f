"""The bridge as a process, with Debian's mbpoll as an independent master."""

import random
import re
import shutil
import socket
import struct
import subprocess

import pytest
from typer.testing import CliRunner

from edge_runtime.cli.ctl import app
from edge_runtime.plc.modbus_registers import ADDRESSES, REGISTER_COUNT
from edge_runtime.plc.modbus_server import MAX_CONNECTIONS
from edge_runtime.plc.signals import REASONS, ResultSignals
from tests.support.bridges import Bridge, Master, name_registers
from tests.support.processes import BIN, find_free_port, hide_module, wait_until
from tests.support.stations import DIRECTORY_SOURCE, LONG_DEADLINE, Station
from tests.support.tiny_model import TIMEOUT_S

PRODUCTS = '[products.bracket]\nmodel = "model"\n[products.hinge]\nmodel = "model"\n'
LONG_TIMEOUT_MS = 1000 * TIMEOUT_S


@pytest.fixture(scope="module")
def station(tmp_path_factory):
    directory = tmp_path_factory.mktemp("station")
    (directory / "station.toml").write_text(PRODUCTS)
    with Station(
        directory, *DIRECTORY_SOURCE, *LONG_DEADLINE, "--config", "station.toml"
    ) as station:
        yield station.start()


@pytest.fixture(scope="module")
def bridge(station):
    options = ["--product", "1=bracket", "--product", "2=hinge", "--allow", "127.0.0.2"]
    timeouts = ["--master-timeout-ms", LONG_TIMEOUT_MS, "--station-timeout-ms", LONG_TIMEOUT_MS]
    with Bridge(station, "--station", "line1", *options, *timeouts) as bridge:
        yield bridge
        bridge.running.process.terminate()
        bridge.running.finish()


class Mbpoll:
    def __init__(self, port):
        self._port = port

    def run_mbpoll(self, *arguments):
        command = ["mbpoll", "-0", "-1", "-o", "10", "-p", str(self._port), *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True)

    def write_registers(self, address, *arguments):
        process = self.run_mbpoll("-r", address, "127.0.0.1", *arguments)
        assert process.returncode == 0, process.stderr

    def read_registers(self, table=4):
        output = self.run_mbpoll("-t", table, "-r", 0, "-c", REGISTER_COUNT, "127.0.0.1").stdout
        return name_registers(
            [int(value) for value in re.findall(r"^\[\d+\]:\s+(\d+)", output, re.M)]
        )

    def wait_for_registers(self, **expected):
        wait_until(
            lambda: expected.items() <= self.read_registers().items(),
            f"the registers have {expected}",
        )
        return self.read_registers(table=3)

    def acknowledge_result(self, product=1):
        self.write_registers(1, product, 0, 1)
        self.write_registers(3, 0)
        return self.wait_for_registers(ready=1, result_valid=0, verdict=0)


@pytest.fixture
def mbpoll(bridge):
    if not shutil.which("mbpoll"):
        pytest.skip("mbpoll is not installed")
    return Mbpoll(bridge.port)


def test_mbpoll_verdicts_match_journal(mbpoll, station):
    results = []
    for trigger_id in (65535, 0, 0):
        mbpoll.acknowledge_result()
        mbpoll.write_registers(0, trigger_id)
        mbpoll.write_registers(2, 1)
        registers = mbpoll.wait_for_registers(
            result_valid=1, trigger_ack=1, ready=0, result_id=trigger_id
        )
        [result] = station.client.replay(registers["seq_low"] - 1)
        assert (result.trigger_id, result.product) == (trigger_id, "bracket")
        assert registers["confidence"] == round(10_000 * result.confidence)
        results.append((result.label, registers["verdict"], registers["class_code"]))
    assert sorted(results) == [("good", 100, 1), ("rust", 200, 2), ("stain", 200, 3)]

    mbpoll.write_registers(2, 0)
    mbpoll.write_registers(2, 1)
    mbpoll.wait_for_registers(overrun=1, verdict=400, seq_low=0)


def test_other_clients_results_do_not_reach_registers(mbpoll, station):
    idle = mbpoll.acknowledge_result()
    assert "pass" in [station.client.trigger(idle["trigger_id"]).verdict for _ in range(3)]
    assert list(station.client.replay())
    wait_until(
        lambda: mbpoll.read_registers()["heartbeat"] > idle["heartbeat"] + 1, "time has passed"
    )
    assert not any(mbpoll.read_registers()[name] for name in ResultSignals._fields[:-1])


def test_plc_selects_product(mbpoll, station):
    assert mbpoll.acknowledge_result(product=2)["running_product"] == 2
    assert station.client.status().heartbeat.product == "hinge"
    for product in (1, 3):  # One that is not running yet, and one that does not exist.
        mbpoll.write_registers(0, 9, product, 1, 0)
        mbpoll.wait_for_registers(verdict=400, reason=REASONS["wrong_product"], result_id=9)
        assert mbpoll.acknowledge_result(product=1)["running_product"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-r", ADDRESSES["verdict"], "127.0.0.1", 100], "Illegal data address"),
        (["-r", 2, "127.0.0.1", 1, 0, 0], "Illegal data address"),
        (["-r", 10, "-c", REGISTER_COUNT - 9, "127.0.0.1"], "Illegal data address"),
        (["-r", 0, "127.0.0.1", 77, 1, 2], "Illegal data value"),
        (["-t", 0, "-r", 2, "127.0.0.1", 1], "Illegal function"),
    ],
)
def test_invalid_request_gets_exception_and_changes_nothing(mbpoll, arguments, message):
    before = mbpoll.acknowledge_result()
    assert message in mbpoll.run_mbpoll(*arguments).stderr
    assert mbpoll.read_registers() | {"heartbeat": 0} == before | {"heartbeat": 0}


def test_only_allowed_masters_connect_and_one_writes(bridge):
    with (
        Master(bridge.port) as plc,
        Master(bridge.port, "127.0.0.2") as screen,
        Master(bridge.port, "127.0.0.3") as unlisted,
    ):
        plc.exchange_registers(1, 1, 0, 1)
        plc.wait_for_registers(1, 1, 0, 0, ready=1)
        assert not unlisted.exchange_registers(1, 1, 1, 0)
        assert screen.client.write_register(2, 1).exception_code == 6
        partly_valid = plc.client.readwrite_registers(
            read_count=REGISTER_COUNT + 1, values=[1, 1, 1, 0]
        )
        assert partly_valid.exception_code == 2
        registers = screen.read_registers()
        assert (registers["ready"], registers["trigger"]) == (1, 0)
    assert "Rejected 127.0.0.3, which --allow does not name" in bridge.running.log


def test_bridge_survives_invalid_frames_and_dead_connections(bridge):
    generator, address = random.Random(0), ("127.0.0.1", bridge.port)
    with Master(bridge.port) as plc:
        plc.exchange_registers(1, 1, 0, 1)
        plc.wait_for_registers(1, 1, 0, 0, ready=1)
        idle = []
        for function in [*range(44), *10 * [3, 6, 16, 23], 131, 255]:
            body = bytes([1, function]) + generator.randbytes(generator.randrange(12))
            idle.append(socket.create_connection(address, TIMEOUT_S))
            idle[-1].sendall(struct.pack(">HHH", 1, 0, len(body)) + body)
            assert idle[-1].recv(300)[7] & 0x80
            assert plc.read_registers().items() >= {"trigger_id": 1, "ready": 1}.items()
        assert idle[-MAX_CONNECTIONS].recv(300) == b""
    for connection in idle:
        connection.close()


def test_master_timeout_clears_result_and_wrong_station_gives_none(station):
    with (
        Bridge(station, "--master-timeout-ms", 400, "--allow", "127.0.0.2") as bridge,
        Master(bridge.port) as plc,
        Master(bridge.port, "127.0.0.2") as screen,
    ):

        def has_result():
            if plc.registers["ready"] or plc.registers["trigger_ack"]:
                return plc.wait_for_registers(1, 0, 1, 0)["result_valid"]
            plc.exchange_registers(
                1, 0, 0, 0
            )  # At the start, and if a busy machine has made the master late.

        wait_until(has_result, "a result is held")
        wait_until(lambda: not screen.read_registers()["result_valid"], "the master is lost")
        wait_until(lambda: "The master has timed out" in bridge.running.log, "the bridge says so")
        registers = plc.wait_for_registers(1, 0, 1, 0)
        assert not any(
            registers[name] for name in ["ready", "trigger_ack", *ResultSignals._fields[:-1]]
        )

    with Bridge(station, "--station", "line2") as bridge, Master(bridge.port) as plc:
        wait_until(lambda: "is not line2. Check --control" in bridge.running.log, "it says so")
        assert plc.wait_for_registers(1, 0, 0, 0)["ready"] == 0
        assert plc.wait_for_registers(1, 0, 1, 0)["reason"] == REASONS["not_ready"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--allow 127.0.0.1", "Missing option '--listen'"),
        ("--listen 127.0.0.1:5020", "Missing option '--allow'"),
        ("--listen 5020 --allow 127.0.0.1", "not ADDRESS:PORT"),
        ("--listen 127.0.0.1:70000 --allow 127.0.0.1", "not ADDRESS:PORT"),
        ("--listen 127.0.0.1:5020 --allow plc", "--allow needs an IP address"),
        ("--listen 127.0.0.1:5020 --allow 127.0.0.1 --product 0=a", "not NUMBER=NAME"),
        ("--listen 127.0.0.1:5020 --allow 127.0.0.1 --product 1=a --product 1=b", "two products"),
    ],
)
def test_invalid_options_are_explained(arguments, message):
    process = CliRunner().invoke(app, ["modbus", *arguments.split()], env={"COLUMNS": "200"})
    assert process.exit_code == 2
    assert message in process.output


def test_port_in_use_and_missing_library_are_named(start):
    options = [
        "modbus",
        "--allow",
        "127.0.0.1",
        "--listen",
        f"127.0.0.1:{(port := find_free_port())}",
    ]
    with socket.create_server(("127.0.0.1", port)):
        port_in_use = start(BIN / "edge-ctl", *options)
        no_library = start(*hide_module("pymodbus", "ctl"), *options)
        assert f"port {port}: Address already in use" in port_in_use.finish(1).log
        assert "`modbus` extra" in no_library.finish(1).log
