"""Monitors the inspection loop from another thread: deadlines, alarms, heartbeat and hangs."""

import secrets
import time
from collections.abc import Callable
from typing import Any

from edge_runtime.common import systemd
from edge_runtime.protocol import replies
from edge_runtime.protocol.messages import HEARTBEAT_MS, AlarmKind, Heartbeat
from edge_runtime.station.inspection_loop import InspectionLoop
from edge_runtime.station.products import Products
from edge_runtime.station.result_dispatcher import ResultDispatcher
from edge_runtime.station.runtime import CameraRuntime
from edge_runtime.station.settings import Settings
from edge_runtime.station.work_queue import WorkQueue
from edge_runtime.storage.error_latch import ErrorLatch

MIN_STALL_S = 1.0
TICK_S, TRIGGERED_TICK_S = 0.05, 0.01
"""A trigger's arrival time is known to within two ticks."""


class BackendFailureError(Exception):
    """The backend has hung or fails permanently, which only a new process can repair."""


class Supervisor:
    """Runs on the control thread, and only reads the loop's state."""

    def __init__(
        self,
        settings: Settings,
        loop: InspectionLoop,
        products: Products,
        work_queue: WorkQueue,
        dispatcher: ResultDispatcher,
        error_latches: dict[AlarmKind, ErrorLatch],
    ) -> None:
        self._settings, self._loop, self._products = settings, loop, products
        self._work_queue, self._dispatcher = work_queue, dispatcher
        self._error_latches = error_latches
        self._deadline_ms = settings.effective_deadline_ms
        self._stall_s = max(MIN_STALL_S, (self._deadline_ms or 0) / 1000)
        self._run_id = secrets.token_hex(8)
        self._start_time = self._last_heartbeat_time = time.monotonic()
        self._next_heartbeat_time = 0.0
        self._was_ready = False
        self.observers: list[Callable[[Heartbeat], object]] = []

    def run_tick(self) -> float:
        """Run the checks that are due, and return the latest time for the next call."""
        now = time.monotonic()
        self._check_backend(now)
        next_deadline = self._work_queue.expire_parts(now)
        self._update_alarms()
        if now >= self._next_heartbeat_time or self._is_ready() != self._was_ready:
            if self._loop.iteration_time > self._last_heartbeat_time:
                systemd.send_notification("WATCHDOG=1")
            self._last_heartbeat_time, self._next_heartbeat_time = now, now + HEARTBEAT_MS / 1000
            self._publish_heartbeat()
        tick_s = TRIGGERED_TICK_S if self._settings.triggered else TICK_S
        return min(next_deadline, self._next_heartbeat_time, now + tick_s)

    def publish_shutdown(self) -> None:
        self._work_queue.close("stopping")
        self._update_storage_alarms()
        self._publish_heartbeat(state="stopped", reason=None, ready=False)

    def get_status(self) -> replies.Status:
        runtime, dispatcher = self._products.running, self._dispatcher
        cameras = {name: self._get_camera_status(name, c) for name, c in runtime.cameras.items()}
        first, *_ = statuses = cameras.values()
        windows_ms = [c.trigger_window_ms for c in statuses if c.trigger_window_ms]
        shadow = next(filter(None, (camera.shadow for camera in runtime.cameras.values())), None)
        return replies.Status(
            heartbeat=dispatcher.create_notice(Heartbeat, **self._get_heartbeat_fields()),
            source=first.source,
            uptime_s=round(time.monotonic() - self._start_time, 3),
            products=self._products.names,
            classes=first.classes,
            good=first.good,
            context=self._work_queue.context,
            deadline_ms=self._deadline_ms,
            trigger_window_ms=min(windows_ms, default=None),
            verdicts=dict(dispatcher.verdict_counts),
            skipped=dispatcher.skipped_count,
            alarms=dispatcher.alarms,
            shadow=shadow.get_counts() if shadow else None,
            cameras=cameras if self._settings.cameras else None,
        )

    def _get_camera_status(self, name: str, camera: CameraRuntime) -> replies.CameraStatus:
        channel = self._loop.channels[name]
        metadata = camera.inspector.model.metadata if camera.inspector else None
        has_window = self._settings.triggered and channel.source.is_live
        return replies.CameraStatus(
            source=channel.source.name,
            ready=channel.is_ready,
            model=camera.model_digest,
            classes={info.name: info.code for info in metadata.classes} if metadata else {},
            good=metadata.good if metadata else None,
            trigger_window_ms=channel.window_ms if has_window else None,
        )

    def _check_backend(self, now: float) -> None:
        inference_s = now - self._loop.inference_start_time
        if inference_s > self._settings.hang_timeout_ms / 1000:
            reason, message = "deadline", f"Inference has not returned for {inference_s:.1f} s."
        elif error := self._loop.backend_error:
            reason, message = "error", f"The backend fails its self-test: {error}"
        else:
            return
        self._work_queue.close(reason)
        self._publish_heartbeat()
        raise BackendFailureError(message)

    def _is_stalled(self) -> bool:
        return self._loop.iteration_time + self._stall_s < time.monotonic()

    def _is_ready(self) -> bool:
        loop = self._loop
        is_running = loop.has_started and not loop.backend_error and not self._is_stalled()
        return is_running and all(channel.is_ready for channel in loop.channels.values())

    def _update_alarms(self) -> None:
        faults = ", ".join(
            f"{name or channel.source.name} ({channel.source_fault})"
            for name, channel in self._loop.channels.items()
            if channel.source_fault
        )
        detail = f"no usable frames from {faults}" if faults else "frames arrive again"
        self._dispatcher.set_alarm("camera", bool(faults), detail)
        is_stalled = self._is_stalled()
        detail = f"the inspection loop has {'stalled' if is_stalled else 'resumed'}"
        self._dispatcher.set_alarm("stalled", is_stalled, detail)
        self._update_storage_alarms()

    def _update_storage_alarms(self) -> None:
        for kind, latch in self._error_latches.items():
            detail = latch.detail
            self._dispatcher.set_alarm(kind, bool(detail), detail or "no more failures")

    def _get_heartbeat_fields(self) -> dict[str, Any]:
        last, is_ready = self._dispatcher.last_result, self._is_ready()
        channels = self._loop.channels.values()
        awaits_trigger = self._settings.triggered or any(
            channel.is_hardware for channel in channels
        )
        reason = last.reason if last and last.verdict == "fault" else None
        if awaits_trigger and reason == "no_frame":
            reason = None  # `source_fault` is current, and the next trigger may be hours away.
        reason = next(filter(None, (channel.source_fault for channel in channels)), reason)
        reason = "stalled" if self._is_stalled() else reason
        is_running = is_ready and (awaits_trigger or last is not None)
        return {
            "state": "fault" if reason else "running" if is_running else "waiting",
            "reason": reason,
            "ready": is_ready,
            "triggered": self._settings.triggered,
            "run": self._run_id,
            "product": self._products.running.product,
            "alarms": sorted(self._dispatcher.alarms),
            "interval_ms": HEARTBEAT_MS,
        }

    def _publish_heartbeat(self, **overrides: object) -> None:
        self._dispatcher.count_subscribers()  # Drains the socket's subscription messages.
        fields = self._get_heartbeat_fields() | overrides
        heartbeat = self._dispatcher.publish_notice(Heartbeat, **fields)
        self._was_ready = heartbeat.ready
        for observer in self.observers:
            observer(heartbeat)
