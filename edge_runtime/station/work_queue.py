"""The inspection loop's parts and tasks, in order of arrival."""

import math
import time
from collections import deque
from collections.abc import Callable

from edge_runtime.errors import UserError
from edge_runtime.protocol.messages import Context, Result
from edge_runtime.protocol.requests import Trigger
from edge_runtime.station.exposure_window import TriggerTime
from edge_runtime.station.pending_part import PendingPart, RecentTriggers, Respond
from edge_runtime.station.result_dispatcher import ResultDispatcher
from edge_runtime.station.settings import Settings
from edge_runtime.station.wakeup_socket import WakeupSocket

STALL_S = 0.05
"""A smaller uncertainty in a trigger's arrival time is the polling interval, and is not latency."""

Task = Callable[[], object]


class WorkQueue:
    """Only the loop removes items, and only the control thread adds triggers and tasks."""

    def __init__(
        self, settings: Settings, dispatcher: ResultDispatcher, journalled: list[Result]
    ) -> None:
        self._settings, self._dispatcher = settings, dispatcher
        self._deadline_s = (settings.effective_deadline_ms or math.inf) / 1000
        self._recent_triggers = RecentTriggers(journalled, self._deadline_s)
        self._items: deque[PendingPart | Task] = deque()
        self._pending_parts: list[PendingPart] = []
        self._trigger_times: deque[TriggerTime] = deque(maxlen=2 * settings.trigger_queue + 2)
        self._is_closed = False
        self.wakeup_socket = WakeupSocket()
        self.context: Context = {}
        self.trigger_observers: list[Callable[[TriggerTime], object]] = []
        """Called on the control thread for each trigger that is queued. They must not block."""

    @property
    def has_pending_task(self) -> bool:
        return any(not isinstance(item, PendingPart) for item in self._items.copy())

    def add_trigger(self, trigger: Trigger, respond: Respond, arrived_after: float) -> None:
        """Queue a trigger that reached the socket between `arrived_after` and now."""
        if not self._settings.triggered:
            raise UserError("This station is free-running. Start it with --triggered.")
        if trigger.retry and (first := self._recent_triggers.find_first_attempt(trigger)):
            self._dispatcher.reply_with_result(first, respond)
            return
        now, waited_s = time.monotonic(), trigger.waited_ms / 1000
        start_time = (arrived_after if now - arrived_after > STALL_S else now) - waited_s
        part = PendingPart(
            start_time,
            start_time + self._deadline_s,
            self.context | (trigger.context or {}),
            trigger,
            TriggerTime(arrived_after - waited_s, now),
            trigger.serial,
            responders=[respond],
        )
        self._recent_triggers.add_part(part)
        if not trigger.retry:
            self._trigger_times.append(part.trigger_time)
        self._pending_parts = [other for other in self._pending_parts if other.result is None]
        if trigger.retry:
            self._dispatcher.fail_part(part, "lost")
        elif self._is_closed:
            self._dispatcher.fail_part(part, "stopping")
        elif len(self._pending_parts) >= self._settings.trigger_queue:
            self._dispatcher.fail_part(part, "overload")
        else:
            for observer in self.trigger_observers:
                observer(part.trigger_time)
            self._pending_parts.append(part)
            self.add_item(part)

    def add_item(self, item: PendingPart | Task) -> None:
        self._items.append(item)
        self.wakeup_socket.notify()

    def create_free_running_part(self, start_time: float) -> PendingPart:
        """Return a part that a frame has announced, without a trigger request."""
        part = PendingPart(start_time, start_time + self._deadline_s, self.context)
        self._pending_parts = [part]
        return part

    def get_next_part(self) -> PendingPart | None:
        """Run the tasks at the head of the queue, and return the first part without a result."""
        while self._items:
            if not isinstance(item := self._items[0], PendingPart):
                item()
            elif item.result is None:
                return item
            self._items.popleft()
        return None

    def list_other_triggers(self, part: PendingPart) -> list[TriggerTime]:
        """Return the times of the triggers before and after that of `part`."""
        return [other for other in self._trigger_times.copy() if other is not part.trigger_time]

    def expire_parts(self, now: float) -> float:
        """Fault the parts that are past their deadline, and return the next deadline."""
        next_deadline = now + self._deadline_s
        for part in self._pending_parts:
            if part.result is None:
                if now >= part.deadline:
                    self._dispatcher.fail_part(part, "deadline")
                else:
                    next_deadline = min(next_deadline, part.deadline)
        return next_deadline

    def close(self, reason: str) -> None:
        """Fault every pending part with `reason`, and later triggers with `stopping`."""
        self._is_closed = True
        for part in self._pending_parts:
            self._dispatcher.fail_part(part, reason)
