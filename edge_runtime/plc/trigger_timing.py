"""Lower bounds on the time at which a trigger was raised. Times are monotonic, in seconds."""

import asyncio
import math
import time
from collections import deque
from itertools import pairwise

HISTORY_LENGTH = 512
RECENT_INTERVAL_COUNT = 8
BURST_DURATION_S = 0.05
"""The requests that queued up during a stall are handled within this time."""
TICK_INTERVAL_S = 0.005


class PollHistory:
    """The times of the master's requests, from which the age of a rising edge follows.

    A master reports an edge in its next request, so the edge is up to one poll interval old, plus
    any stall of the link or the bridge. The stall need not be the last interval: it may have
    delayed earlier requests, or retries of them, which still carried `trigger` = 0.
    """

    def __init__(self) -> None:
        self._request_times: deque[float] = deque(maxlen=HISTORY_LENGTH)
        self._acknowledged_time = -math.inf

    def record_request(self, now: float, ends_handshake: bool = False) -> None:
        """`ends_handshake`: it releases `result_ack`, so the master had the previous response."""
        if ends_handshake:
            self._acknowledged_time = self._request_times[-1]
        self._request_times.append(now)

    def get_earliest_edge_time(self) -> float:
        """Return the earliest time of an edge that the last recorded request reported."""
        now = self._request_times[-1]
        intervals = [end - start for start, end in pairwise(self._request_times)]
        # The upper quartile, as a poll may consist of several back-to-back requests.
        poll_interval = sorted(intervals)[len(intervals) * 3 // 4]
        burst_count = sum(each > now - BURST_DURATION_S for each in self._request_times)
        recent = intervals[-max(RECENT_INTERVAL_COUNT, burst_count) :]
        stall = sum(max(0, interval - poll_interval) for interval in recent)
        return max(now - min(poll_interval + stall, sum(recent)), self._acknowledged_time)


class EventLoopMonitor:
    """Detects stalls of this process, during which requests wait unread in socket buffers."""

    def __init__(self) -> None:
        # After a stall, the loop can tick before it has handled the requests that were waiting.
        self._tick_times = deque([time.monotonic()], maxlen=3)

    async def record_ticks(self) -> None:
        while True:
            await asyncio.sleep(TICK_INTERVAL_S)
            self._tick_times.append(time.monotonic())

    def get_earliest_arrival_time(self) -> float:
        """Return the earliest time at which the request now being handled can have arrived."""
        return self._tick_times[0]
