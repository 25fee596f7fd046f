"""The camera file: how a camera is set, and how its frames are corrected before inspection."""

import json
from pathlib import Path
from typing import Annotated

import msgspec

from edge_runtime.camera.controls import NO_CONTROLS, Controls
from edge_runtime.common.files import decode_versioned, read_limited
from edge_runtime.common.limits import MAX_PIXELS
from edge_runtime.errors import UserError

FORMAT = 1
MAX_CAMERA_FILE_BYTES = 64 * 2**20

Length = Annotated[int, msgspec.Meta(ge=1, le=32766)]
Offset = Annotated[int, msgspec.Meta(ge=0)]


class Region(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A rectangle in the pixels of the raw frame."""

    x: Offset
    y: Offset
    width: Length
    height: Length

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.y, self.y + self.height), slice(self.x, self.x + self.width)


class Lens(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A point at r focal lengths from the centre is seen at r (1 + k1 r² + k2 r⁴)."""

    focal: Annotated[float, msgspec.Meta(gt=0)]
    centre: tuple[float, float]
    k1: float
    k2: float


class PartReference(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The part in its reference pose, in the pixels of the lens-corrected region."""

    outline: Annotated[list[tuple[int, int]], msgspec.Meta(min_length=3, max_length=1000)]
    window: Region
    """What is inspected: the outline's bounding box with a margin."""
    template: bytes
    """A grey PNG of `window`, halved `level` times."""
    level: Annotated[int, msgspec.Meta(ge=0, le=8)]


# Unknown fields are rejected: a correction that a later release adds must not be silently skipped.
class CameraFile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format: int = FORMAT
    width: Length
    height: Length
    bits: Annotated[int, msgspec.Meta(ge=8, le=16)] = 8
    controls: Controls = NO_CONTROLS
    region: Region | None = None
    lens: Lens | None = None
    shading: bytes | None = None
    """A small 16-bit PNG of the light across the region, with the brightest point as white."""
    # Later fields default to UNSET, which keeps the digest of a file without them.
    mm_per_px: Annotated[float, msgspec.Meta(gt=0)] | msgspec.UnsetType | None = msgspec.UNSET
    part: PartReference | msgspec.UnsetType | None = msgspec.UNSET
    ignore_mask: bytes | msgspec.UnsetType | None = msgspec.UNSET
    """A PNG of the raw frame's size, white where the part in its reference pose is ignored."""

    @property
    def effective_region(self) -> Region:
        return self.region or Region(0, 0, self.width, self.height)

    def __post_init__(self) -> None:
        if self.width * self.height > MAX_PIXELS:
            raise ValueError(f"{self.width}×{self.height} exceeds {MAX_PIXELS:,} pixels")
        region = self.effective_region
        if region.x + region.width > self.width or region.y + region.height > self.height:
            raise UserError(
                f"The region {region.x},{region.y},{region.width},{region.height} (X,Y,W,H) "
                f"reaches outside the {self.width}×{self.height} frame. Give another --roi."
            )


def load_camera_file(path: Path) -> CameraFile:
    try:
        # The round trip accepts a BOM and UTF-16.
        content = json.dumps(json.loads(read_limited(path, MAX_CAMERA_FILE_BYTES)))
        camera = decode_versioned(content, CameraFile, FORMAT, f"{path} has camera")
        # msgspec ignores unknown fields of a dataclass, such as a misspelt exposure.
        for name in msgspec.json.decode(content).get("controls", {}):
            if name not in vars(camera.controls):
                raise msgspec.ValidationError(f"unknown field `{name}` in `controls`")
        return camera
    except FileNotFoundError as error:
        raise UserError(
            f"No camera file at {path}. Make one with `edge-calibrate camera`."
        ) from error
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise UserError(
            f"{path} is corrupt or was not written by `edge-calibrate camera` ({error}). "
            "Correct it, copy it again, or calibrate again."
        ) from error
