"""From a station's messages to the displayed word. Only this module can display `PASS`."""

import math
import statistics
from collections import deque
from dataclasses import dataclass, replace
from datetime import datetime

from edge_runtime.client import Event
from edge_runtime.protocol.messages import Heartbeat, Result, Verdict
from edge_runtime.screen.texts import describe_finding, explain_reason

HEARTBEAT_TIMEOUT_S = 1.5
PASS_DISPLAY_S = 10.0
LATENCY_WINDOW = 200
HELD_VERDICTS: tuple[Verdict, ...] = "reject", "review"
"""Displayed with their image until the next result."""


@dataclass(frozen=True)
class Display:
    style: str
    """A CSS class: a verdict, `idle`, or `off` for an unreachable station."""
    word: str
    headline: str
    advice: str = ""
    result: Result | None = None
    valid_s: float = HEARTBEAT_TIMEOUT_S
    """How long a page may show this without an update."""


class StationMonitor:
    """The latest messages of one station. Times are monotonic. Not thread-safe."""

    def __init__(self) -> None:
        self.heartbeat: Heartbeat | None = None
        self._result: Result | None = None
        self._known_seq = 0
        self._heartbeat_time = self._result_time = -math.inf
        self._heartbeat_wall_time = datetime.now()
        self._latencies_ms: deque[float] = deque(maxlen=LATENCY_WINDOW)

    @property
    def has_missed_result(self) -> bool:
        return self.heartbeat is not None and self.heartbeat.seq > self._known_seq

    def handle_event(self, event: Event, now: float) -> None:
        if isinstance(event, Result):
            self._result, self._result_time, self._known_seq = event, now, event.seq
            self._latencies_ms.append(event.latency_ms)
        elif isinstance(event, Heartbeat):
            if not self.is_alive(now) or (self.heartbeat and self.heartbeat.run != event.run):
                self._result, self._known_seq = None, 0
            self.heartbeat, self._heartbeat_time = event, now
            self._heartbeat_wall_time = datetime.now()

    def restore_result(self, heartbeat: Heartbeat, result: Result | None) -> None:
        """Apply the last result, as fetched after `heartbeat`. A pass is never restored."""
        if self.heartbeat and self.heartbeat.run == heartbeat.run and self.has_missed_result:
            self._known_seq = max(self._known_seq, heartbeat.seq)
            if result and result.verdict != "pass" and result.seq == self._known_seq:
                self._result = result

    def is_alive(self, now: float) -> bool:
        is_stopped = self.heartbeat is None or self.heartbeat.state == "stopped"
        return not is_stopped and now < self._heartbeat_time + HEARTBEAT_TIMEOUT_S

    def get_latency_ms(self) -> tuple[float, float] | None:
        """Return the median and the maximum over the last results."""
        latencies_ms = self._latencies_ms
        return (statistics.median(latencies_ms), max(latencies_ms)) if latencies_ms else None

    def get_display(self, now: float) -> Display:
        if self.heartbeat and self.is_alive(now):
            display = self._get_live_display(self.heartbeat, now)
            return replace(display, valid_s=self._heartbeat_time + HEARTBEAT_TIMEOUT_S - now)
        advice = "Let no part through. Check the station and its network."
        if self.heartbeat is None:
            return Display("off", "NO SIGNAL", "The station has not been heard", advice)
        since = f"since {self._heartbeat_wall_time:%H:%M:%S}"
        if self.heartbeat.state == "stopped":
            return Display("off", "STOPPED", f"Not inspecting {since}", "Let no part through.")
        return Display("off", "NO SIGNAL", f"Silent {since}", advice)

    def _get_live_display(self, heartbeat: Heartbeat, now: float) -> Display:
        result = self._result if self._result and self._result.seq >= heartbeat.seq else None
        if result is None or result.seq == heartbeat.seq:  # The heartbeat is more recent.
            if heartbeat.state == "fault":
                cause = result if result and result.reason == heartbeat.reason else None
                return Display("fault", "FAULT", *explain_reason(heartbeat.reason), cause)
            if not heartbeat.ready:
                return Display("fault", "NOT READY", "No picture yet", "Let no part through.")
        if result is None or (
            result.verdict == "pass" and now > self._result_time + PASS_DISPLAY_S
        ):
            return Display("idle", "READY", "Waiting for a part")
        advice = explain_reason(result.reason)[1] if result.reason else result.rule or ""
        return Display(
            result.verdict, result.verdict.upper(), describe_finding(result), advice, result
        )
