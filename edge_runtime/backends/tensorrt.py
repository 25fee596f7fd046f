"""TensorRT 10.3 to 11: finding the library, and a model's engine in the cache."""

import logging
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edge_runtime.backends.base import Outputs
from edge_runtime.backends.engine_builder import import_tensorrt
from edge_runtime.backends.engine_cache import compute_engine_key, get_cached_engine
from edge_runtime.backends.gpu import describe_gpu
from edge_runtime.errors import UserError
from edge_runtime.inspection.tiles import get_batch_size
from edge_runtime.model.model_file import Model

log = logging.getLogger(__name__)


class TensorRt:
    """Splits a batch that is larger than the engine's."""

    def __init__(self, model: Model) -> None:
        self.name = describe_tensorrt()
        from edge_runtime.backends.engine_runner import EngineRunner

        self._tile_shape = model.metadata.input.shape
        self._batch_size = get_batch_size(model.metadata.input)
        try:
            self._runtime = import_tensorrt().Runtime(_get_logger())  # It must outlive its engine.
            engine = _load_engine(model, self._runtime)
            self._runner = EngineRunner(engine, (self._batch_size, *self._tile_shape))
        except (RuntimeError, TypeError) as error:  # The bindings raise TypeError for a null.
            raise UserError(
                f"{self.name} cannot load {model.path}: {error}. Check that the GPU has free "
                "memory and a driver that suits this TensorRT, or choose --backend cpu."
            ) from error

    def run(self, tiles: NDArray[np.uint8]) -> Outputs:
        if tiles.dtype != np.uint8 or tiles.shape[1:] != self._tile_shape:
            raise ValueError(
                f"Got {tiles.dtype} tiles {tiles.shape[1:]}; expected uint8 {self._tile_shape}"
            )
        starts = range(0, len(tiles), self._batch_size)
        batches = [self._runner.run(tiles[start : start + self._batch_size]) for start in starts]
        if len(batches) == 1:
            return batches[0]
        return Outputs(*map(np.concatenate, zip(*batches, strict=True)))


def build_engine(model: Model) -> Path:
    """Return the model's engine for this machine, building it unless it is in the cache."""
    device, batch_size = describe_tensorrt(), get_batch_size(model.metadata.input)
    key = compute_engine_key(model.content, f"{device} {platform.machine()}", batch_size)
    return get_cached_engine(key, lambda: _run_builder(model, batch_size, device))


def describe_tensorrt() -> str:
    """Name the release and the GPU, or say which of them is missing."""
    return f"TensorRT {import_tensorrt().__version__} on {describe_gpu()}"


def _run_builder(model: Model, batch_size: int, device: str) -> bytes:
    """Build in a child process, whose memory is all returned, and whose crash is an error."""
    log.info("Building an engine for %s with %s. This can take minutes.", model.path, device)
    start_time = time.monotonic()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "engine")
        arguments = map(str, (path, batch_size, *model.metadata.input.shape))
        command = [sys.executable, "-m", "edge_runtime.backends.engine_builder", *arguments]
        process = subprocess.run(
            command, input=model.content, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        if process.returncode:
            output = process.stdout.decode(errors="replace").strip()[-4000:]
            raise UserError(
                f"TensorRT cannot build {model.path} (exit status {process.returncode}; -9 means "
                "out of memory). Name another of the model's files, or choose another "
                f"--backend.\n{output}"
            )
        log.info("Built the engine in %.0f s.", time.monotonic() - start_time)
        return path.read_bytes()


def _get_logger() -> Any:
    from polygraphy.backend.trt import get_trt_logger

    return get_trt_logger()


def _load_engine(model: Model, runtime: Any) -> Any:
    path = build_engine(model)
    if (engine := runtime.deserialize_cuda_engine(path.read_bytes())) is None:
        log.warning("TensorRT refuses %s; replacing it.", path)
        path.unlink(missing_ok=True)
        engine = runtime.deserialize_cuda_engine(build_engine(model).read_bytes())
    if engine is None:
        raise RuntimeError("it refuses a newly built engine")
    return engine
