"""The station's inspection loop: trigger, capture, inspect, decide, journal, publish."""

import math
import select
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import msgspec

from edge_runtime.errors import FrameError, UserError
from edge_runtime.inspection.heatmap import Inspection
from edge_runtime.inspection.verdicts import create_fault
from edge_runtime.protocol.messages import Finding
from edge_runtime.sources.base import POLL_S, Frame
from edge_runtime.station.audit_recorder import Author
from edge_runtime.station.camera_channel import CameraChannel
from edge_runtime.station.exposure_window import TriggerTime
from edge_runtime.station.part_monitor import PartMonitor
from edge_runtime.station.pending_part import PendingPart
from edge_runtime.station.products import Products
from edge_runtime.station.result_dispatcher import ResultDispatcher
from edge_runtime.station.runtime import ProductRuntime
from edge_runtime.station.settings import Settings
from edge_runtime.station.work_queue import WorkQueue

SUBSCRIBER_POLL_S = 0.02
TRANSIT_S = 0.5
"""How long an idle station keeps hardware frames for a trigger that is in transit."""


class InspectionLoop:
    """The supervisor reads the public attributes from another thread."""

    def __init__(
        self,
        settings: Settings,
        channels: Mapping[str, CameraChannel],
        products: Products,
        work_queue: WorkQueue,
        dispatcher: ResultDispatcher,
        monitor: PartMonitor,
    ) -> None:
        self.channels = channels
        self._settings, self._products, self._work_queue = settings, products, work_queue
        self._dispatcher, self._monitor = dispatcher, monitor
        self._next_frame_time = 0.0
        self._is_stopping = False
        self.has_started = False
        self.iteration_time = time.monotonic()
        self.inference_start_time = math.inf
        self.backend_error: str | None = None

    def stop(self) -> None:
        """Finish the current frame and leave `run`. Safe to call from a signal handler."""
        self._is_stopping = True

    def run(self, after_iteration: Callable[[], object]) -> None:
        """Inspect until stopped, or to the end of a recording."""
        if self._settings.triggered:
            run_iteration = self._serve_trigger
        elif len(self.channels) > 1:
            run_iteration = self._serve_shared_trigger
        else:
            run_iteration = self._serve_next_frame
        subscriber_count = self._settings.wait_for_subscribers
        with suppress(EOFError):
            while not self._is_stopping:
                self.iteration_time = time.monotonic()
                if self.backend_error:  # The supervisor restarts the process.
                    self._sleep_until(math.inf)
                elif self.has_started or self._dispatcher.count_subscribers() >= subscriber_count:
                    self.has_started = True
                    run_iteration()
                else:
                    self._work_queue.get_next_part()
                    self._sleep_until(self.iteration_time + SUBSCRIBER_POLL_S)
                after_iteration()

    def select_product(self, product: str, author: Author) -> None:
        """A task for the work queue, because the sources belong to this thread."""
        previous = self._products.running.product
        self._products.select_product(product, author)
        if product != previous:
            for name, camera in self._products.running.cameras.items():
                self.channels[name].apply_controls(camera.controls)

    def _serve_trigger(self) -> None:
        self._work_queue.wakeup_socket.clear()
        part, start_time = self._work_queue.get_next_part(), math.inf
        if part:
            start_time = min(c.get_start_time(part.trigger_time) for c in self.channels.values())
        if part and not part.matches_product(self._products.running.product):
            self._dispatcher.fail_part(part, "wrong_product")
        elif part and time.monotonic() >= start_time:
            if frames := self._capture_frames(part):
                self._process_part(part, frames)
            for channel in self.channels.values():
                channel.discard_frames_before(part.trigger_time)
        else:
            self._wait_idle(start_time)

    def _serve_next_frame(self) -> None:
        """Each frame of a station's only camera is a part."""
        self._work_queue.get_next_part()
        [(name, channel)] = self.channels.items()
        if self.iteration_time < self._next_frame_time:
            channel.prefetch_frames()
            self._sleep_until(self._next_frame_time)
        elif frame := channel.read_frame(POLL_S):
            part = self._work_queue.create_free_running_part(frame.captured)
            self._process_part(part, {name: frame})
            if fps := self._settings.fps:
                now = time.monotonic()
                self._next_frame_time = max(now, (self._next_frame_time or now) + 1 / fps)

    def _serve_shared_trigger(self) -> None:
        """Several cameras share a hardware trigger. The oldest unassigned frame is a new part."""
        self._work_queue.get_next_part()
        channels = self.channels.values()
        for channel in channels:
            if not channel.matcher.frames:  # A backlog stays in the capture process.
                channel.poll_source()
        first = min(channels, key=CameraChannel.get_first_part_time)
        if (part_time := first.get_first_part_time()) == math.inf:
            self._sleep_until(math.inf, [fd for c in channels for fd in c.source.get_wait_fds()])
            return
        part = self._work_queue.create_free_running_part(part_time)
        part.trigger_time = TriggerTime(part_time, part_time)
        if first.matcher.has_unexplained_gap:  # No camera has a frame of the part before.
            self._dispatcher.fail_part(part, "lost_frame")
            for channel in channels:
                channel.matcher.record_miss()
            return
        if frames := self._capture_frames(part):
            self._process_part(part, frames)
        for channel in channels:
            channel.discard_part_frames(part.trigger_time)

    def _capture_frames(self, part: PendingPart) -> dict[str, Frame] | None:
        """Return each camera's frame or fault, or None if the part expires first."""
        frames: dict[str, Frame] = {}
        while missing := {name: c for name, c in self.channels.items() if name not in frames}:
            # Recordings stay in step only if each of them gives up a frame.
            must_finish = frames and not all(c.source.is_live for c in missing.values())
            if self._is_stopping or (part.result and not must_finish):
                return None
            self.iteration_time = now = time.monotonic()
            starts = {name: c.get_start_time(part.trigger_time) for name, c in missing.items()}
            open_names = [name for name in missing if starts[name] <= now]
            wake_time = min([now + POLL_S, *(start for start in starts.values() if start > now)])
            other_triggers = self._work_queue.list_other_triggers(part)
            for name in open_names:
                # Only the last read blocks, so every camera has its request by then.
                timeout_s = wake_time - now if name == open_names[-1] else 0
                channel = missing[name]
                if frame := channel.read_part_frame(part.trigger_time, other_triggers, timeout_s):
                    frames[name] = frame
            if not open_names:
                self._sleep_until(wake_time)
        return {name: frames[name] for name in self.channels}

    def _process_part(self, part: PendingPart, frames: Mapping[str, Frame]) -> None:
        runtime, part.frames = self._products.running, frames
        self.iteration_time = self.inference_start_time = time.monotonic()
        inspections = self._inspect_frames(runtime, frames)
        findings = {
            name: self._check_frame(part, name, frame, inspections[name].finding)
            for name, frame in frames.items()
        }
        processing_s = time.monotonic() - self.inference_start_time
        has_image = any(frame.image is not None for frame in frames.values())
        result = self._dispatcher.complete_part(part, findings, runtime, processing_s * has_image)
        self._test_failed_backends(runtime, findings)
        self.inference_start_time = math.inf
        self._monitor.observe_part(result, runtime, frames, inspections)

    def _inspect_frames(
        self, runtime: ProductRuntime, frames: Mapping[str, Frame]
    ) -> dict[str, Inspection]:
        images = {name: frame.image for name, frame in frames.items() if frame.image is not None}
        histories = {n: None if frames[n].may_repeat else self.channels[n].history for n in images}
        inspections = runtime.inspect_images(images, histories)
        return {
            name: inspections.get(name) or Inspection(create_fault(frame.fault))
            for name, frame in frames.items()
        }

    def _check_frame(
        self, part: PendingPart, camera: str, frame: Frame, finding: Finding
    ) -> Finding:
        """Read the serial, and return `finding` unless a check outside the model fails."""
        read_serial, code_fault = self.channels[camera].read_serial, None
        if read_serial and frame.image is not None:
            try:
                serial = read_serial(frame.image)
                part.serial = part.serial or serial
                code_fault = None if serial == part.serial else "wrong_serial"
            except FrameError as error:
                code_fault = error.reason
        if finding.verdict == "fault":
            return finding
        if code_fault:
            return create_fault(code_fault)
        if frame.is_frozen:
            return create_fault("frozen")
        if self._settings.continuous and frame.skipped_before:
            return msgspec.structs.replace(finding, verdict="fault", reason="skipped")
        return finding

    def _test_failed_backends(
        self, runtime: ProductRuntime, findings: Mapping[str, Finding]
    ) -> None:
        """Distinguish a failure of one frame from a permanent one, such as a lost CUDA context."""
        for name, finding in findings.items():
            inspector = runtime.cameras[name].inspector
            if inspector and finding.reason in ("error", "bad_output"):
                try:
                    inspector.run_self_test()
                except UserError as error:
                    self.backend_error = str(error)

    def _wait_idle(self, wake_time: float) -> None:
        if (now := time.monotonic()) >= self._next_frame_time:
            self._next_frame_time = now + POLL_S
            for channel in self.channels.values():
                channel.discard_frames_before(TriggerTime(now - TRANSIT_S, now - TRANSIT_S))
                channel.poll_source()
        self._sleep_until(min(wake_time, self._next_frame_time))

    def _sleep_until(self, wake_time: float, wake_fds: Sequence[int] = ()) -> None:
        """Sleep for at most POLL_S, and only until an item is queued or a descriptor is ready."""
        timeout_s = max(0, min(POLL_S, wake_time - time.monotonic()))
        wakeup_socket = self._work_queue.wakeup_socket
        if select.select([wakeup_socket.fileno(), *wake_fds], [], [], timeout_s)[0]:
            wakeup_socket.clear()
