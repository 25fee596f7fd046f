"""The frames that a model was validated on: their size, channels and camera file."""

from __future__ import annotations

import logging
import math
import re
import struct
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType
from numpy.typing import ArrayLike

from edge_runtime.common.images import Image
from edge_runtime.errors import FrameError, UserError

if TYPE_CHECKING:
    from edge_runtime.camera.correction import Correction
    from edge_runtime.model.model_file import Metadata, Model

log = logging.getLogger(__name__)

MIN_MARGIN = 0.03
"""The relative tolerance on a side or aspect ratio that never varied in training."""
MIN_VARYING_MARGIN, RANGE_MARGIN = 0.15, 0.25
"""A range that did vary is extended by the first, or by the second of its logarithmic width."""
MIN_TILED_AREA_FRACTION = 0.5
MAX_RARE_SIZES = 64
STAMP_KEYWORD = b"edge-inspect camera\0"
PNG_HEADER_BYTES = 33
"""The signature and the IHDR chunk."""

Range = tuple[float, float]


class FrameSpec(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Sizes are those of the corrected frame. Ranges are inclusive and contain their margin."""

    height: Range
    width: Range
    aspect_ratio: Range
    rare_sizes: list[tuple[int, int]]
    """(height, width) of the training images outside the ranges."""
    accepts_grey: bool
    camera_stamps: list[str]
    """`Correction.stamp` of each camera file that the training images were corrected with."""


_ANY = (0.0, 1e9)
UNRESTRICTED = FrameSpec(
    height=_ANY, width=_ANY, aspect_ratio=_ANY, rare_sizes=[], accepts_grey=True, camera_stamps=[]
)


def fit_frame_spec(paths: Sequence[Path], sizes: ArrayLike, inputs: Iterable[Image]) -> FrameSpec:
    """Describe the training images, given their (N, 2) heights and widths and model inputs.

    The most extreme 2% set no limit, so a stray image admits only its own size.
    """
    heights, widths = np.asarray(sizes).T
    grey_flags = []
    for model_input in inputs:
        grey_flags.append(is_grey(model_input))
        if model_input.shape[2] == 1:
            break
    spec = FrameSpec(
        height=_fit_range(heights),
        width=_fit_range(widths),
        aspect_ratio=_fit_range(widths / heights),
        rare_sizes=[],
        accepts_grey=sum(grey_flags) > _count_outliers(len(grey_flags)),
        camera_stamps=read_camera_stamps(paths),
    )
    distinct_sizes = sorted(set(zip(heights.tolist(), widths.tolist(), strict=True)))
    rare_sizes = [size for size in distinct_sizes if not _accepts_size(spec, *size, tiled=False)]
    return msgspec.structs.replace(spec, rare_sizes=rare_sizes[:MAX_RARE_SIZES])


def _count_outliers(count: int) -> int:
    return max(count // 50, min(3, count // 20))


def _fit_range(values: Image) -> Range:
    skipped = _count_outliers(len(values))
    low, high = np.sort(values)[[skipped, -1 - skipped]].tolist()
    factor = max(
        1 + (MIN_VARYING_MARGIN if high > low else MIN_MARGIN), math.pow(high / low, RANGE_MARGIN)
    )
    return round(low / factor, 6), round(high * factor, 6)


def _accepts_size(spec: FrameSpec, height: int, width: int, tiled: bool) -> bool:
    if (height, width) in spec.rare_sizes:
        return True
    if tiled:  # Tiles are never stretched, but a much smaller frame is cropped or binned.
        return height * width >= MIN_TILED_AREA_FRACTION * spec.height[0] * spec.width[0]
    checks = (height, spec.height), (width, spec.width), (width / height, spec.aspect_ratio)
    return all(low <= value <= high for value, (low, high) in checks)


def check_frame_size(frame: Image, metadata: Metadata) -> None:
    """Raise FrameError unless the corrected `frame` has a size that the model was trained on."""
    spec, (height, width) = metadata.frames, frame.shape[:2]
    if spec is UNSET or _accepts_size(spec, height, width, metadata.input.tiling is not None):
        return
    widths, heights = (
        f"{math.ceil(low)} to {math.floor(high)}" for low, high in (spec.width, spec.height)
    )
    raise FrameError(
        "resolution",
        f"Got a frame of {width}×{height} pixels, but the model was trained on widths of {widths}, "
        f"heights of {heights} and aspect ratios of {spec.aspect_ratio[0]:.2f} to "
        f"{spec.aspect_ratio[1]:.2f}. Use the resolution and camera file of the training images, "
        "or retrain on frames of this size.",
    )


def is_grey(image: Image) -> bool:
    """Whether `image` has one channel, or three equal ones, as OpenCV gives for a mono camera."""
    if image.shape[2:] != (3,):
        return True
    return all((view[..., 1:] == view[..., :1]).all() for view in (image[::16, ::16], image))


def stamp_png(content: bytes, camera_stamp: str | None) -> bytes:
    """Add a tEXt chunk with `camera_stamp` to a PNG, so that it survives sorting and renaming."""
    if camera_stamp is None:
        return content
    data = STAMP_KEYWORD + camera_stamp.encode()
    checksum = zlib.crc32(b"tEXt" + data)
    chunk = struct.pack(f">I4s{len(data)}sI", len(data), b"tEXt", data, checksum)
    return content[:PNG_HEADER_BYTES] + chunk + content[PNG_HEADER_BYTES:]


def read_camera_stamp(path: Path | str) -> str | None:
    """Return the stamp that `stamp_png` put in the file; None for a raw or unreadable image."""
    try:
        with Path(path).open("rb") as file:
            match = re.search(b"tEXt" + STAMP_KEYWORD + b"([0-9a-f]{16})", file.read(128))
    except OSError:
        return None
    return match[1].decode() if match else None


def read_camera_stamps(paths: Iterable[Path]) -> list[str]:
    return sorted(set(filter(None, map(read_camera_stamp, paths))))


def add_camera_stamps(spec: FrameSpec | UnsetType, paths: Iterable[Path]) -> FrameSpec | UnsetType:
    """Also accept the camera files of `paths`, on which the model is being calibrated."""
    if spec is UNSET:
        return spec
    stamps = sorted({*spec.camera_stamps, *read_camera_stamps(paths)})
    return msgspec.structs.replace(spec, camera_stamps=stamps)


def require_camera_file(model: Model, correction: Correction | None) -> None:
    """Raise UserError unless `correction` turns raw frames into ones that `model` knows."""
    if (spec := model.metadata.frames) is UNSET:
        log.warning("%s records no frame size or camera file to check. Retrain it.", model.path)
    elif spec.camera_stamps and (correction and correction.stamp) not in spec.camera_stamps:
        problem = "another camera file than this one" if correction else "a camera file"
        raise UserError(
            f"{model.path} was trained on images corrected with {problem}. Give that file as "
            "--camera-file. To validate a new one, run `edge-calibrate thresholds` on images "
            "from `edge-calibrate correct`, or retrain."
        )
