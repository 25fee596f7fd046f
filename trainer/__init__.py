"""From labelled images to a model directory: data sets, label audit, curriculum and reports."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
