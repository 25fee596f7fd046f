"""Faults under traffic: no false pass, no lost or reused seq, and the line recovers.

docs/faults.md lists every fault with its test. EDGE_INSPECT_KILLS sets the length.
"""

import os
import random
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import msgspec
import pytest

from edge_runtime.client import Missing, Replayed, Subscriber
from edge_runtime.plc.signals import VERDICTS
from edge_runtime.protocol.messages import Result
from tests.support.bridges import Bridge, Master
from tests.support.conveyor import Conveyor
from tests.support.processes import wait_until
from tests.support.stations import DIRECTORY_SOURCE, Station
from tests.support.structured_text import PlcProgram

KILLS = int(os.environ.get("EDGE_INSPECT_KILLS", 1))
OUTAGES = max(1, KILLS // 10)
PASS = VERDICTS["pass"]
DWELL_S = 0.15
"""How long a part stays in view during a stall. The default window is 0.12 s at 50 fps."""
DELAYED_FRAMES = [("good", "frozen"), ("rust", "running")]
"""A good part's frames are delayed, and arrive just after a bad part's trigger."""


@contextmanager
def run_repeatedly(step):
    """Call `step` repeatedly on a thread. Gives a wait that ends if the thread has failed."""
    stopping = threading.Event()

    def repeat():
        while not stopping.is_set():
            step()

    with ThreadPoolExecutor(1) as thread:
        work = thread.submit(repeat)
        try:
            yield lambda condition, description: wait_until(
                lambda: work.done() or condition(), description
            )
        finally:
            stopping.set()
            work.result()


@contextmanager
def verify_journal(station: Station):
    """Follow a station throughout, and at the end compare the received results with its journal."""
    received: list[Result] = []

    def receive_event():
        event = subscriber.receive(0.05)
        assert not isinstance(event, Missing), event
        if isinstance(event, Result | Replayed):
            result = getattr(event, "result", event)
            assert result.replayed == isinstance(event, Replayed)
            received.append(msgspec.structs.replace(result, replayed=False))

    with Subscriber(station.link, after=0) as subscriber, run_repeatedly(receive_event) as wait:
        yield received
        journal = station.read_journal()
        wait(lambda: len(received) >= len(journal), "the subscriber has caught up")
    assert [result.seq for result in received] == list(range(1, len(received) + 1))
    assert received[: len(journal)] == journal


class Part(NamedTuple):
    label: str
    passed: bool
    registers: dict[str, int]


class Line:
    """A PLC that runs the manual's example. Its conveyor moves on whatever has failed."""

    def __init__(self, conveyor: Conveyor, master: Master) -> None:
        self.parts: list[Part] = []
        self.script: list[tuple[str, str]] = []
        """The next parts' labels, and what the stream does from the moment each is triggered."""
        self.stalls: list[Callable[[bool], object]] = []
        """Each stalls a component across a bad part's trigger, until a good part is in view."""
        self._conveyor, self._master, self._plc = conveyor, master, PlcProgram()
        self._plc.variables |= {"TriggerId": 65533, "Timeout": 0.5}
        self._random = random.Random(0)

    def process_part(self) -> None:
        for _ in range(10):
            if self._run_scan(Part=False)["ResultAck"] == 0 and self._master.registers["ready"]:
                break
        default = self._random.choice(["good", "rust"]), None
        label, stream = self.script.pop(0) if self.script else default
        stall = None
        if self.stalls:
            label, set_stalled = "rust", self.stalls.pop()
            stall = threading.Thread(target=self._end_stall, args=[set_stalled])
            set_stalled(True)
        self._conveyor.label = label
        if stall:
            stall.start()
        plc = self._run_scan(Part=True)
        if stream:
            self._conveyor.state = stream
        while not (plc["Pass"] or plc["Reject"]):
            registers = self._master.registers
            plc = self._run_scan(Part=True)
        assert label == "good" or not plc["Pass"]
        if stall:
            stall.join()
        self.parts.append(Part(label, plc["Pass"], registers if plc["Pass"] else {}))

    def _end_stall(self, set_stalled) -> None:
        time.sleep(DWELL_S)
        self._conveyor.label = "good"
        time.sleep(self._random.uniform(0, 0.15))
        set_stalled(False)

    def _run_scan(self, **inputs) -> dict:
        plc = self._plc.run_scan(self._master.registers, **inputs)
        self._master.exchange_registers(plc["TriggerId"], 0, plc["Trigger"], plc["ResultAck"])
        read = self._master.registers
        if plc["Trigger"] and read["verdict"] == PASS:  # Even for a PLC that compares no ids.
            assert (read["result_id"], self._conveyor.label) == (plc["TriggerId"], "good")
        time.sleep(0.005)
        return plc


@pytest.fixture
def conveyor():
    with Conveyor() as conveyor:
        yield conveyor


def test_kills_at_full_speed_lose_no_result(tmp_path):
    rng = random.Random(0)
    with (
        Station(tmp_path, *DIRECTORY_SOURCE) as station,
        verify_journal(station.start()) as received,
    ):
        for _ in range(KILLS):
            station.wait_for_heartbeat(state="running")
            time.sleep(rng.uniform(0, 0.2))
            station.kill()
            station.start()
        station.wait_for_heartbeat(state="running")
    assert {result.source for result in received if result.verdict == "pass"} == {"0.png"}
    assert sum(result.frame == 0 for result in received) == KILLS + 1
    print(f"{KILLS} kills, {len(received)} results")


def test_line_passes_no_bad_part_and_recovers_from_each_fault(tmp_path, conveyor):
    rng = random.Random(0)
    with ExitStack() as stack:
        station = Station(tmp_path, *conveyor.options, "--triggered", "--deadline-ms", 400)
        stack.enter_context(station)
        bridge = stack.enter_context(Bridge(station))
        received = stack.enter_context(verify_journal(station.start()))
        line = Line(conveyor, stack.enter_context(Master(bridge.port, timeout_s=0.35)))
        wait = stack.enter_context(run_repeatedly(line.process_part))

        def wait_for_parts(count, predicate=lambda part: True):
            start = len(line.parts)
            wait(lambda: sum(map(predicate, line.parts[start:])) >= count, "parts are processed")

        def kill_program(program):
            program.kill()
            program.start()

        def suspend_program(program):
            program.running.process.send_signal(signal.SIGSTOP)
            wait_for_parts(2)
            program.running.process.send_signal(signal.SIGCONT)

        def interrupt_stream(state):
            conveyor.state = state
            station.wait_for_heartbeat(ready=False, alarms=["camera"])
            conveyor.state = "running"

        def run_script(script):
            line.script += script
            wait(lambda: not line.script, "the script has ended")

        def stall_at_trigger(component):
            def set_stalled(stalled):
                if component is conveyor:
                    conveyor.state = "dropout" if stalled else "running"
                else:
                    process = component.running.process
                    process.send_signal(signal.SIGSTOP if stalled else signal.SIGCONT)

            line.stalls.append(set_stalled)
            wait(lambda: not line.stalls, "the stall has begun")

        faults = [(kill_program, station)] * KILLS
        faults += (KILLS + 1) // 2 * [(stall_at_trigger, c) for c in (conveyor, station, bridge)]
        faults += OUTAGES * [
            *[
                (kill_program, bridge),
                (suspend_program, station),
                (suspend_program, bridge),
                (run_script, DELAYED_FRAMES),
            ],
            *[(interrupt_stream, "stopped"), (interrupt_stream, "frozen")],
        ]
        rng.shuffle(faults)
        wait_for_parts(4, lambda part: part.passed)
        for fault, argument in faults:
            time.sleep(rng.uniform(0, 0.1))
            fault(argument)
            wait_for_parts(2, lambda part: part.passed)

    passes = [part.registers for part in line.parts if part.passed]
    seqs = [registers["seq_high"] << 16 | registers["seq_low"] for registers in passes]
    assert seqs == sorted(set(seqs))
    for seq, registers in zip(seqs, passes, strict=True):
        result = received[seq - 1]
        assert (result.verdict, result.trigger_id) == ("pass", registers["result_id"])
    assert "reject" in {result.verdict for result in received}
    assert "Traceback" not in bridge.running.log + station.running.log
    print(f"{len(faults)} faults, {len(line.parts)} parts, {len(passes)} passed")
