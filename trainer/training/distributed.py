"""The processes that `torchrun` starts. A single process does not import PyTorch here."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


def get_rank() -> int:
    return int(os.environ.get("RANK", 0)) if get_world_size() > 1 else 0


def get_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


@contextmanager
def first_process_first() -> Iterator[None]:
    """Rank 0 runs the block first and fills a cache, which the other ranks then read."""
    if get_world_size() == 1:
        yield
        return
    from torch import distributed

    if get_rank() > 0:
        distributed.barrier()
    yield
    if get_rank() == 0:
        distributed.barrier()
