"""A verdict comes from a frame exposed in its trigger's window, and is published in time."""

import math
import time
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import msgspec
import pytest
import zmq
from hypothesis import example, given
from hypothesis import strategies as st

from edge_runtime.inspection.inspector import CameraState
from edge_runtime.protocol.messages import Finding
from edge_runtime.protocol.sockets import connect
from edge_runtime.sources import Frame
from edge_runtime.sources.exposure_clock import ExposureClock
from edge_runtime.station import camera_channel
from edge_runtime.station.camera_channel import CameraChannel
from edge_runtime.station.control_socket import ArrivalClock
from edge_runtime.station.exposure_window import TriggerTime
from edge_runtime.station.pending_part import PendingPart
from edge_runtime.station.result_dispatcher import ResultDispatcher
from edge_runtime.station.runtime import CameraRuntime, ProductRuntime
from edge_runtime.station.settings import Camera
from edge_runtime.station.supervisor import TRIGGERED_TICK_S
from edge_runtime.storage.result_store import ResultStore
from edge_runtime.storage.state_directory import StateDirectory
from tests.support.conveyor import Conveyor
from tests.support.processes import wait_until
from tests.support.stations import Station
from tests.support.tiny_model import TIMEOUT_S

DURATION_S = 8.0
PLC_POLL_S = 0.02
TRIGGER_TIMES = st.lists(st.floats(2, 4), min_size=1, max_size=8).map(sorted)
STALLS = st.lists(st.tuples(st.floats(1.5, 4), st.floats(0.001, 0.8)), max_size=3).map(sorted)
"""Pairs of start time and duration."""


def delay_by_stalls(time_s: float, stalls) -> float:
    for start, duration in stalls:
        if start <= time_s < start + duration:
            time_s = start + duration
    return time_s


class SimulatedSource:
    """A source on a virtual clock. Each frame's `image` is its true exposure time."""

    name, is_live, is_ready = "camera", True, True

    def __init__(self, frames: list[Frame], trigger_mode: str = "free_run") -> None:
        self.frames, self.trigger_mode, self.now = frames, trigger_mode, 0.0
        self.close_times = []

    def read_frame(self, timeout_s, exposed_after=-math.inf):
        if self.frames and self.frames[0].captured <= self.now + timeout_s:
            self.now = max(self.now, self.frames[0].captured)
            return self.frames.pop(0)
        self.now += timeout_s
        return None

    def close(self):
        self.close_times.append(self.now)


def match_frames(source, trigger_times: list[TriggerTime], delay_ms=0, window_ms=None):
    """Yield the frame or fault that a station's channel gives each trigger, and the window."""
    channel = CameraChannel(source, Camera(trigger_delay_ms=delay_ms), window_ms)
    with mock.patch.object(camera_channel, "time", SimpleNamespace(monotonic=lambda: source.now)):
        for trigger_time in trigger_times:
            source.now, frame = max(source.now, trigger_time.latest), None
            while frame is None:
                assert source.now < 2 * DURATION_S
                others = [
                    t for t in trigger_times if t is not trigger_time and t.latest <= source.now
                ]
                frame = channel.read_part_frame(trigger_time, others, 0.1)
            yield frame, channel.window_ms


def simulate_free_run(interval_s: float, stalls, dropouts):
    clock = ExposureClock()
    for index in range(int(DURATION_S / interval_s)):
        exposure_time = index * interval_s
        if delay_by_stalls(exposure_time, dropouts) == exposure_time:
            arrival_time = delay_by_stalls(exposure_time + 0.001, stalls)
            yield Frame(
                "camera",
                index,
                exposure_time,
                captured=arrival_time,
                exposed=clock.estimate_exposure(arrival_time, exposure_time),
                interval_s=interval_s,
                max_wait_s=2 * interval_s,
            )


def simulate_trigger(raised_at: float, bridge_stalls, station_stalls) -> TriggerTime:
    """Send a trigger through a polling PLC, a bridge and the control socket."""
    poll_time = last_low_time = 0.0
    while poll_time < raised_at:
        last_low_time = poll_time
        poll_time = delay_by_stalls(poll_time + PLC_POLL_S, bridge_stalls)
    clock, now = ArrivalClock(0.0), 0.0
    readable_at = delay_by_stalls(poll_time, station_stalls) + 0.0005  # ZeroMQ's I/O thread.
    while now < readable_at:
        clock.record_empty_socket(now)
        now = delay_by_stalls(min(now + TRIGGERED_TICK_S, readable_at), station_stalls)
    return TriggerTime(clock.earliest_time - (poll_time - last_low_time), now)


