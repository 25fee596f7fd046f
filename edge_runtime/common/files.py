"""What the toolkit's files share: a format version, a digest, and writing that survives a crash."""

import hashlib
import os
import threading
from pathlib import Path
from typing import TypeVar

import msgspec

from edge_runtime.errors import UserError

T = TypeVar("T")


class _Version(msgspec.Struct):
    format: int


def decode_versioned(text: bytes | str, struct_type: type[T], max_version: int, subject: str) -> T:
    """Decode JSON, unless its `format` is above `max_version`. `subject` starts the error."""
    try:
        version = msgspec.json.decode(text, type=_Version).format
    except RecursionError as error:
        raise msgspec.DecodeError("its values are nested too deeply") from error
    if version > max_version:
        raise UserError(
            f"{subject} format {version}, and this release reads up to {max_version}. "
            "Upgrade edge-inspect."
        )
    return msgspec.json.decode(text, type=struct_type)


def read_limited(path: Path, max_bytes: int) -> bytes:
    """Return a file's content, or refuse it unread if it is larger than `max_bytes`."""
    if (size := path.stat().st_size) > max_bytes:
        raise UserError(
            f"{path} has {size / 2**20:,.0f} MB, and the limit for such a file is "
            f"{max_bytes / 2**20:,.0f} MB. Check that it is the right file."
        )
    return path.read_bytes()


def compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def write_atomically(path: Path, content: bytes) -> None:
    """Write so that a crash leaves either the old file or the new one."""
    temporary_path = path.with_name(f".{path.name}.{threading.get_native_id()}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    sync_directory(path.parent)


def sync_directory(path: Path) -> None:
    """A new name survives a power cut only once its directory is synced."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
