"""An ordered `map` on a thread pool, with bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Value = TypeVar("Value")

THREAD_COUNT = min(8, os.cpu_count() or 1)


def map_in_threads(function: Callable[[Item], Value], items: Iterable[Item]) -> Iterator[Value]:
    """Like `map`. It runs only a few items ahead, so that large results do not accumulate."""
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        pending: deque[Future[Value]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * THREAD_COUNT:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