@given(
    raised_times=TRIGGER_TIMES,
    stalls=st.tuples(STALLS, STALLS, STALLS, STALLS),
    interval_s=st.sampled_from([0.01, 0.04, 0.1]),
    delay_ms=st.sampled_from([0, 150]),
    window_ms=st.sampled_from([None, 400]),
)
@example([2.0, 2.5, 3.013], ([], [], [], []), 0.04, 0, None)
@example([2.0] * 8, ([], [], [], []), 0.04, 0, None)
def test_frame_is_exposed_inside_window_under_any_stall(
    raised_times, stalls, interval_s, delay_ms, window_ms
):
    camera_stalls, dropouts, *trigger_stalls = stalls
    source = SimulatedSource(list(simulate_free_run(interval_s, camera_stalls, dropouts)))
    trigger_times = [simulate_trigger(raised_at, *trigger_stalls) for raised_at in raised_times]
    matches = list(match_frames(source, trigger_times, delay_ms, window_ms))
    for index, (frame, length_ms) in enumerate(matches):
        if frame.image is not None:
            assert 0 <= 1000 * (frame.image - raised_times[index]) - delay_ms <= length_ms
        else:  # Only a stall or a burst may cost a part its frame.
            gap_s = raised_times[index] - raised_times[index - 1] if index else math.inf
            assert any(stalls) or gap_s < 2 * (interval_s + PLC_POLL_S)
    numbers = [frame.number for frame, _ in matches if frame.image is not None]
    assert numbers == sorted(set(numbers))


@pytest.mark.parametrize(
    ("lag_s", "window_ms", "is_reconnected"),
    [(0.15, None, True), (0.15, 500, False), (0, 20, False)],
)
def test_source_that_stays_behind_the_window_is_reconnected(lag_s, window_ms, is_reconnected):
    """Timestamps that count frames fall behind permanently at each dropout."""
    frames = [replace(f, exposed=f.exposed - lag_s) for f in simulate_free_run(0.02, [], [])]
    source = SimulatedSource(frames)
    list(match_frames(source, [TriggerTime(t, t) for t in (2, 2.5, 3, 3.5)], 0, window_ms))
    assert bool(source.close_times) == is_reconnected


def create_hardware_frame(exposure_time: float, transfer_s: float = 0.005, **fields) -> Frame:
    times = {"exposed": exposure_time - 0.005, "captured": exposure_time + transfer_s}
    return Frame(**{"source": "camera", "number": 0, "image": exposure_time, **times, **fields})


def create_gap_marker(arrival_time: float) -> Frame:
    return Frame("camera", 0, None, "lost_frame", captured=arrival_time, exposed=-math.inf)


@pytest.mark.parametrize(("has_gap", "report_delay_s"), [(True, 0.05), (True, 0.5), (False, 0.05)])
def test_next_frame_does_not_answer_before_its_own_trigger_is_known(has_gap, report_delay_s):
    """The first part has no frame. The second's lies in the first's window, its trigger after."""
    frames = [create_gap_marker(1.08)] * has_gap + [create_hardware_frame(1.08)]
    trigger_times = [TriggerTime(1, 1), TriggerTime(1.08, 1.08 + report_delay_s)]
    frame, _ = next(match_frames(SimulatedSource(frames, "hardware"), trigger_times))
    assert (frame.image, frame.fault) == (None, "lost_frame")


def test_persistently_frozen_stream_is_a_source_fault():
    frames = [replace(f, is_frozen=2 < f.captured < 5) for f in simulate_free_run(0.1, [], [])]
    source = SimulatedSource(frames)
    channel, faults = CameraChannel(source, Camera(), None), {}
    while frame := channel.read_frame(1):
        faults[round(frame.captured, 1)] = channel.source_fault
    assert (faults[2.5], faults[3.5], faults[5.5]) == (None, "frozen", None)


