"""One contract for every PLC transport: no fault leaves a stale pass or another part's verdict.

The four bridges share one station, so each fault hits them all at once, each at another step of
the handshake. EDGE_INSPECT_KILLS above 1 rotates the steps, which covers every combination.
"""

import os
import signal
import time
from contextlib import ExitStack

import pytest

from edge_runtime.cli.plc import check_bridge
from edge_runtime.errors import UserError
from edge_runtime.plc.signals import REASONS, VERDICTS
from tests.support.conveyor import Conveyor
from tests.support.plcs import TRANSPORTS, SimulatedPlc, find_missing_counterpart
from tests.support.processes import BIN, wait_until
from tests.support.stations import Station

PASS, REJECT, FAULT = (VERDICTS[name] for name in ("pass", "reject", "fault"))
DELAY_MS = 150
WINDOW_MS = round(500 * max(1, os.getloadavg()[0] / len(os.sched_getaffinity(0))))
"""Each fault lasts longer than this. On a loaded machine, one poll of cpppo can take 500 ms."""
STEPS = ["ready", "inspecting", "result held", "acknowledging"]
FAULTS = ["station restart", "bridge restart", "PLC restart", "bridge stall", "cut link"]
ROTATION_COUNT = len(STEPS) if int(os.environ.get("EDGE_INSPECT_KILLS", 1)) > 1 else 1
PRODUCTS = '[products.bracket]\nmodel = "model"\n[products.hinge]\nmodel = "model"\n'


class Line:
    def __init__(self, conveyor, station, plcs):
        self.conveyor, self.station, self.plcs = conveyor, station, plcs

    def get_plc(self, transport):
        if reason := find_missing_counterpart(transport):
            pytest.skip(reason)
        return next(plc for plc in self.plcs if plc.transport == transport)


@pytest.fixture(scope="module")
def line(tmp_path_factory):
    directory = tmp_path_factory.mktemp("line")
    (directory / "station.toml").write_text(PRODUCTS)
    with ExitStack() as stack:
        conveyor = stack.enter_context(Conveyor(fps=25))
        options = ["--source", conveyor.url, "--config", "station.toml", "--triggered"]
        options += ["--trigger-delay-ms", DELAY_MS, "--trigger-window-ms", WINDOW_MS]
        station = stack.enter_context(Station(directory, *options, "--deadline-ms", 15_000))
        products = "--product", "1=bracket", "--product", "2=hinge"
        # Timeouts would clear the handshake, and hide a fault in the code under test.
        timeouts = "--master-timeout-ms", 60_000, "--station-timeout-ms", 60_000
        plcs = [
            stack.enter_context(SimulatedPlc(transport, station, *products, *timeouts, poll_ms=30))
            for transport in TRANSPORTS
            if not find_missing_counterpart(transport)
        ]
        yield Line(conveyor, station.start(), plcs)
        for plc in plcs:
            assert "Traceback" not in plc.bridge.running.log


def make_ready(plcs, product=1):
    """Acknowledge whatever is there, and wait for `ready`."""

    def is_ready(plc):
        outputs = plc.read_outputs()
        plc.write_inputs(0, product, result_ack=outputs["result_valid"])
        return outputs["ready"] and outputs["running_product"] == product

    wait_until(lambda: all([*map(is_ready, plcs)]), "every PLC is ready")


def inspect_part(plcs, trigger_id, product=1, serial=""):
    """Leave each PLC with a held result. On a busy machine a trigger may miss its window."""
    for _ in range(10):
        make_ready(plcs, product)
        for plc in plcs:
            plc.write_inputs(trigger_id, product, trigger=1, serial=serial)
        results = [plc.wait_for_outputs(result_valid=1, result_id=trigger_id) for plc in plcs]
        if not any(result["verdict"] == FAULT for result in results):
            break
    return results


def wait_for_heartbeats(plcs, check_outputs):
    """Call `check_outputs` until each PLC has seen its heartbeat change three times."""
    heartbeats = {plc: set() for plc in plcs}

    def has_heartbeats(plc):
        check_outputs(plc, outputs := plc.read_outputs())
        heartbeats[plc].add(outputs["heartbeat"])
        return len(heartbeats[plc] - {0}) > 3

    wait_until(lambda: all([*map(has_heartbeats, plcs)]), "every PLC has heartbeats")


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_result_matches_journal(line, transport):
    plc = line.get_plc(transport)
    parts = [("good", 65535, "007", PASS, 1), ("rust", 1, 62 * "x" + "ä", REJECT, 2)]
    for label, trigger_id, serial, verdict, class_code in parts:
        line.conveyor.label = label
        [outputs] = inspect_part([plc], trigger_id, serial=serial)
        assert (outputs["verdict"], outputs["class_code"]) == (verdict, class_code)
        result = next(line.station.client.replay(outputs["seq_low"] - 1))
        assert (result.trigger_id, result.serial, outputs["serial"]) == (trigger_id, serial, serial)
        assert outputs["defect_count"] == len(result.defects or [])
        assert (outputs["max_length_px"] > 0) == bool(result.defects)


