"""Choosing the file of a model directory that suits a backend."""

import logging
from pathlib import Path

from edge_runtime.backends.base import BackendName
from edge_runtime.backends.factory import resolve_backend
from edge_runtime.model.model_file import FP16_FILE, INT8_FILE, INT8_TRT_FILE, Model, load_model

log = logging.getLogger(__name__)

FASTEST_FIRST = {
    "cpu": [INT8_FILE],
    "cuda": [FP16_FILE],
    "tensorrt": [INT8_TRT_FILE, FP16_FILE],
}


def load_variant(path: Path | str, backend: BackendName) -> Model:
    """Load the named file, or a directory's fastest variant of its model.onnx."""
    main = load_model(path)
    if not Path(path).is_dir():
        return main
    for name in FASTEST_FIRST[resolve_backend(backend)]:
        if (file := Path(path, name)).exists():
            variant = load_model(file)
            if variant.metadata.parent == main.digest:
                return variant
            log.warning(
                "Ignoring %s, which was made from another model than %s. Run `trainer export`.",
                file,
                main.path,
            )
    return main
