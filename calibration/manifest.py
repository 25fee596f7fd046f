"""The record, in a model directory, of the images that the model was trained on."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import msgspec
import platformdirs
from msgspec.structs import replace

from calibration.request import Request
from edge_runtime.common.files import decode_versioned, write_atomically
from edge_runtime.common.images import Image
from edge_runtime.errors import UserError

MANIFEST_FILE = "manifest.json"
FORMAT = 2


class ImageRecord(msgspec.Struct, omit_defaults=True):
    path: str
    """In the file, relative to the data directory; format 1 has absolute paths."""
    digest: str
    """Of the decoded pixels, which identify the image after it has been moved."""
    split: str
    part: int
    label: str | None
    """The most probable class after the audit; None for an unlabelled image."""
    trusted: bool
    given_label: str | None = None
    """The label before the audit, if that changed it."""
    group_digest: str | None = None
    """Identifies further images of the same part, without disclosing its name."""
    logits: list[float] | None = None
    """With `novelty`, a training image's out-of-fold outputs, which every variant calibrates on."""
    novelty: float | None = None


class Manifest(msgspec.Struct, kw_only=True):
    format: int = FORMAT
    graph: str
    """The hash of model.onnx without its metadata, which recalibration changes."""
    backbone: str
    blocks: int | None
    method: str
    seed: int
    flips: bool
    request: Request
    calibrated: str
    """The hash of model.onnx as `fit` calibrated it."""
    data_key: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]+$")] | None = None
    """Under this key the training user's cache holds the data directory, which stays private."""
    images: list[ImageRecord]


def compute_pixel_digest(image: Image) -> str:
    digest = hashlib.sha256(str(image.shape).encode())
    digest.update(image.data)
    return digest.hexdigest()[:32]


def compute_group_digest(group: str) -> str | None:
    return hashlib.sha256(group.encode(errors="replace")).hexdigest()[:32] if group else None


def write_manifest(model_directory: Path, manifest: Manifest) -> None:
    """Write relative paths, because a model directory is copied to stations and to suppliers."""
    data_directory = os.path.commonpath([Path(record.path).parent for record in manifest.images])
    data_key = hashlib.sha256(data_directory.encode()).hexdigest()[:32]
    with suppress(OSError):  # With a read-only cache, `trainer export` asks for --data.
        _get_location_file(data_key).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(_get_location_file(data_key), data_directory.encode())
    images = [replace(r, path=os.path.relpath(r.path, data_directory)) for r in manifest.images]
    content = msgspec.json.encode(replace(manifest, data_key=data_key, images=images))
    write_atomically(model_directory / MANIFEST_FILE, content)


def read_manifest(model_directory: Path) -> Manifest:
    """Paths are absolute for the user who trained the model, and otherwise relative."""
    path = model_directory / MANIFEST_FILE
    try:
        manifest = decode_versioned(path.read_bytes(), Manifest, FORMAT, f"{path} has")
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError) as error:
        raise UserError(
            f"{path} is missing or corrupt. Give the whole directory that `trainer fit` wrote."
        ) from error
    if manifest.data_key and (location_file := _get_location_file(manifest.data_key)).is_file():
        data_directory = location_file.read_text("utf-8")
        for record in manifest.images:
            record.path = str(Path(data_directory, record.path))
    return manifest


def _get_location_file(data_key: str) -> Path:
    return platformdirs.user_cache_path("edge-inspect") / "datasets" / data_key
