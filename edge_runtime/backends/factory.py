"""Choosing and opening a backend. Each library is imported only when it is used."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from edge_runtime.backends.base import Backend, BackendName
    from edge_runtime.model.model_file import Model


def resolve_backend(name: BackendName) -> BackendName:
    """Resolve `auto` by what is installed, not by what works, so that a GPU failure is an error."""
    if name != "auto":
        return name
    if find_spec("tensorrt"):
        return "tensorrt"
    from edge_runtime.backends.onnx_runtime import has_cuda

    return "cuda" if has_cuda() else "cpu"


def open_backend(model: Model, name: BackendName = "auto", threads: int = 0) -> Backend:
    """Open the named backend or fail. There is no fallback to another."""
    name = resolve_backend(name)
    if name == "tensorrt":
        from edge_runtime.backends.tensorrt import TensorRt

        return TensorRt(model)
    from edge_runtime.backends.onnx_runtime import OnnxRuntime

    return OnnxRuntime(model.content, name == "cuda", threads)
