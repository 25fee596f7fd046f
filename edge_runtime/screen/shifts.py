"""Shifts, and the statistics of one."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from itertools import pairwise

from edge_runtime.protocol.messages import Verdict
from edge_runtime.protocol.replies import Bucket

BAR_COUNT = 32
NOT_PASSED: tuple[Verdict, ...] = ("reject", "review", "fault")


@dataclass(frozen=True)
class Shift:
    start: datetime
    end: datetime

    @property
    def bar_minutes(self) -> int:
        return math.ceil((self.end - self.start) / timedelta(minutes=BAR_COUNT))


def find_shift(timestamp: datetime, start_times: Sequence[time]) -> Shift:
    """Return the shift that contains `timestamp`. `start_times` are local to this machine."""
    today = timestamp.astimezone().date()
    boundaries = sorted(
        datetime.combine(today + timedelta(days), start).astimezone()
        for days in (-1, 0, 1)
        for start in start_times
    )
    return next(
        Shift(start, end) for start, end in pairwise(boundaries) if start <= timestamp < end
    )


def list_shifts(timestamp: datetime, start_times: Sequence[time], count: int) -> list[Shift]:
    """Return `count` consecutive shifts, newest first, from the one that contains `timestamp`."""
    shifts = [find_shift(timestamp, start_times)]
    while len(shifts) < count:
        shifts.append(find_shift(shifts[-1].start - timedelta(seconds=1), start_times))
    return shifts


def compute_yield_percent(verdicts: Counter[Verdict]) -> float | None:
    """Return passes among the inspected parts, rounded down so that 100 means all."""
    inspected_count = verdicts.total() - verdicts["fault"]
    return 1000 * verdicts["pass"] // inspected_count / 10 if inspected_count else None


class ShiftStatistics:
    def __init__(self, shift: Shift, buckets: Sequence[Bucket]) -> None:
        self.shift = shift
        self.verdicts: Counter[Verdict] = sum((Counter(b.verdicts) for b in buckets), Counter())
        self.labels: Counter[str] = sum((Counter(b.labels) for b in buckets), Counter())
        self.trend = [
            {verdict: 100 * bucket.verdicts.get(verdict, 0) / total for verdict in NOT_PASSED}
            if (total := sum(bucket.verdicts.values()))
            else None
            for bucket in buckets
        ]
        """For each bar, the percentages that did not pass; None where there was no result."""
        peak = max((sum(bar.values()) for bar in self.trend if bar), default=0)
        self.trend_max = next((limit for limit in (1, 2, 5, 10, 20, 50) if peak <= limit), 100)
        self.yield_percent = compute_yield_percent(self.verdicts)
