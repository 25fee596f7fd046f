"""One station's review queue: which images are pending, and which browser is shown each."""

import math
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from edge_runtime.client import Search
from edge_runtime.protocol.messages import Result, Verdict
from edge_runtime.review.decisions import Decisions, get_image_name
from edge_runtime.review.ranking import rank_views
from edge_runtime.screen.station_proxy import SharedQuery, StationProxy
from edge_runtime.storage.camera_views import list_camera_views

PAGE_SIZE = 100
RANKING_HISTORY = 200
LEASE_S = 30.0
"""How long an image stays reserved for a browser whose page has stopped renewing it."""
KEPT_SCAN_PERIOD_S = 60.0


@dataclass
class _Lease:
    image_name: str
    expiry: float


class Assignment(NamedTuple):
    view: Result | None
    pending_count: int
    foreign_count: int
    """Pending images that the station keeps, but on which this screen has no decision."""


class ReviewQueue:
    """Thread-safe. A browser holds at most one lease, and no two hold the same image."""

    def __init__(self, station: StationProxy, decisions: Decisions) -> None:
        self._station, self._decisions = station, decisions
        self._lock = threading.Lock()
        self._leases: dict[str, _Lease] = {}
        self._skip_times: dict[str, float] = {}
        self._undecided_kept = SharedQuery(station, KEPT_SCAN_PERIOD_S, self._scan_kept)

    def assign_image(self, browser_id: str, verdict: Verdict) -> Assignment:
        """Lease the best pending image that no other browser holds."""
        pending, foreign_count = self._list_pending(verdict)
        recent = self._decisions.list_recent(self._station.name, RANKING_HISTORY)
        ranked = rank_views(pending, [decision.result for decision in recent])
        with self._lock:
            now = time.monotonic()
            own = self._leases.pop(browser_id, None)
            self._leases = {key: lease for key, lease in self._leases.items() if lease.expiry > now}
            leased = {lease.image_name for lease in self._leases.values()}
            # Filtered again under the lock: a colleague may have decided since the listing.
            views = {get_image_name(v): v for v in self._decisions.filter_undecided(ranked)}
            available = [name for name in views if name not in leased]
            if not available:
                return Assignment(None, len(views), foreign_count)
            name = min(available, key=lambda name: self._skip_times.get(name, -math.inf))
            if own and own.image_name in available:
                name = own.image_name
            self._leases[browser_id] = _Lease(name, now + LEASE_S)
        return Assignment(views[name], len(views), foreign_count)

    def lease_image(self, browser_id: str, image_name: str) -> None:
        """Take or renew a lease, unless another browser holds the image."""
        with self._lock:
            now = time.monotonic()
            holders = {
                key
                for key, lease in self._leases.items()
                if lease.image_name == image_name and lease.expiry > now
            }
            if holders <= {browser_id}:
                self._leases[browser_id] = _Lease(image_name, now + LEASE_S)

    def renew_lease(self, browser_id: str) -> None:
        with self._lock:
            if lease := self._leases.get(browser_id):
                lease.expiry = time.monotonic() + LEASE_S

    def skip_image(self, browser_id: str) -> None:
        """Move the browser's image to the end of the queue."""
        with self._lock:
            if lease := self._leases.pop(browser_id, None):
                self._skip_times[lease.image_name] = time.monotonic()

    def _list_pending(self, verdict: Verdict) -> tuple[list[Result], int]:
        station, pending = self._station, {}
        for view in self._decisions.list_reopened(station.name):
            if view.verdict == verdict and station.is_archived(view):
                pending[get_image_name(view)] = view
        kept = [view for view in self._undecided_kept.get_result() if view.verdict == verdict]
        foreign = [view for view in kept if not self._decisions.list_history(view)]
        # A rejected part may have a view that only needs review.
        verdicts: list[Verdict] = ["review", "reject"] if verdict == "review" else [verdict]
        doubtful = Search(verdicts=[verdict], order="doubtful", kept=False, limit=PAGE_SIZE)
        newest = Search(verdicts=verdicts, with_image=True, kept=False, limit=PAGE_SIZE)
        views = [*foreign[:PAGE_SIZE], *self._list_undecided(newest)[0]]
        views += islice(self._iterate_undecided(doubtful), PAGE_SIZE)
        pending |= {get_image_name(view): view for view in views if view.verdict == verdict}
        return list(pending.values()), len(foreign)

    def _scan_kept(self) -> list[Result]:
        return list(self._iterate_undecided(Search(kept=True, limit=2 * PAGE_SIZE)))

    def _iterate_undecided(self, search: Search) -> Iterator[Result]:
        while True:
            views, search.cursor = self._list_undecided(search)
            yield from views
            if search.cursor is None:
                return

    def _list_undecided(self, search: Search) -> tuple[list[Result], str | None]:
        found = self._station.get_client().search(search)
        views = [view for hit in found.hits for view in list_reviewable_views(hit.result)]
        return self._decisions.filter_undecided(views), found.cursor


def list_reviewable_views(result: Result) -> list[Result]:
    """Return the views that the queues offer: all of a passed part, else those that stopped it."""
    verdicts = ["pass"] if result.verdict == "pass" else ["reject", "review"]
    return [view for view in list_camera_views(result) if view.verdict in verdicts]
