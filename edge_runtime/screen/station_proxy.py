"""The screen's view of one station: subscribed on a thread, and queried as rarely as possible."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import suppress
from datetime import datetime, timezone
from datetime import time as clock_time
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from edge_runtime.client import Client, Link, NoReply, Refused, Search, Subscriber
from edge_runtime.errors import UserError
from edge_runtime.protocol.messages import AlarmKind, Heartbeat, Result
from edge_runtime.protocol.replies import Hit, Picture, Status
from edge_runtime.review.decisions import Decisions, get_image_name
from edge_runtime.screen.display import HELD_VERDICTS, Display, StationMonitor
from edge_runtime.screen.shifts import ShiftStatistics, find_shift
from edge_runtime.storage.camera_views import list_camera_views

log = logging.getLogger(__name__)

T = TypeVar("T")

PREVIEW_PERIOD_S, STATISTICS_PERIOD_S = 0.25, 2.0
PREVIEW_SIDE, MIN_SIDE = 640, 16
LATEST_COUNT = 3
TIMEOUT_S = 6.0
"""Slightly above the station's own limit for a search."""
MAX_PAUSE_S = 1.0


class SharedQuery(Generic[T]):
    """A query that runs on its own thread, at most once per period for any number of browsers."""

    def __init__(self, station: "StationProxy", period_s: float, fetch: Callable[[], T]) -> None:
        self._station, self._period_s, self._fetch = station, period_s, fetch
        self._executor, self._lock = futures.ThreadPoolExecutor(1), threading.Lock()
        self._future: futures.Future[T] | None = None
        self._cache_key: object = None

    def start_query(self) -> futures.Future[T]:
        heartbeat = self._station.get_live_heartbeat()
        version = heartbeat and (heartbeat.run, heartbeat.model, heartbeat.product)
        cache_key = time.monotonic() // self._period_s, version
        with self._lock:
            future = self._future
            if not future or (
                future.done() and (cache_key != self._cache_key or future.exception())
            ):
                future = self._future = self._executor.submit(self._fetch)
                self._cache_key = cache_key
            return future

    def get_result(self, timeout_s: float = 2 * TIMEOUT_S) -> T:
        try:
            return self.start_query().result(timeout_s)
        except futures.TimeoutError as error:
            raise Refused("busy", f"{self._station.name} does not answer requests.") from error


class Summary(NamedTuple):
    status: Status
    statistics: ShiftStatistics
    latest: list[Hit]


