"""The handshake's state machine, under any order of writes, replies, restarts and timeouts."""

import re
from datetime import datetime, timezone

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from edge_runtime.plc.handshake import Handshake
from edge_runtime.plc.modbus_registers import (
    ADDRESSES,
    REGISTER_COUNT,
    decode_registers,
    encode_registers,
)
from edge_runtime.plc.signals import (
    REASONS,
    VERDICTS,
    MasterConflictError,
    PlcInputs,
    ResultSignals,
    encode_result,
)
from edge_runtime.protocol.messages import Defect, Heartbeat, Result
from edge_runtime.protocol.replies import Status
from tests.support.bridges import name_registers
from tests.support.structured_text import LogixProgram, PlcProgram
from tests.support.tiny_model import ROOT

PRODUCTS = {1: "bracket", 2: "hinge"}
MASTER_TIMEOUT_S, STATION_TIMEOUT_S, DEADLINE_S = 4, 6, 2
RESULT_NAMES = ResultSignals._fields[:-1]
NOW = datetime.now(timezone.utc)


def make_status(trigger_window_ms=None, **changes) -> Status:
    fields = {"ready": True, "triggered": True, "run": "a", "product": "bracket"} | changes
    heartbeat = Heartbeat(
        station="s", model="m", seq=0, sent_at=NOW, state="running", interval_ms=500, **fields
    )
    unused = {field.name: None for field in msgspec.structs.fields(Status) if field.required}
    used = {"heartbeat": heartbeat, "deadline_ms": 1000 * DEADLINE_S}
    return Status(**unused | used, trigger_window_ms=trigger_window_ms)


def make_result(trigger_id, verdict="pass", seq=1, **changes) -> Result:
    times = {"captured_at": NOW, "processing_ms": 0, "latency_ms": 0}
    origin = {"station": "s", "model": "m", "source": "0", "frame": 0, "skipped_before": 0}
    return Result(verdict=verdict, trigger_id=trigger_id, seq=seq, **times, **origin | changes)


def write_registers(handshake, address, values, now=0, peer="plc"):
    return handshake.apply_inputs(now, peer, decode_registers(address, values), arrived_after=now)


def read_registers(handshake, now=0):
    return name_registers(encode_registers(handshake.get_outputs(now, "screen")))


def read_signals(handshake, *names, now=0):
    return tuple(read_registers(handshake, now)[name] for name in names)


def make_ready_handshake(products=PRODUCTS, product=1, **status) -> Handshake:
    handshake = Handshake(products, MASTER_TIMEOUT_S, STATION_TIMEOUT_S)
    handshake.update_station(0, make_status(**status))
    write_registers(handshake, 0, [0, product, 0, 0])
    return handshake