@given(
    events=st.lists(
        st.sampled_from(
            ["normal", "lost", "incomplete", "extra", "late", "no_pulse", "no_trigger"]
        ),
        min_size=1,
        max_size=12,
    ),
    pitch_s=st.sampled_from([0.2, 0.4]),
    stalls=st.tuples(STALLS, STALLS),
)
@example(["normal", "lost", "normal", "extra", "normal", "late", "normal"], 0.4, ([], []))
@example(["incomplete", "normal", "no_trigger", "normal"], 0.2, ([], []))
def test_hardware_frame_fault_never_shifts_later_verdicts(events, pitch_s, stalls):
    """A light barrier exposes each part, and the PLC reports the same part a little later."""
    frames, parts = [], []
    for index, event in enumerate(events):
        part_time = 1.5 + index * pitch_s
        if event == "incomplete":
            frames.append(create_hardware_frame(part_time, image=None, fault="lost_frame"))
        elif event == "lost":
            frames.append(create_gap_marker(part_time))
        elif event != "no_pulse":
            frames.append(create_hardware_frame(part_time, 0.15 if event == "late" else 0.005))
        if event == "extra":
            frames.append(create_hardware_frame(part_time + 0.01))
        if event != "no_trigger":
            parts.append((part_time, event))
    trigger_times = [simulate_trigger(part_time, *stalls) for part_time, _ in parts]
    matches = list(match_frames(SimulatedSource(frames, "hardware"), trigger_times))
    reasons = {"late": "late_frame", "extra": "extra_frame"}
    for (part_time, event), (frame, _) in zip(parts, matches, strict=True):
        assert frame.image is None or abs(frame.image - part_time) < 0.011
        if not any(stalls) and pitch_s == 0.4:
            expected = None if event == "normal" else reasons.get(event, "lost_frame")
            assert (frame.fault if frame.image is None else None) == expected


@pytest.mark.parametrize("lost_index", range(4))
def test_hardware_parts_closer_than_window_are_not_confused(lost_index):
    part_times = [1.0, 1.06, 1.12, 1.18]
    frames = [create_hardware_frame(t) for i, t in enumerate(part_times) if i != lost_index]
    trigger_times = [TriggerTime(part_time, part_time) for part_time in part_times]
    for window_ms, expected_count in [(None, 0), (30, 3)]:
        source = SimulatedSource(list(frames), "hardware")
        images = [frame.image for frame, _ in match_frames(source, trigger_times, 0, window_ms)]
        assert all(image in (None, t) for image, t in zip(images, part_times, strict=True))
        assert sum(image is not None for image in images) >= expected_count


def test_next_part_does_not_answer_a_delayed_trigger_or_a_burst(tmp_path):
    limits = ["--deadline-ms", 15_000, "--camera-timeout-ms", 15_000, "--trigger-queue", 40]
    with (
        Conveyor(fps=25) as conveyor,
        Station(tmp_path, *conveyor.options, "--triggered", *limits) as station,
        connect(zmq.DEALER, station.link.control) as plc,
    ):
        client = station.start().client
        wait_until(lambda: client.trigger(0).verdict == "pass", "a good part passes")
        assert 150 <= client.status().trigger_window_ms < 300
        assert client.trigger(1, raised_at=time.monotonic() - 0.3).reason == "late_frame"

        conveyor.label, plc.rcvtimeo = "rust", 1000 * TIMEOUT_S
        for _ in range(20):
            plc.send_multipart([b"", b'{"request": "trigger", "trigger_id": 2}'])
        time.sleep(0.3)
        conveyor.label = "good"
        results = [msgspec.json.decode(plc.recv_multipart()[1])["result"] for _ in range(20)]
        assert {result["reason"] for result in results} <= {None, "late_frame"}
        assert "pass" not in {result["verdict"] for result in results}
        wait_until(lambda: client.trigger(3).verdict == "pass", "a good part passes again")


def test_slow_journal_write_turns_pass_into_deadline_fault(tmp_path):
    class SlowStore(ResultStore):
        def append(self, *arguments):
            time.sleep(max(0, part.deadline + 0.001 - time.monotonic()))
            return super().append(*arguments)

    bodies = []
    publisher = SimpleNamespace(send=lambda kind, body: bodies.append(body))
    runtime = ProductRuntime(None, {"": CameraRuntime(CameraState())})
    products = SimpleNamespace(running=runtime)
    with (
        closing(StateDirectory(tmp_path)) as state,
        closing(SlowStore(tmp_path, 10**7, 10**7)) as store,
    ):
        dispatcher = ResultDispatcher("line1", {"": "camera"}, products, publisher, state, store)
        part = PendingPart(time.monotonic(), time.monotonic() + 0.1)
        result = dispatcher.complete_part(part, {"": Finding(verdict="pass")}, runtime)
        assert (result.seq, result.verdict, result.reason) == (1, "fault", "deadline")
        assert bodies == [msgspec.json.encode(result)]
        assert store.read(0, 9, 9)[0] == [result]

        retry_replies = []
        dispatcher.reply_with_result(part, retry_replies.append)
        assert retry_replies[0].result.replayed
