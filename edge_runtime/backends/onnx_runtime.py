"""ONNX Runtime on the CPU or on CUDA."""

import ctypes
import platform

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from edge_runtime.backends.base import Outputs
from edge_runtime.errors import UserError
from edge_runtime.model.model_file import INPUT, OUTPUTS

onnxruntime.disable_telemetry_events()  # For a program that imported ONNX Runtime first.

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def has_cuda() -> bool:
    return CUDA in onnxruntime.get_available_providers()


def describe_onnx_runtime(cuda: bool) -> str:
    """Name the release and the device, or say that this build cannot use the device."""
    if cuda and not has_cuda():
        raise UserError(
            "This ONNX Runtime has no CUDA provider. Uninstall onnxruntime and install the "
            "`gpu` extra, or choose --backend cpu."
        )
    return f"ONNX Runtime {onnxruntime.__version__} on {'CUDA' if cuda else 'the CPU'}"


class OnnxRuntime:
    def __init__(self, content: bytes, cuda: bool = False, threads: int = 0) -> None:
        self.name = describe_onnx_runtime(cuda)
        if cuda:
            onnxruntime.preload_dlls()  # The `gpu` extra's CUDA and cuDNN are not on the path.
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Threads spin between layers, which is faster, but sleep between frames.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        provider = CUDA if cuda else CPU
        try:
            self._session = onnxruntime.InferenceSession(
                content, options, providers=[provider], enable_fallback=False
            )
        except Exception as error:  # ONNX Runtime's errors share no base class.
            raise UserError(f"{self.name} cannot load the model: {error}") from error
        self._session.disable_fallback()
        if self._session.get_providers()[0] != provider:
            raise UserError(
                "CUDA did not start. Check the driver, CUDA and cuDNN, or choose --backend cpu."
            )
        # Loading frees more than the model's size, which glibc would keep from the system.
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)

    def run(self, tiles: NDArray[np.uint8]) -> Outputs:
        return Outputs(*self._session.run(OUTPUTS, {INPUT: tiles}))