class HandshakeModel(RuleBasedStateMachine):
    """Tracks independently the one part that may pass, and each event that invalidates it."""

    def __init__(self):
        super().__init__()
        self.handshake, self.now, self.run = make_ready_handshake(run="0"), 0, 0
        self.master_time = self.station_time = 0
        self.values, self.is_low, self.is_high = [0, 1, 0, 0], True, False
        self.jobs, self.current_job, self.start_time, self.expects_pass = [], None, 0, False

    def invalidate_part(self, reset_edge=False):
        self.current_job, self.expects_pass = None, False
        if reset_edge:
            self.is_low = self.is_high = False

    def write_values(self, address, values):
        previous = self.values.copy()
        self.values[address : address + len(values)] = values
        trigger_id, product, trigger, ack = self.values
        job, self.master_time = write_registers(self.handshake, address, values, self.now), self.now
        is_edge = self.is_low and trigger
        if is_edge or ack or (self.is_high and trigger and previous[:2] != self.values[:2]):
            self.invalidate_part()
        self.is_high = bool(trigger and (is_edge or self.is_high))
        self.is_low = not trigger and (self.is_low or address <= 2 < address + len(values))
        if job:
            assert is_edge and (job.trigger_id, job.product) == (trigger_id, PRODUCTS[product])
            self.jobs.append(job)
            self.current_job, self.start_time = job, self.now

    @rule(address=st.integers(0, 3), values=st.lists(st.integers(0, 1), min_size=1, max_size=4))
    def write_arbitrary_values(self, address, values):
        self.write_values(address, values[: 4 - address])

    @rule(trigger_id=st.integers(0, 1))
    def send_valid_trigger(self, trigger_id):
        self.update_station(restarted=False)
        self.write_values(0, [trigger_id, 1, 0, 1])
        self.write_values(3, [0])
        assert read_signals(self.handshake, "ready", now=self.now) == (1,)
        self.write_values(2, [1])
        assert self.current_job

    @precondition(lambda self: self.jobs)
    @rule(age=st.integers(1, 2), verdict=st.sampled_from(["pass", "pass", "reject", None]))
    def send_reply(self, age, verdict):
        job = self.jobs.pop(-min(age, len(self.jobs)))
        self.handshake.complete_job(self.now, job, verdict and make_result(job.trigger_id, verdict))
        if job is self.current_job:
            self.expects_pass = verdict == "pass" and self.now <= self.start_time + DEADLINE_S

    @rule(restarted=st.booleans())
    def update_station(self, restarted):
        self.run += restarted
        self.handshake.update_station(self.now, make_status(run=str(self.run)))
        if restarted and self.station_time is not None:
            self.invalidate_part(reset_edge=True)
        self.station_time = self.now

    @rule(seconds=st.sampled_from([1, 3, 5]))
    def advance_clock(self, seconds):
        self.now += seconds
        if self.master_time is not None and self.now > self.master_time + MASTER_TIMEOUT_S:
            self.master_time, self.values = None, [0, 0, 0, 0]
            self.invalidate_part(reset_edge=True)
        if self.station_time is not None and self.now > self.station_time + STATION_TIMEOUT_S:
            self.station_time = None
            self.invalidate_part(reset_edge=True)

    @invariant()
    def check_only_latest_edge_passes(self):
        registers = read_registers(self.handshake, self.now)
        assert (registers["verdict"] == VERDICTS["pass"]) == self.expects_pass
        assert registers["trigger_ack"] == self.is_high
        if self.expects_pass:
            assert registers["result_id"] == self.current_job.trigger_id
        if not registers["result_valid"]:
            assert not any(registers[name] for name in RESULT_NAMES)
        if registers["ready"]:
            assert self.is_low and self.station_time is not None
            assert not (self.current_job or registers["result_valid"] or registers["result_ack"])


TestHandshakeModel = HandshakeModel.TestCase
TestHandshakeModel.settings = settings(max_examples=60, stateful_step_count=40)


@given(
    poll_interval=st.floats(0.002, 0.05),
    stalls=st.dictionaries(st.integers(40, 50), st.floats(0.01, 0.5), max_size=3),
    master_kind=st.sampled_from(["function 23", "write, then read", "write on change"]),
)
def test_raised_after_covers_poll_interval_and_stalls(poll_interval, stalls, master_kind):
    """The PLC raises the trigger just after it has sent poll 49; `stalls` delay polls by index."""
    handshake, now = make_ready_handshake(trigger_window_ms=100), 0
    for poll_index in range(50):
        raise_time = now = now + poll_interval
        now += stalls.get(poll_index, 0)
        if master_kind != "write on change":
            write_registers(handshake, 2, [0], now)
        now += 1e-4 * (master_kind == "write, then read")
        handshake.get_outputs(now, "plc")
    now += poll_interval + stalls.get(50, 0)
    job = write_registers(handshake, 2, [1], now)
    assert job.raised_after <= raise_time + 2e-4
    assert job.raised_after >= now - poll_interval - sum(stalls.values()) - 1e-6


@pytest.mark.parametrize("backlog_count", [2, 50])
def test_raised_after_covers_stall_behind_retried_requests(backlog_count):
    """The master sends without awaiting responses, and the link delivers all at once."""
    handshake = make_ready_handshake(trigger_window_ms=100)
    times = [0.01 * index for index in range(101)]
    for now in times + [1.5 + 1e-4 * index for index in range(backlog_count)]:
        write_registers(handshake, 2, [0], now)
        handshake.get_outputs(now, "plc")
    assert write_registers(handshake, 2, [1], now=1.506).raised_after <= 1.01


def test_raised_after_ignores_pause_before_last_acknowledgement():
    handshake = make_ready_handshake(trigger_window_ms=100)
    write_registers(handshake, 2, [0, 1], now=3)
    write_registers(handshake, 2, [0, 0], now=3.01)
    assert write_registers(handshake, 2, [1], now=3.02).raised_after == 3


