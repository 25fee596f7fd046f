"""Gives NVIDIA's two TensorRT-RTX wheels the module name that Polygraphy imports."""

import sys

import tensorrt_rtx_libs  # noqa: F401 - it loads the libraries that the bindings link to

sys.modules[__name__] = __import__("tensorrt_rtx_bindings")
