"""The journal, its index and the archive's files as one store that survives disk failures."""

import logging
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import get_args

from edge_runtime.protocol.messages import MAX_INTEGER, Result, Verdict
from edge_runtime.protocol.replies import Counts, Found, Lots, Refused
from edge_runtime.protocol.requests import GetCounts, GetLots, Search
from edge_runtime.storage import search
from edge_runtime.storage.camera_views import list_camera_views
from edge_runtime.storage.database import is_corrupt, is_corruption_error, remove_database
from edge_runtime.storage.error_latch import ErrorLatch
from edge_runtime.storage.image_store import CATEGORIES, KEPT, ImageStore
from edge_runtime.storage.index import Index
from edge_runtime.storage.journal import Journal

log = logging.getLogger(__name__)

SEARCH_TIMEOUT_S = 5.0
INDEX_WAIT_S = 0.5
"""How long a query extends the index before it is refused as `busy`."""
MAX_BACKLOG = 20_000
"""How many results wait in memory while the journal cannot be written."""
CORRUPTION_ALARM_S = 60.0
PRUNE_PERIOD_S = 3600.0


class ResultStore:
    """`append` is for the inspection loop. Everything else belongs to one other thread.

    Each verdict has an equal quota of the journal, and each image category of the archive.
    """

    def __init__(
        self,
        directory: Path,
        journal_bytes: int,
        archive_bytes: int,
        get_published_seq: Callable[[], int] = lambda: MAX_INTEGER,
    ) -> None:
        """Results above `get_published_seq()` may still be replaced, and are not indexed."""
        self._get_published_seq = get_published_seq
        self.image_store = ImageStore(directory / "archive")
        self.error_latch = ErrorLatch()
        self._journal_path, self._index_path = directory / "journal.db", directory / "index.db"
        self._journal_quota = journal_bytes // len(get_args(Verdict))
        self._archive_quota = archive_bytes // len(CATEGORIES)
        self._journal: Journal | None = None
        self._index: Index | None = None
        self._is_corrupt = self._has_image_listing = False
        self._next_prune_time = 0.0
        self._backlog: deque[tuple[int, bytes]] = deque()
        self.last_seq = 0
        """The last result that the journal had at the start."""
        for _ in range(2):  # The second attempt replaces what the first found corrupt.
            with suppress(Refused), self._translate_errors():
                self.last_seq = self._open_databases()[0].get_last_seq()

    def append(self, seq: int, body: bytes) -> bool:
        """Journal a result, and return whether it was written.

        Otherwise it joins a backlog that is retried in order, which keeps the alarm raised.
        """
        try:
            if (journal := self._journal) and not self._backlog:
                journal.append(seq, body)
                return True
        except sqlite3.Error as error:
            self._record_error(error)
        if len(self._backlog) < MAX_BACKLOG:
            self._backlog.append((seq, body))
        return False

    def enforce_retention(self) -> bool:
        """Run one batch of indexing and deletion, and return whether more work remains."""
        with suppress(Refused), self._translate_errors():
            journal, index = self._open_databases()
            self._flush_backlog(journal)
            journal.sync()
            is_behind = index.index_batch(self._get_published_seq())
            if not self._has_image_listing:
                self._reconcile_images(index)
            if images := index.find_surplus_images(self._archive_quota):
                for seq, category in images:
                    self.image_store.remove(category, seq)
                index.delete_images(seq for seq, _ in images)
            if results := index.find_surplus_results(self._journal_quota):
                journal.delete(results)
                index.delete_results(results)
            if time.monotonic() >= self._next_prune_time:
                index.delete_old_minutes()
                self._next_prune_time = time.monotonic() + PRUNE_PERIOD_S
            return is_behind or len(images) + len(results) > 1000
        return False

    def read(self, after: int, through: int, limit: int) -> tuple[list[Result], int]:
        """Like `Journal.read`. A journal that cannot be opened has no results."""
        with self._translate_errors():
            return self._journal.read(after, through, limit) if self._journal else ([], through)

    def get_result(self, seq: int) -> Result | None:
        return next(iter(self.read(seq - 1, seq, 1)[0]), None)

    def search(self, request: Search) -> Found:
        with self._begin_query() as database:
            return search.search_results(database, request)

    def count(self, request: GetCounts) -> Counts:
        with self._begin_query() as database:
            return search.count_results(database, request)

    def count_lots(self, request: GetLots) -> Lots:
        with self._begin_query() as database:
            return search.count_lots(database, request)

    def add_image(self, seq: int) -> None:
        """Index the images of `seq`, which are in the image store."""
        try:
            with self._translate_errors():
                if category := self.image_store.find_category(seq):
                    self._open_databases()[1].upsert_image(
                        seq, category, self.image_store.get_size(category, seq)
                    )
        except Refused:
            self._has_image_listing = False

    def read_image(self, seq: int, suffix: str, camera: str | None = None) -> bytes:
        """Without `camera`, a part with several views gives the one that decided its verdict."""
        category, cameras = self._get_category(seq), [camera]
        if camera is None and (result := self.get_result(seq)) and result.cameras:
            cameras = [view.camera for view in list_camera_views(result)]
        for name in cameras:
            with suppress(FileNotFoundError):
                if content := self.image_store.get_path(category, seq, suffix, name).read_bytes():
                    return content
        source = f" from the camera {camera!r}" if camera else ""
        raise Refused("not_found", f"The archive has no complete image of result {seq}{source}.")

    def keep(self, seq: int, keep: bool) -> None:
        category = self._get_category(seq)
        if (category == KEPT) == keep:
            return
        result = self.get_result(seq)
        target = KEPT if keep else result.verdict if result else "review"
        with self._translate_errors():
            size = self.image_store.get_size(category, seq)
            if (
                keep
                and self._open_databases()[1].get_category_bytes(KEPT) + size > self._archive_quota
            ):
                raise Refused(
                    "refused",
                    "Kept images fill their fifth of the archive. Release some, or raise "
                    "--archive-mb.",
                )
            self.image_store.move(seq, category, target)
        self.add_image(seq)

    def close(self) -> None:
        if self._journal:
            with suppress(sqlite3.Error):
                self._flush_backlog(self._journal)
        self._close_databases()

    def _flush_backlog(self, journal: Journal) -> None:
        while self._backlog:
            journal.append(*self._backlog[0])
            self._backlog.popleft()

    def _close_databases(self) -> None:
        stores, self._journal, self._index = (self._index, self._journal), None, None
        for store in stores:
            if store:
                store.close()

    def _get_category(self, seq: int) -> str:
        if (category := self.image_store.find_category(seq)) is None:
            raise Refused("not_found", f"The archive has no image of result {seq}.")
        return category

    def _open_databases(self) -> tuple[Journal, Index]:
        if self._is_corrupt:
            self._replace_corrupt_database()
        self._journal = self._journal or Journal(self._journal_path)
        if self._index is None:
            self._index = Index(self._index_path, self._journal_path)
        return self._journal, self._index

    def _replace_corrupt_database(self) -> None:
        if self._index:
            self._index.close()
        self._index, self._has_image_listing = None, False
        if is_corrupt(self._journal_path):
            self._close_databases()
            backup_path = self._journal_path.with_name("journal.damaged.db")
            remove_database(self._journal_path, backup_path=backup_path)
            self.error_latch.record_error(
                f"the journal was corrupt, and is now {backup_path}", CORRUPTION_ALARM_S
            )
        else:
            log.warning("%s is corrupt; rebuilding it.", self._index_path)
        remove_database(self._index_path)
        self._is_corrupt = False

    def _reconcile_images(self, index: Index) -> None:
        """Update the index from the directories, which a crash or a user may have changed."""
        for category in CATEGORIES:
            present, indexed = self.image_store.list_seqs(category), index.list_images(category)
            index.delete_images(indexed - present)
            for seq in present - indexed:
                index.upsert_image(seq, category, self.image_store.get_size(category, seq))
        self._has_image_listing = True

    def _complete_index(self) -> Index:
        """Return the index once it covers the journal and the archive, so no reply is partial."""
        journal, index = self._open_databases()
        deadline = time.monotonic() + INDEX_WAIT_S
        while index.index_batch(self._get_published_seq()):
            if time.monotonic() > deadline:
                raise Refused(
                    "busy",
                    f"The search index is being rebuilt, and has reached result {index.seq} of "
                    f"{journal.get_last_seq()}. Try again shortly.",
                )
        if not self._has_image_listing:
            self._reconcile_images(index)
        return index

    @contextmanager
    def _begin_query(self) -> Iterator[sqlite3.Connection]:
        with self._translate_errors():
            database, deadline = (
                self._complete_index().database,
                time.monotonic() + SEARCH_TIMEOUT_S,
            )
            database.set_progress_handler(lambda: time.monotonic() > deadline, 1_000_000)
            try:
                yield database
            except sqlite3.OperationalError as error:
                if time.monotonic() > deadline:
                    raise Refused(
                        "busy", f"The search took over {SEARCH_TIMEOUT_S:g} s. Narrow it."
                    ) from error
                raise
            finally:
                database.set_progress_handler(None, 0)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            self._record_error(error)
            raise Refused("failed", f"The journal cannot be used: {error}.") from error

    def _record_error(self, error: Exception) -> None:
        self._is_corrupt |= is_corruption_error(error)
        self.error_latch.record_error(f"{self._journal_path} cannot be used: {error}")