def test_deadline_counts_from_earliest_edge_time():
    live, recorded = make_ready_handshake(trigger_window_ms=100), make_ready_handshake()
    for handshake, expected in ((live, (400, REASONS["deadline"])), (recorded, (100, 0))):
        job = write_registers(handshake, 2, [1], now=DEADLINE_S + 1)
        handshake.complete_job(DEADLINE_S + 1, job, make_result(0))
        assert read_signals(handshake, "verdict", "reason", now=DEADLINE_S + 1) == expected


def test_rebooted_plc_repeating_an_id_gets_no_stale_pass():
    handshake = make_ready_handshake()
    handshake.complete_job(0, write_registers(handshake, 0, [1, 1, 1, 0]), make_result(1))
    write_registers(handshake, 0, [0, 0, 0, 0])
    assert read_signals(handshake, "ready", "verdict") == (0, 100)
    assert write_registers(handshake, 0, [1, 1, 1, 0]) is None
    assert read_signals(handshake, "verdict", "reason", "overrun") == (400, REASONS["overrun"], 1)


def test_station_timeout_clears_pass():
    handshake, names = make_ready_handshake(), ("verdict", "heartbeat", "trigger")
    handshake.complete_job(0, write_registers(handshake, 2, [1]), make_result(0))
    handshake.get_outputs(MASTER_TIMEOUT_S, "plc")
    assert read_signals(handshake, *names, now=STATION_TIMEOUT_S) == (100, 1, 1)
    assert read_signals(handshake, *names, now=STATION_TIMEOUT_S + 1) == (0, 0, 1)


@pytest.mark.parametrize(
    ("registers", "inputs", "passes"),
    [
        ({}, {}, True),
        ({"result_id": 2}, {}, False),
        ({"verdict": 300}, {}, False),
        ({}, {"Part": False}, False),
        ({}, {"Timeout": 0}, False),
        ({"result_valid": 0, "verdict": 0}, {"Timeout": 0}, False),
    ],
)
@pytest.mark.parametrize("program", [PlcProgram, LogixProgram])
def test_plc_example_passes_only_timely_pass_with_its_id(program, registers, inputs, passes):
    plc, idle = program(), name_registers([0] * REGISTER_COUNT) | {"ready": 1, "heartbeat": 1}
    assert plc.run_scan(idle, Part=True)["Trigger"] == 1
    read = idle | {"ready": 0, "result_valid": 1, "verdict": 100, "result_id": 1} | registers
    outputs = plc.run_scan(read, **inputs)
    assert (outputs["Pass"], outputs["Reject"], outputs["Trigger"]) == (passes, not passes, 0)
    assert not plc.run_scan(read, Part=False)["Pass"]
    assert plc.run_scan(read, Part=True)["Reject"]  # The registers have not been read again.


def test_every_edge_gets_a_result():
    def get_fault_reason(handshake, product=1, now=0, reply=False):
        job = write_registers(handshake, 0, [5, product, 1, 0])
        if reply is not False:
            handshake.complete_job(now, job, reply)
        signals = read_signals(handshake, "result_valid", "verdict", "result_id", now=now)
        assert signals == (1, 400, 5)
        return {code: name for name, code in REASONS.items()}[read_registers(handshake)["reason"]]

    disconnected = Handshake(PRODUCTS, MASTER_TIMEOUT_S, STATION_TIMEOUT_S)
    write_registers(disconnected, 2, [0])
    assert get_fault_reason(disconnected) == "not_ready"
    assert get_fault_reason(make_ready_handshake(triggered=False)) == "not_ready"
    assert get_fault_reason(make_ready_handshake(), product=0) == "wrong_product"
    assert get_fault_reason(make_ready_handshake({}, 0), product=1) == "wrong_product"
    assert get_fault_reason(make_ready_handshake(), now=3) == "deadline"
    assert get_fault_reason(make_ready_handshake(), now=3, reply=make_result(5)) == "deadline"
    for reply in (None, make_result(6), make_result(5, station="neighbour")):
        assert get_fault_reason(make_ready_handshake(), reply=reply) == "no_reply"


