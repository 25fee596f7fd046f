"""Checking and timing every file of a model on every backend that this device has installed."""

import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import msgspec
import numpy as np

from edge_runtime.backends.base import BackendName
from edge_runtime.backends.factory import open_backend
from edge_runtime.backends.onnx_runtime import has_cuda
from edge_runtime.errors import UserError
from edge_runtime.inspection.self_test import decode_reference_tile, run_self_test
from edge_runtime.inspection.tiles import get_batch_size
from edge_runtime.model.model_file import FAST_FILE, MAIN_FILE, Model, load_model
from edge_runtime.model.variants import FASTEST_FIRST

MIN_RUN_COUNT = 10
STALL_PROBE_S = 0.002


class Timing(msgspec.Struct):
    """Times are None if the file failed before they could be measured."""

    file: str
    backend: str
    load_s: float | None = None
    """It includes the engine's build, unless that is cached."""
    stall_ms: float | None = None
    """The longest that loading blocked other threads, as a deploy would block heartbeats."""
    median_ms: float | None = None
    max_ms: float | None = None
    batch_size: int | None = None
    batch_ms: float | None = None
    error: str | None = None


def benchmark_device(path: Path, duration_s: float) -> Iterator[Timing]:
    """Yield a row for the model file `path`, or for each file of that directory, by backend."""
    main = load_model(path)
    installed: dict[BackendName, object] = {
        "cpu": True,
        "cuda": has_cuda(),
        "tensorrt": find_spec("tensorrt"),
    }
    for backend in (name for name, is_installed in installed.items() if is_installed):
        names = [MAIN_FILE, *FASTEST_FIRST[backend], FAST_FILE]
        for file in [path / name for name in names] if path.is_dir() else [main.path]:
            if file.exists():
                timing = Timing(file.name, backend)
                try:
                    _measure_model(load_model(file), backend, duration_s, timing)
                except (UserError, RuntimeError) as error:
                    timing.error = str(error)
                yield timing


def _measure_model(model: Model, name: BackendName, duration_s: float, timing: Timing) -> None:
    start_time = time.perf_counter()
    with _record_stalls() as stalls_s:
        backend = open_backend(model, name)
    timing.load_s = round(time.perf_counter() - start_time, 2)
    timing.stall_ms = round(1000 * max(stalls_s), 1)
    timing.batch_size = get_batch_size(model.metadata.input)
    tile = decode_reference_tile(model.metadata.references[0], model.metadata)

    def time_batch(batch_size: int) -> list[float]:
        tiles, times_ms = np.stack([tile] * batch_size), list[float]()
        backend.run(tiles)
        while len(times_ms) < MIN_RUN_COUNT or sum(times_ms) < 1000 * duration_s:
            start_time = time.perf_counter()
            backend.run(tiles)
            times_ms.append(1000 * (time.perf_counter() - start_time))
        return times_ms

    times_ms = time_batch(1)
    timing.median_ms = round(statistics.median(times_ms), 3)
    timing.max_ms = round(max(times_ms), 3)
    timing.batch_ms = round(statistics.median(time_batch(timing.batch_size)), 3)
    run_self_test(backend, model, timing.batch_size)  # Last, so that it sees reused buffers.


@contextmanager
def _record_stalls() -> Iterator[list[float]]:
    stalls_s: list[float] = []
    is_done = threading.Event()

    def probe(last_time: float) -> None:
        while not (stalls_s and is_done.is_set()):
            is_done.wait(STALL_PROBE_S)
            stalls_s.append((now := time.perf_counter()) - last_time)
            last_time = now

    thread = threading.Thread(target=probe, args=[time.perf_counter()])
    thread.start()
    try:
        yield stalls_s
    finally:
        is_done.set()
        thread.join()
