"""A network and images in; ONNX files that are proven to agree with it out."""

import lazy_loader

import edge_runtime  # noqa: F401 - it disables telemetry before `precision` imports ONNX Runtime

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