def test_result_is_encoded_in_16_bit_signals():
    handshake, fields = make_ready_handshake(), {"code": 65535, "confidence": 0.87654}
    result = make_result(65535, "review", 2**32 + 0x20003, reason="new", **fields)
    handshake.complete_job(0, write_registers(handshake, 0, [65535, 1, 1, 0]), result)
    expected = 0, 1, 300, 99, 65535, 65535, 8765, 2, 3, 0, 0, 0
    assert read_signals(handshake, *RESULT_NAMES) == expected


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ([(7.2, 0.29), (30, 0.07)], (2, 30, 29)),
        ([(7.2, None)], (1, 8, 65535)),
        ([(None, None), (3, 0.1)], (2, 65535, 65535)),
        ([(70_000, 700)], (1, 65535, 65535)),
    ],
)
def test_defect_length_is_never_understated(lengths, expected):
    defects = [
        Defect(label="pit", box=(0, 0, 1, 1), score=1, length_px=pixels, length_mm=millimetres)
        for pixels, millimetres in lengths
    ]
    signals = encode_result(1, make_result(1, "reject", defects=defects))
    assert (signals.defect_count, signals.max_length_px, signals.max_length_10um) == expected


def test_serial_belongs_to_the_write_that_triggers():
    handshake, text = make_ready_handshake(), [0x3030, 0x37C3, 0xA400, 0x5858]
    job = write_registers(handshake, 100, [1, 1, 1, 0, *text])
    assert job.serial == "007ä"
    handshake.complete_job(0, job, make_result(1, serial=job.serial))
    assert encode_registers(handshake.get_outputs(0, "plc"))[40:44] == [*text[:3], 0]
    write_registers(handshake, 2, [0, 1])
    assert write_registers(handshake, 0, [2, 1, 1, 0]).serial is None


@pytest.mark.parametrize("serial", [b"\xff", 65 * b"7"])
def test_invalid_serial_is_a_fault(serial):
    handshake = make_ready_handshake()
    assert handshake.apply_inputs(0, "plc", PlcInputs(trigger=1, serial=serial), 0) is None
    assert read_signals(handshake, "verdict", "reason") == (400, REASONS["bad_serial"])


def test_long_serial_is_omitted_not_truncated():
    assert encode_result(1, make_result(1, serial=65 * "7")).result_serial == b""


def test_changeover_waits_for_part_and_ready_waits_for_changeover():
    handshake = make_ready_handshake()
    job = write_registers(handshake, 2, [1])
    write_registers(handshake, 1, [2, 0])
    assert handshake.get_pending_changeover() is None
    handshake.complete_job(0, job, make_result(0))
    write_registers(handshake, 3, [1])
    write_registers(handshake, 3, [0])
    assert handshake.get_pending_changeover() == "hinge"
    assert read_signals(handshake, "ready", "running_product") == (0, 1)
    for ready in (0, 1):
        handshake.update_station(0, make_status(product="hinge", ready=ready, alarms=["camera"]))
        assert read_signals(handshake, "ready", "running_product", "alarm") == (ready, 2, 1)
    assert handshake.get_pending_changeover() is None
    assert make_ready_handshake({}, 0).get_pending_changeover() is None


def test_second_master_writes_only_after_first_times_out():
    handshake = make_ready_handshake()
    handshake.get_outputs(MASTER_TIMEOUT_S, "plc")
    with pytest.raises(MasterConflictError):
        write_registers(handshake, 2, [1], 2 * MASTER_TIMEOUT_S, "spare")
    assert write_registers(handshake, 2, [1], 2 * MASTER_TIMEOUT_S + 1, "spare") is None
    assert handshake.master == "spare"


def test_manual_lists_register_map_and_reason_codes():
    manual = (ROOT / "docs/modbus.md").read_text()
    rows = re.findall(r"^\| (\d+) \| `(.*)` \|", manual, re.M)
    pairs = [pair for start, names in rows for pair in enumerate(names.split("`, `"), int(start))]
    assert {name: address for address, name in pairs} == ADDRESSES
    manual = (ROOT / "docs/plc.md").read_text()
    codes = re.findall(r"(\d+) `(\w+)`", manual.partition("## Reasons")[2])
    assert {name: int(code) for code, name in codes} == REASONS
    protocol = (ROOT / "docs/protocol.md").read_text()
    cells = "".join(re.findall(r"^\| `(?:review|fault)` \| (.*?) \|", protocol, re.M))
    not_for_triggers = {"lost", "skipped"}  # A bridge sends no retry, and a strip has no triggers.
    assert set(re.findall(r"\w+", cells)) - set(REASONS) == not_for_triggers
