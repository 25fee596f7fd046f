"""Progress with time left: a bar on a terminal, an occasional line in a log."""

import logging
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import TypeVar

from rich import progress
from rich.console import Console

log = logging.getLogger(__name__)
Item = TypeVar("Item")

LOG_INTERVAL_S = 15


def track_progress(items: Iterable[Item], title: str, total: int) -> Iterator[Item]:
    if not total or not log.isEnabledFor(logging.INFO):
        yield from items
    elif (console := Console(stderr=True)).is_terminal:
        yield from progress.track(items, title, total, console=console)
    else:
        log.info("%s", title)
        start_time = last_log_time = time.monotonic()
        for done_count, item in enumerate(items, 1):
            yield item
            if (now := time.monotonic()) > last_log_time + LOG_INTERVAL_S:
                remaining = timedelta(
                    seconds=round((now - start_time) * (total - done_count) / done_count)
                )
                log.info("%s: %d%%, %s left", title, 100 * done_count // total, remaining)
                last_log_time = now
