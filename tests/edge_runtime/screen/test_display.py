"""The display for a sequence of messages, and shift statistics."""

import time
from collections import Counter
from datetime import datetime, timedelta, timezone
from typing import get_args

import pytest

from edge_runtime.plc import signals
from edge_runtime.protocol.messages import AlarmKind, Heartbeat
from edge_runtime.protocol.replies import Bucket
from edge_runtime.screen.display import StationMonitor
from edge_runtime.screen.production import compute_pareto
from edge_runtime.screen.settings import parse_shifts
from edge_runtime.screen.shifts import Shift, ShiftStatistics, find_shift
from edge_runtime.screen.texts import ALARMS, REASONS
from tests.support.screens import NOON, create_result


def create_heartbeat(seq, **changes):
    fields = {"state": "running", "ready": True, "run": "a"} | changes
    return Heartbeat(station="s", model="m", seq=seq, sent_at=NOON, interval_ms=500, **fields)


def get_display(now, *timed_events):
    monitor = StationMonitor()
    for at, event in [(0, create_heartbeat(0)), (0.1, create_result(1)), *timed_events]:
        monitor.handle_event(event, at)
    return monitor.get_display(now)


@pytest.mark.parametrize(
    ("now", "timed_events", "word"),
    [
        (1.4, [], "PASS"),
        (1.5, [], "NO SIGNAL"),
        (1.6, [(1.55, create_result(2))], "NO SIGNAL"),
        (5.1, [(5, create_heartbeat(1))], "READY"),
        (0.6, [(0.5, create_heartbeat(1, run="b"))], "READY"),
        (0.6, [(0.5, create_heartbeat(2))], "READY"),
        (0.6, [(0.5, create_heartbeat(1, state="stopped"))], "STOPPED"),
        (0.6, [(0.5, create_heartbeat(1, state="fault", reason="stalled"))], "FAULT"),
        (0.6, [(0.5, create_heartbeat(1, ready=False))], "NOT READY"),
        (0.6, [(0.5, create_result(2, verdict="fault", reason="of a later release"))], "FAULT"),
        (
            0.7,
            [(0.5, create_heartbeat(1, state="fault", reason="dark")), (0.6, create_result(2))],
            "PASS",
        ),
        (11, [(n, create_heartbeat(1)) for n in range(1, 11)], "READY"),
    ],
)
def test_display_shows_pass_only_while_it_is_the_latest_message(now, timed_events, word):
    assert get_display(now, *timed_events).word == word


def test_display_expires_with_the_heartbeat_timeout():
    assert get_display(1.2).valid_s == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("seq", "verdict", "run", "expected"),
    [
        (5, "reject", "a", "REJECT"),
        (5, "review", "a", "REVIEW"),
        (5, "pass", "a", "READY"),
        (4, "reject", "a", "READY"),
        (5, "reject", "earlier", "READY"),
    ],
)
def test_restore_applies_only_the_latest_result_and_never_a_pass(seq, verdict, run, expected):
    monitor = StationMonitor()
    monitor.handle_event(create_heartbeat(5), 0)
    monitor.restore_result(create_heartbeat(5, run=run), create_result(seq, verdict=verdict))
    assert monitor.get_display(0.1).word == expected


def test_pareto_is_sorted_cumulative_and_merges_rare_classes():
    bars = compute_pareto(Counter(a=2, b=50, c=20, d=10, e=8, f=5, g=4, h=1))
    assert [bar.label for bar in bars] == [*"bcdefg", "2 others"]
    assert [bar.cumulative_percent for bar in bars] == [50, 70, 80, 88, 93, 97, 100]


def test_every_station_reason_has_operator_text():
    bridge_reasons = {"not_ready", "overrun", "no_reply", "bad_serial"}
    assert signals.REASONS.keys() - bridge_reasons <= REASONS.keys()


def test_every_alarm_has_operator_text():
    assert set(ALARMS) == set(get_args(AlarmKind))


def test_shift_spans_midnight_and_daylight_saving_change(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        timestamp = datetime(2030, 10, 27, 2, tzinfo=timezone.utc)
        shift = find_shift(timestamp, parse_shifts("22:00, 6:00,14:00"))
    time.tzset()
    assert shift.start == datetime(2030, 10, 26, 20, tzinfo=timezone.utc)
    assert shift.end - shift.start == timedelta(hours=9)


def test_yield_excludes_faults_and_rounds_down():
    counts = [{"pass": 99_999, "reject": 1}, {}, {"fault": 50}]
    buckets = [Bucket(start=NOON, verdicts=verdicts, labels={}) for verdicts in counts]
    statistics = ShiftStatistics(Shift(NOON, NOON), buckets)
    assert statistics.yield_percent == 99.9
    assert [bar and bar["fault"] for bar in statistics.trend] == [0, None, 100]
