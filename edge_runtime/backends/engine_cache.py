"""Caching TensorRT engines, which take minutes to build and suit one graph on one device."""

import logging
from collections.abc import Callable
from pathlib import Path

import filelock
import platformdirs

from edge_runtime.common.files import compute_digest, write_atomically
from edge_runtime.model.model_file import compute_graph_digest

log = logging.getLogger(__name__)


def compute_engine_key(content: bytes, device: str, batch_size: int) -> str:
    """Identify a model file's graph on a device. Metadata is left out: it changes no engine."""
    return _compute_labelled_digest(
        f"{device} batch {batch_size}", compute_graph_digest(content).encode()
    )


def get_cached_engine(key: str, build: Callable[[], bytes]) -> Path:
    """Return the engine cached under `key`, calling `build` unless a valid one exists."""
    directory = platformdirs.user_cache_path("edge-inspect") / "engines"
    directory.mkdir(parents=True, exist_ok=True)

    # With the checksum in its name, an engine is one plain file that one rename commits.
    def get_path(engine: bytes) -> Path:
        return directory / f"{key}-{_compute_labelled_digest(key, engine)}.engine"

    with filelock.FileLock(directory / f"{key}.lock"):  # Stations that start together build once.
        for path in directory.glob(f"{key}-*.engine"):
            if path == get_path(path.read_bytes()):
                return path
            log.warning("%s is corrupt or has another key; replacing it.", path)
            path.unlink()
        engine = build()
        path = get_path(engine)
        write_atomically(path, engine)
        return path


def _compute_labelled_digest(label: str, content: bytes) -> str:
    return compute_digest(label.encode() + b"\0" + content)
