"""A part that awaits its result, and the cache that lets a trigger be retried."""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone

from edge_runtime.protocol.messages import Context, Result
from edge_runtime.protocol.replies import Reply
from edge_runtime.protocol.requests import Trigger
from edge_runtime.sources.base import Frame
from edge_runtime.station.exposure_window import TriggerTime

RECENT_TRIGGER_COUNT, RECENT_TRIGGER_TTL_S = 1024, 60.0
NO_TRIGGER_TIME = TriggerTime(-math.inf, -math.inf)

Respond = Callable[[Reply], None]


@dataclass(eq=False, slots=True)
class PendingPart:
    """Times are monotonic, so that a step of the wall clock moves no deadline."""

    start_time: float
    deadline: float = math.inf
    context: Context | None = None
    trigger: Trigger | None = None
    trigger_time: TriggerTime = NO_TRIGGER_TIME
    serial: str | None = None
    frames: Mapping[str, Frame] = field(default_factory=dict)
    """By camera name. Replaced and never mutated, because the control thread reads it too."""
    responders: list[Respond] = field(default_factory=list)
    result: Result | None = None

    def matches_product(self, product: str | None) -> bool:
        return self.trigger is None or self.trigger.product in (None, product)


class RecentTriggers:
    def __init__(self, journalled: list[Result], deadline_s: float) -> None:
        self._parts: OrderedDict[str, PendingPart] = OrderedDict()
        now = datetime.now(timezone.utc)
        for result in journalled:
            if result.request_id and result.trigger_id is not None:
                age_s = abs((now - result.captured_at).total_seconds())
                trigger = Trigger(trigger_id=result.trigger_id, request_id=result.request_id)
                start_time = time.monotonic() - age_s - result.latency_ms / 1000
                deadline = start_time + deadline_s
                self.add_part(PendingPart(start_time, deadline, trigger=trigger, result=result))

    def add_part(self, part: PendingPart) -> None:
        if part.trigger and (key := part.trigger.request_id):
            self._parts.pop(key, None)
            self._parts[key] = part
            if len(self._parts) > RECENT_TRIGGER_COUNT:
                self._parts.popitem(last=False)

    def find_first_attempt(self, retry: Trigger) -> PendingPart | None:
        part = self._parts.get(retry.request_id or "")
        if part and part.trigger and part.trigger.trigger_id == retry.trigger_id:
            age_s = time.monotonic() - part.start_time
            return part if part.result is None or age_s < RECENT_TRIGGER_TTL_S else None
        return None
