"""Fits numbers from data, without PyTorch: temperature, thresholds, limits and the camera."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
