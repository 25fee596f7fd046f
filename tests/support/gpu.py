"""TensorRT without a GPU: real builds with TensorRT-RTX, and a simulated device to run on."""

import ctypes
import os
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest

from edge_runtime.backends.onnx_runtime import OnnxRuntime
from tests.support.tiny_model import ROOT

PRELUDE = """
import sys
from edge_runtime.backends import tensorrt
tensorrt.describe_gpu = lambda: "no GPU"
"""


def run_with_tensorrt_rtx(code, *arguments):
    """Run Python with TensorRT-RTX, which builds engines without a GPU, as its TensorRT.

    It needs a process of its own, because Polygraphy chooses its library once.
    """
    for module in ("polygraphy", "tensorrt_rtx_libs", "tensorrt_rtx_bindings"):
        if not find_spec(module):
            pytest.skip(f"{module} is not installed; the dev extra has it on x86-64 Linux")
    path = os.pathsep.join(map(str, [ROOT / "tests/support/tensorrt_rtx", ROOT]))
    return subprocess.run(
        [sys.executable, "-c", PRELUDE + code, *map(str, arguments)],
        env={**os.environ, "POLYGRAPHY_USE_TENSORRT_RTX": "1", "PYTHONPATH": path},
        capture_output=True,
        text=True,
        timeout=600,
    )


class SimulatedCuda:
    """The CUDA calls of the runner, on host memory. Work waits until the stream is synchronised."""

    def __init__(self, real):
        self._real, self._success = real, real.cudaError_t.cudaSuccess
        self.allocations, self.pending, self.graphs = {}, [], []
        self.status = self._success

    def __getattr__(self, name):
        value = getattr(self._real, name)
        is_call = callable(value) and not isinstance(value, type)
        return (lambda *_: (self._success, 1)) if is_call else value

    def cudaMalloc(self, size, *_):
        memory = ctypes.create_string_buffer(size)
        self.allocations[ctypes.addressof(memory)] = memory
        return self._success, ctypes.addressof(memory)

    def cudaFree(self, address):
        del self.allocations[address]

    cudaHostAlloc, cudaFreeHost = cudaMalloc, cudaFree

    def cudaMemcpyAsync(self, target, source, size, *_):
        assert size <= min(len(self.allocations[target]), len(self.allocations[source]))
        self.pending.append(lambda: ctypes.memmove(target, source, size))
        return (self._success,)

    def cudaStreamEndCapture(self, stream):
        self.graphs.append(self.pending)
        self.pending = []
        return self._success, self.graphs[-1]

    def cudaGraphInstantiate(self, graph, flags):
        return self._success, graph

    def cudaGraphLaunch(self, graph, stream):
        self.pending += graph
        return (self._success,)

    def cudaStreamSynchronize(self, stream):
        while self.pending:
            self.pending.pop(0)()
        return (self.status,)


def simulate_tensorrt(cuda):
    """Return a TensorRT module whose engines are ONNX files, run on `cuda` by ONNX Runtime."""

    class Context:
        def __init__(self, network):
            self.network, self.addresses = network, {}

        def set_device_memory(self, address, size):
            assert size <= len(cuda.allocations[address])

        def set_input_shape(self, name, shape):
            self.shape = shape
            return True

        def get_tensor_shape(self, name):
            return getattr(self.network.run(np.zeros(self.shape, np.uint8)), name).shape

        def set_tensor_address(self, name, address):
            self.addresses[name] = address
            return True

        def execute_async_v3(self, stream):
            cuda.pending.append(self.execute)
            return True

        def execute(self):
            memory = cuda.allocations[self.addresses["tiles"]]
            tiles = np.frombuffer(memory, np.uint8, np.prod(self.shape)).reshape(self.shape)
            for name, output in self.network.run(tiles)._asdict().items():
                cuda.allocations[self.addresses[name]][: output.nbytes] = output.tobytes()

    def deserialize_engine(content):
        if content == b"refused":
            return None
        network = OnnxRuntime(content)
        return SimpleNamespace(
            device_memory_size_v2=64,
            get_tensor_dtype=lambda name: "float32",
            create_execution_context=lambda strategy: Context(network),
        )

    return SimpleNamespace(
        Runtime=lambda logger: SimpleNamespace(deserialize_cuda_engine=deserialize_engine),
        ExecutionContextAllocationStrategy=SimpleNamespace(USER_MANAGED=None),
        float32="float32",
    )
