"""Constructs a station, runs it and shuts it down.

The main thread inspects. The control thread receives requests and supervises the main thread.
Workers do everything that may block on a disk or take long.
"""

import logging
import os
import signal
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn, Protocol, TypeVar

import zmq

from edge_runtime.common import systemd
from edge_runtime.common.files import write_atomically
from edge_runtime.common.priority import prioritize_inspection
from edge_runtime.errors import UserError
from edge_runtime.protocol.bus import Publisher
from edge_runtime.protocol.keys import start_authenticator
from edge_runtime.protocol.messages import Result, Verdict
from edge_runtime.protocol.replies import Refused
from edge_runtime.sources.registry import is_live, open_frame_source, require_live
from edge_runtime.station.audit_recorder import AuditRecorder
from edge_runtime.station.camera_channel import CameraChannel
from edge_runtime.station.control_socket import ControlSocket
from edge_runtime.station.inspection_loop import InspectionLoop
from edge_runtime.station.part_monitor import PartMonitor
from edge_runtime.station.pending_part import RECENT_TRIGGER_COUNT
from edge_runtime.station.products import Products
from edge_runtime.station.request_handler import RequestHandler, Workers
from edge_runtime.station.result_dispatcher import ResultDispatcher
from edge_runtime.station.settings import Camera, Settings
from edge_runtime.station.supervisor import BackendFailureError, Supervisor
from edge_runtime.station.work_queue import WorkQueue
from edge_runtime.station.worker import Worker
from edge_runtime.storage.archive import Archive
from edge_runtime.storage.result_store import ResultStore
from edge_runtime.storage.state_directory import StateDirectory, get_default_directory

log = logging.getLogger(__name__)

MAX_UNREPORTED_RESULTS = 100_000
Report = Callable[[Result], object]


class _Closable(Protocol):
    def close(self) -> None: ...


Resource = TypeVar("Resource", bound=_Closable)


def run_station(settings: Settings, report: Report | None) -> Counter[Verdict]:
    """Run until SIGINT, SIGTERM or a recording's end. Installs signal handlers.

    `report` is called with each result on the inspection loop's thread, and may block it.
    """
    prioritize_inspection()
    with ExitStack() as stack:
        station = _Station(settings, stack)
        station.run(report)
    return station.dispatcher.verdict_counts


