"""Running a TensorRT engine: pinned buffers, one stream, and a CUDA graph for each batch size."""

import ctypes
import math
import weakref
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import runtime as cuda
from numpy.typing import DTypeLike, NDArray

from edge_runtime.backends.base import Outputs
from edge_runtime.backends.engine_builder import import_tensorrt
from edge_runtime.model.model_file import INPUT, OUTPUTS


class _Buffer(NamedTuple):
    """One tensor at the largest batch size. A smaller batch uses its first rows."""

    host: NDArray[Any]
    device_address: int


class EngineRunner:
    """Every allocation is made once, since a CUDA graph replays fixed addresses."""

    def __init__(self, engine: Any, max_shape: tuple[int, ...]) -> None:
        self._engine, self._tile_shape = engine, max_shape[1:]
        self._resources = ExitStack()
        weakref.finalize(self, self._resources.close)
        self._stream = _check(cuda.cudaStreamCreateWithFlags(cuda.cudaStreamNonBlocking))
        self._resources.callback(cuda.cudaStreamDestroy, self._stream)
        self._scratch_address = self._allocate_device(max(1, engine.device_memory_size_v2))
        context = self._create_context(max_shape[0])
        self._buffers = {INPUT: self._allocate_buffer(max_shape, np.uint8)}
        for name in OUTPUTS:
            if engine.get_tensor_dtype(name) != import_tensorrt().float32:
                raise RuntimeError(f"its output {name} is not float32")
            shape = tuple(context.get_tensor_shape(name))
            self._buffers[name] = self._allocate_buffer(shape, np.float32)
        self._graphs: dict[int, tuple[Any, Any]] = {}
        """By batch size: the executable graph, and the context that it reads."""

    def run(self, tiles: NDArray[np.uint8]) -> Outputs:
        batch_size = len(tiles)
        self._buffers[INPUT].host[:batch_size] = tiles
        if batch_size not in self._graphs:
            self._graphs[batch_size] = self._capture_graph(batch_size)
        for name in OUTPUTS:  # An output that is not written must not repeat the last part's.
            self._buffers[name].host[:batch_size] = np.nan
        _check(cuda.cudaGraphLaunch(self._graphs[batch_size][0], self._stream))
        _check(cuda.cudaStreamSynchronize(self._stream))
        return Outputs(*(self._buffers[name].host[:batch_size].copy() for name in OUTPUTS))

    def _capture_graph(self, batch_size: int) -> tuple[Any, Any]:
        # A change of shape invalidates a context's graph, so each graph has its own context.
        context = self._create_context(batch_size)
        for name, buffer in self._buffers.items():
            _require(context.set_tensor_address(name, buffer.device_address), f"bind {name}")
        self._enqueue(context, batch_size)  # The first run does work that cannot be captured.
        _check(cuda.cudaStreamSynchronize(self._stream))
        # A deploy or a shadow model may use CUDA on another thread meanwhile.
        mode = cuda.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        _check(cuda.cudaStreamBeginCapture(self._stream, mode))
        try:
            self._enqueue(context, batch_size)
        finally:
            graph = _check(cuda.cudaStreamEndCapture(self._stream))
        self._resources.callback(cuda.cudaGraphDestroy, graph)
        executable = _check(cuda.cudaGraphInstantiate(graph, 0))
        self._resources.callback(cuda.cudaGraphExecDestroy, executable)
        return executable, context

    def _enqueue(self, context: Any, batch_size: int) -> None:
        upload = cuda.cudaMemcpyKind.cudaMemcpyHostToDevice
        download = cuda.cudaMemcpyKind.cudaMemcpyDeviceToHost
        host, address = self._buffers[INPUT]
        size = host[:batch_size].nbytes
        _check(cuda.cudaMemcpyAsync(address, host.ctypes.data, size, upload, self._stream))
        _require(context.execute_async_v3(int(self._stream)), "enqueue the network")
        for name in OUTPUTS:
            host, address = self._buffers[name]
            size = host[:batch_size].nbytes
            _check(cuda.cudaMemcpyAsync(host.ctypes.data, address, size, download, self._stream))

    def _create_context(self, batch_size: int) -> Any:
        """Contexts run one at a time on the one stream, so they share their scratch memory."""
        strategy = import_tensorrt().ExecutionContextAllocationStrategy.USER_MANAGED
        context = self._engine.create_execution_context(strategy)
        _require(context is not None, "create an execution context")
        context.set_device_memory(self._scratch_address, self._engine.device_memory_size_v2)
        shape = batch_size, *self._tile_shape
        _require(context.set_input_shape(INPUT, shape), f"take the shape {shape}")
        return context

    def _allocate_buffer(self, shape: tuple[int, ...], dtype: DTypeLike) -> _Buffer:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        address = int(_check(cuda.cudaHostAlloc(size, cuda.cudaHostAllocDefault)))
        self._resources.callback(cuda.cudaFreeHost, address)
        memory = (ctypes.c_ubyte * size).from_address(address)
        return _Buffer(np.asarray(memory).view(dtype).reshape(shape), self._allocate_device(size))

    def _allocate_device(self, size: int) -> int:
        address = int(_check(cuda.cudaMalloc(size)))
        self._resources.callback(cuda.cudaFree, address)
        return address


def _check(result: tuple[Any, ...]) -> Any:
    """Return the value of a CUDA call, which comes after its status."""
    status, *values = result
    if status != cuda.cudaError_t.cudaSuccess:
        raise RuntimeError(f"CUDA reports {status.name}")
    return values[0] if values else None


def _require(has_succeeded: bool, action: str) -> None:
    if not has_succeeded:
        raise RuntimeError(f"TensorRT cannot {action}")
