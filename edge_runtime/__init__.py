"""What runs on the line: model files, images, backends, sources, verdicts and outputs."""

import os

import lazy_loader

# ONNX Runtime reads this while it loads; without it, its wheels report to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Names load on first use, so that `--help` and a missing extra cost no heavy import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