class _Station:
    def __init__(self, settings: Settings, stack: ExitStack) -> None:
        self._settings, self._stack = settings, stack
        self._failure: BaseException | None = None
        cameras = settings.get_cameras()
        for camera in cameras.values():  # Reports a wrong address before the models load.
            require_live(camera.camera) if camera.camera else is_live(camera.source or "")
        publisher = self._open_sockets()
        state, store = self._open_storage()
        journalled = _read_recent_results(store) if settings.triggered else []
        storage_worker = self._register(Worker("storage", partial(_maintain_storage, state, store)))
        preview_worker, model_worker, shadow_worker = map(Worker, ["previews", "models", "shadow"])
        for worker in (preview_worker, model_worker, shadow_worker):
            stack.callback(worker.close, timeout_s=2)  # An engine build is abandoned.

        def save_file(path: Path, content: bytes) -> None:
            storage_worker.submit(partial(write_atomically, path, content))

        def index_image(seq: int) -> None:
            storage_worker.submit(partial(store.add_image, seq))

        audit = AuditRecorder(settings, state)
        products = Products(settings, state.directory, save_file, audit)
        archive = self._register(Archive(store.image_store, settings.archive_passes, index_image))
        channels = {name: self._open_channel(name, c, products) for name, c in cameras.items()}
        source_names = {name: channel.source.name for name, channel in channels.items()}
        dispatcher = self.dispatcher = ResultDispatcher(
            settings.station, source_names, products, publisher, state, store
        )
        work_queue = WorkQueue(settings, dispatcher, journalled)
        work_queue.trigger_observers += [channel.schedule_exposure for channel in channels.values()]
        self._register(work_queue.wakeup_socket)
        monitor = PartMonitor(channels, dispatcher, archive, shadow_worker)
        self._loop = InspectionLoop(settings, channels, products, work_queue, dispatcher, monitor)
        self._supervisor = Supervisor(
            settings,
            self._loop,
            products,
            work_queue,
            dispatcher,
            {"journal": store.error_latch, "archive": archive.error_latch},
        )
        self._request_handler = RequestHandler(
            settings.station,
            self._loop,
            products,
            work_queue,
            dispatcher,
            self._supervisor,
            store,
            audit.trail,
            Workers(storage_worker, preview_worker, model_worker),
        )
        if settings.metrics:
            from edge_runtime.station.metrics import Metrics

            metrics = self._register(Metrics(settings.metrics, settings.station))
            dispatcher.observers.append(metrics.record_result)
            self._supervisor.observers.append(
                lambda heartbeat: metrics.record_heartbeat(heartbeat, archive.dropped)
            )

    def run(self, report: Report | None) -> None:
        settings = self._settings
        unreported: deque[Result] = deque(maxlen=MAX_UNREPORTED_RESULTS)
        if report:
            self.dispatcher.observers.append(unreported.append)

        def report_results() -> None:
            while report and unreported:
                report(unreported.popleft())

        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: self._loop.stop())
        thread = threading.Thread(target=self._serve_control_socket, name="control", daemon=True)
        thread.start()
        log.info("Publishing result/%s/ on %s.", settings.station, settings.publish)
        request_type = "triggers" if settings.triggered else "requests"
        log.info("Taking %s on %s.", request_type, settings.control)
        if settings.wait_for_subscribers:
            log.info("Waiting for %d subscriber(s).", settings.wait_for_subscribers)
        systemd.send_notification("READY=1")
        try:
            self._loop.run(report_results)
        finally:
            systemd.send_notification("STOPPING=1")
            self._control_socket.stop()
            thread.join()
            self._supervisor.publish_shutdown()
        report_results()
        if self._failure:
            raise self._failure

    def _open_sockets(self) -> Publisher:
        settings, context = self._settings, zmq.Context()
        self._stack.callback(context.term)
        if settings.keys:
            self._stack.callback(start_authenticator(context, settings.keys).stop)
        keys = settings.keys if settings.encrypt_results else None
        publisher = self._register(Publisher(context, settings.publish, settings.station, keys))
        self._control_socket = ControlSocket(context, settings.control, settings.keys)
        self._register(self._control_socket)
        return publisher

    def _open_storage(self) -> tuple[StateDirectory, ResultStore]:
        settings = self._settings
        directory = settings.state or get_default_directory(settings.station)
        state = self._register(StateDirectory(directory))
        limits = settings.journal_mb * 10**6, settings.archive_mb * 10**6
        store = self._register(ResultStore(state.directory, *limits, lambda: state.seq))
        state.commit_seq(max(state.seq, store.last_seq))
        return state, store

    def _open_channel(self, name: str, camera: Camera, products: Products) -> CameraChannel:
        settings = self._settings
        source = open_frame_source(
            camera.camera or camera.source or "",
            is_camera=bool(camera.camera),
            controls=products.running.cameras[name].controls,
            timeout_s=settings.camera_timeout_ms / 1000,
            is_triggered=settings.triggered,
            trigger_delay_ms=camera.trigger_delay_ms,
            ignore_timestamps=settings.ignore_timestamps,
            loop=settings.loop,
        )
        self._register(source)
        # Validates every product's controls now, and ends with those of the running one.
        for runtime in [*products.runtimes, products.running]:
            source.apply_controls(runtime.cameras[name].controls)
            is_triggered = settings.triggered or source.trigger_mode == "hardware"
            if len(settings.cameras) > 1 and not is_triggered:
                raise UserError(
                    f"Nothing assigns the frames of [cameras.{name}] to a part. Give --triggered, "
                    "or a hardware trigger source in each camera file."
                )
        return CameraChannel(source, camera, settings.trigger_window_ms)

    def _register(self, resource: Resource) -> Resource:
        return self._stack.enter_context(closing(resource))

    def _serve_control_socket(self) -> None:
        handle_request = self._request_handler.handle_request
        try:
            self._control_socket.serve_requests(handle_request, self._supervisor.run_tick)
        except BackendFailureError as error:
            self._restart_process(error)
        except BaseException as error:  # Inspection must not continue unsupervised.
            self._failure = error
            self._loop.stop()

    def _restart_process(self, error: BackendFailureError) -> NoReturn:
        """Replace the process, because nothing else ends a call that hangs in a driver."""
        try:
            sources = [channel.source for channel in self._loop.channels.values()]
            for source in sources:
                source.close()
            time.sleep(0.1)  # Lets ZeroMQ's I/O thread send the last faults.
            if self._settings.loop or all(source.is_live for source in sources):
                log.error("%s Restarting the station.", error)
                # A new baseline would clear the drift alarms.
                arguments = [argument for argument in sys.orig_argv[1:] if argument != "--relearn"]
                os.execv(sys.executable, [sys.executable, *arguments])
            log.error("%s Abandoning the recording.", error)
        finally:
            os._exit(1)


def _read_recent_results(store: ResultStore) -> list[Result]:
    with suppress(Refused):
        after = store.last_seq - RECENT_TRIGGER_COUNT
        return store.read(after, store.last_seq, RECENT_TRIGGER_COUNT)[0]
    return []


def _maintain_storage(state: StateDirectory, store: ResultStore) -> bool:
    try:
        state.renew_reservation()
    except OSError as error:
        store.error_latch.record_error(f"no more seq can be reserved: {error}")
    return store.enforce_retention()