class StationProxy:
    def __init__(
        self, number: int, link: Link, shifts: Sequence[clock_time], decisions: Decisions
    ) -> None:
        self.number, self.link = number, link
        self.name = decisions.get_station_name(link.publish) or link.publish
        """The address, until this screen has received the station's name once."""
        self._shifts, self._decisions = shifts, decisions
        self._monitor, self._lock = StationMonitor(), threading.Lock()
        self._local = threading.local()
        self._alarm_details: dict[AlarmKind, str] = {}
        self._verified_run: str | None = None
        self.status = SharedQuery(self, STATISTICS_PERIOD_S, self._fetch_status)
        self.summary = SharedQuery(self, STATISTICS_PERIOD_S, self._fetch_summary)
        self._previews = {
            is_live: SharedQuery(self, PREVIEW_PERIOD_S, partial(self._fetch_preview, is_live))
            for is_live in (False, True)
        }
        self._recovery = SharedQuery(self, PREVIEW_PERIOD_S, self._recover_last_result)
        Client(link.control or "", link.keys).close()  # An invalid address or key fails now.
        threading.Thread(target=self._run_subscriber, args=[self._subscribe()], daemon=True).start()

    @property
    def heartbeat(self) -> Heartbeat | None:
        """The last heartbeat, however old."""
        return self._monitor.heartbeat

    def get_live_heartbeat(self) -> Heartbeat | None:
        with self._lock:
            return self.heartbeat if self._monitor.is_alive(time.monotonic()) else None

    def get_display(self) -> Display:
        with self._lock:
            return self._monitor.get_display(time.monotonic())

    def get_latency_ms(self) -> tuple[float, float] | None:
        with self._lock:
            return self._monitor.get_latency_ms()

    def get_alarms(self) -> dict[AlarmKind, str]:
        """Return the raised alarms, with their details where those are known. Never blocks."""
        heartbeat = self.get_live_heartbeat()
        kinds = heartbeat.alarms if heartbeat else []
        return {kind: self._alarm_details.get(kind, "") for kind in kinds}

    def get_preview(self) -> tuple[Picture, bytes]:
        """Return the image of a displayed reject or review, or else the camera's latest frame."""
        is_live = self.get_display().style not in HELD_VERDICTS
        return self._previews[is_live].get_result(STATISTICS_PERIOD_S)

    def get_client(self) -> Client:
        """Return this thread's client. Raises for a silent station, so that no request queues."""
        if (heartbeat := self.get_live_heartbeat()) is None:
            raise NoReply(f"{self.name} is not running, or cannot be reached.", sent=False)
        if not hasattr(self._local, "client"):
            self._local.client = Client(self.link.control or "", self.link.keys, TIMEOUT_S)
        client: Client = self._local.client
        if self._verified_run != heartbeat.run and client.status().heartbeat.run != heartbeat.run:
            raise Refused(
                "failed",
                f"{self.link.control} is not the control socket of {self.name}. "
                "Give the screen's --publish and --control in the same order.",
            )
        self._verified_run = heartbeat.run
        return client

    def get_result(self, seq: int) -> Result:
        result = next(self.get_client().replay(seq - 1, seq), None)
        if not isinstance(result, Result):
            raise Refused("not_found", f"The journal of {self.name} has no result {seq}.")
        return result

    def is_archived(self, view: Result) -> bool:
        """Return whether the station has this view's image, and not another with the same seq."""
        try:
            reply, _ = self.get_client().image(view.seq, True, camera=view.camera)
        except Refused as error:
            if error.code != "not_found":
                raise
            return False
        views = list_camera_views(reply.result) if reply.result else []
        return get_image_name(view) in map(get_image_name, views)

    def _fetch_status(self) -> Status:
        status = self.get_client().status()
        self._alarm_details = status.alarms
        return status

    def _fetch_summary(self) -> Summary:
        client, shift = self.get_client(), find_shift(datetime.now(timezone.utc), self._shifts)
        buckets = client.counts(shift.start, shift.end, shift.bar_minutes)
        search = Search(verdicts=list(HELD_VERDICTS), with_image=True, limit=LATEST_COUNT)
        latest = client.search(search).hits
        return Summary(self._fetch_status(), ShiftStatistics(shift, buckets), latest)

    def _fetch_preview(self, is_live: bool) -> tuple[Picture, bytes]:
        return self.get_client().preview(PREVIEW_SIDE, live=is_live)

    def _recover_last_result(self) -> None:
        """Fetch the result that was published before this process subscribed."""
        heartbeat, result = self.heartbeat, None
        try:
            result = self.get_client().preview(MIN_SIDE)[0].result
        except Refused as error:
            if error.code != "not_found":
                raise
        with self._lock:
            if heartbeat:
                self._monitor.restore_result(heartbeat, result)

    def _subscribe(self) -> Subscriber:
        return Subscriber(Link(self.link.publish, None, self.link.keys, self.link.encrypted))

    def _run_subscriber(self, subscriber: Subscriber | None) -> None:
        while True:
            try:
                with subscriber or self._subscribe() as events:
                    self._receive_events(events)
            except UserError as error:
                log.error("%s", error)
                time.sleep(5)
            subscriber = None

    def _receive_events(self, events: Subscriber) -> None:
        """Return if this process was paused, as the messages that queued meanwhile are stale."""
        previous_time = time.monotonic()
        while True:
            event, now = events.receive(0.2), time.monotonic()
            if now - previous_time > MAX_PAUSE_S:
                return
            previous_time = now
            if event:
                with self._lock:
                    self._monitor.handle_event(event, now)
            if isinstance(event, Heartbeat):
                self._update_name(event.station)
                if self._monitor.has_missed_result:
                    with suppress(RuntimeError):  # The interpreter is shutting down.
                        self._recovery.start_query()

    def _update_name(self, name: str) -> None:
        if name != self.name:
            self.name = name
            try:
                self._decisions.set_station_name(self.link.publish, name)
            except UserError as error:
                log.error("%s", error)