def test_stuck_trigger_passes_no_later_part(line):
    line.conveyor.label = "good"
    assert {result["verdict"] for result in inspect_part(line.plcs, 7)} == {PASS}
    for plc in line.plcs:
        plc.write_inputs(8, 1, trigger=1)
    for plc in line.plcs:
        plc.wait_for_outputs(result_id=8, verdict=FAULT, reason=REASONS["overrun"])
        plc.write_inputs(8, 1, trigger=1, result_ack=1)
    for plc in line.plcs:
        plc.wait_for_outputs(result_valid=0, verdict=0)
        plc.write_inputs(8, 1, trigger=1)

    def check_idle(plc, outputs):
        assert not (outputs["ready"] or outputs["result_valid"]), plc.transport

    wait_for_heartbeats(line.plcs, check_idle)


def set_fault(line, fault, is_active):
    if fault == "station restart":
        (line.station.kill if is_active else line.station.start)()
    for plc in line.plcs:
        if fault in ("bridge restart", "PLC restart"):
            process = plc.bridge if fault == "bridge restart" else plc.network
            (process.kill if is_active else process.start)()
        elif fault == "bridge stall":
            plc.bridge.running.process.send_signal(signal.SIGSTOP if is_active else signal.SIGCONT)
        elif fault == "cut link":
            (plc.link.is_up.clear if is_active else plc.link.is_up.set)()


def advance_to_steps(steps):
    """Bring each PLC to its step of the handshake for part 7, which is good."""

    def get_plcs(*names):
        return [plc for plc, step in steps.items() if step in names]

    make_ready(list(steps))
    results = inspect_part(get_plcs("result held", "acknowledging"), 7)
    assert all(result["verdict"] == PASS for result in results)
    for plc in get_plcs("inspecting"):
        plc.write_inputs(7, 1, trigger=1)
        plc.wait_for_outputs(trigger_ack=1)
    for plc in get_plcs("acknowledging"):
        plc.write_inputs(7, 1, result_ack=1)


@pytest.mark.parametrize("rotation", range(ROTATION_COUNT))
@pytest.mark.parametrize("fault", FAULTS)
def test_defective_part_during_fault_never_passes(line, fault, rotation):
    """Part 8 is defective. Good part 7 precedes it, and a good one follows before the recovery."""
    line.conveyor.label, offset = "good", rotation + FAULTS.index(fault)
    steps = {plc: STEPS[(index + offset) % len(STEPS)] for index, plc in enumerate(line.plcs)}
    advance_to_steps(steps)
    set_fault(line, fault, is_active=True)
    line.conveyor.label = "rust"
    for plc in line.plcs:
        if fault == "PLC restart" and plc.is_polled:
            # Its counter restarts too, so the bridge reads the same id and the same trigger.
            plc.clear_outputs()
            plc.write_inputs(7, 1, trigger=1)
        else:
            plc.write_inputs(8, 1, trigger=1)
    time.sleep((DELAY_MS + WINDOW_MS + 100) / 1000)
    line.conveyor.label = "good"
    set_fault(line, fault, is_active=False)

    def check_no_pass(plc, outputs):
        is_own = outputs["result_id"] == 8 or (fault == "PLC restart" and plc.is_polled)
        assert not (is_own and outputs["verdict"] == PASS), (plc.transport, steps[plc])

    wait_for_heartbeats(line.plcs, check_no_pass)
    assert PASS not in {plc.read_outputs()["verdict"] for plc in line.plcs}


def test_every_transport_recovers_and_changes_product(line):
    line.conveyor.label = "good"
    for plc in line.plcs:  # Product 0 is no request, so the bridges do not compete for the station.
        plc.write_inputs()
    for index, plc in enumerate(line.plcs):
        product = 2 - index % 2
        [outputs] = inspect_part([plc], 9, product)
        result = next(line.station.client.replay(outputs["seq_low"] - 1))
        assert (outputs["verdict"], result.product) == (PASS, [None, "bracket", "hinge"][product])
        plc.write_inputs()


@pytest.mark.parametrize(
    ("transport", "options", "message"),
    [
        ("s7", "--db 7", "176 bytes of DB7 .* PUT/GET"),
        ("s7", "--db 1", r"DB1.DBW0 of .* is 0; expected the signature 17737"),
        ("ethernet-ip", "--input-tag Absent", "the tag Absent"),
        ("ethernet-ip", "--output-tag Short", r"the tag Short .* DINT\[39\]"),
        ("ethernet-ip", "--output-tag Reals", r"Reals .* is not DINT\[39\]"),
        ("ethernet-ip", "--input-tag Other", r"Other\[0\] of .* expected the signature"),
    ],
)
def test_wrong_block_or_tag_is_named(line, transport, options, message):
    with pytest.raises(UserError, match=message):
        check_bridge(f"{transport} --plc 127.0.0.1:{line.get_plc(transport).server_port} {options}")


def test_bridge_exits_on_wrong_block_and_clears_outputs_on_stop(line, start):
    plc = line.get_plc("s7")
    address = f"127.0.0.1:{plc.server_port}"
    assert "DB1.DBW0" in start(BIN / "edge-ctl", "s7", "--plc", address, "--db", 1).finish(1).log
    assert "expected layout" in check_bridge(f"s7 --plc {address} --db 100")
    assert inspect_part([plc], 10)[0]["result_valid"]
    plc.bridge.running.process.terminate()
    plc.bridge.running.finish()
    assert not any(plc.read_outputs().values())
