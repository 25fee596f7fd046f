"""Applying a camera file: the one correction that a station and its training images share."""

import math
from pathlib import Path
from typing import NamedTuple, cast

import cv2
import msgspec
import numpy as np

from edge_runtime.camera.camera_file import CameraFile, Region, load_camera_file
from edge_runtime.camera.ignore_mask import IgnoreMask
from edge_runtime.camera.locator import Locator, Pose
from edge_runtime.camera.undistortion import Undistortion, subdivide_polygon
from edge_runtime.common.files import compute_digest
from edge_runtime.common.images import Image
from edge_runtime.errors import FrameError, UserError
from edge_runtime.protocol.messages import Box

MAX_GAIN = 4
"""Weaker light would be amplified into noise."""
GRID_OFFSET_PX = 0.21
"""Bilinear interpolation at this offset blurs as much as it does on average. Without it, a part
exactly in the reference pose would be sharper than the parts that the model was trained on."""


class CorrectedFrame(NamedTuple):
    image: Image
    correction: "Correction | None" = None
    pose: Pose | None = None
    """Where the part was located; None stands for the reference pose."""

    def get_frame_pose(self) -> tuple[float, float, float] | msgspec.UnsetType:
        """Return the part's centre in the raw frame's pixels, and its rotation in degrees."""
        if self.correction is None or self.pose is None:
            return msgspec.UNSET
        center = np.array([[self.pose.center.real, self.pose.center.imag]])
        x, y = self.correction.map_to_frame(center)[0].round(2).tolist()
        return x, y, round(math.degrees(self.pose.angle_rad), 2)


class Correction:
    """Crops the region, evens the light, undistorts, aligns the part, then hides the mask."""

    def __init__(self, camera: CameraFile) -> None:
        self.camera, self._region = camera, camera.effective_region
        self.digest = compute_digest(msgspec.json.encode(camera))
        self.stamp = _compute_stamp(camera)
        self.mm_per_px = camera.mm_per_px or None
        region = self._region
        self._gains = None if camera.shading is None else _compute_gains(camera.shading, region)
        self._lens = None if camera.lens is None else Undistortion(camera.lens, region)
        height, width = self._lens.shape if self._lens else (region.height, region.width)
        self._locator = Locator(camera.part, (height, width)) if camera.part else None
        self._window = camera.part.window if camera.part else Region(0, 0, width, height)
        origin = self._window.x, self._window.y
        self._outline = np.array([camera.part.outline if camera.part else [origin]], float) - origin
        self.output_shape = self._window.height, self._window.width
        self._ignore_mask = None
        self.ignored: Image | None = None
        """The ignore mask in the pixels of the corrected image."""
        if isinstance(camera.ignore_mask, bytes):
            self.ignored = self.warp_mask(_decode_ignore_mask(camera.ignore_mask, camera))
            if self.ignored.all():
                raise UserError("The ignore mask hides every pixel. Only white is to be ignored.")
            self._ignore_mask = IgnoreMask(self.ignored) if self.ignored.any() else None

    def apply(self, frame: Image) -> Image:
        return self.correct_frame(frame).image

    def correct_frame(self, frame: Image) -> CorrectedFrame:
        """Raise FrameError if `frame` does not match the camera file or lacks a whole part."""
        image, pose = self.correct_optics(frame), None
        if self._locator:
            pose = self._locator.find_pose(image)
            points = self.get_outline(pose)
            if np.abs(points - self._clip(points)).max() > 1:
                raise FrameError(
                    "part_outside",
                    "The part lies partly outside the frame or its --roi. Check the trigger's "
                    "timing, or widen the view.",
                )
            image = self._align(image, pose)
        if self._ignore_mask:
            image = self._ignore_mask.apply(image)
        return CorrectedFrame(image, self, pose)

    def correct_optics(self, frame: Image) -> Image:
        """Apply only the region, the flat field and the lens."""
        require_match(frame, self.camera)
        image = frame[self._region.slices]
        if self._gains is not None:
            image = self._apply_flat_field(image, self._gains)
        return self._lens.apply(image) if self._lens else image

    def get_outline(self, pose: Pose) -> Image:
        """Return the outline (N, 2) of a part at `pose`, in the raw frame's pixels."""
        return self.map_to_frame(cv2.transform(self._outline, self._get_matrix(pose))[0])

    def warp_mask(self, mask: Image, pose: Pose | None = None) -> Image:
        """Move a boolean `mask` of the raw frame as its pixels move. Returns uint8 0 and 255."""
        warped = mask[self._region.slices].astype(np.uint8) * np.uint8(255)
        warped = self._align(self._lens.apply(warped) if self._lens else warped, pose)
        return cv2.threshold(warped, 111, 255, cv2.THRESH_BINARY)[1]  # Keeps one-pixel lines.

    def locate(self, box: Box, pose: Pose | None = None, hull: Image | None = None) -> Box:
        """Map a `box` of the corrected image, or just the `hull` inside it, to the raw frame."""
        x, y, width, height = box
        if hull is None:
            corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * (width - 1, height - 1)
            hull = subdivide_polygon(corners, 16)
        points = hull.reshape(1, -1, 2) + np.array([x, y], float)
        points = self._clip(self.map_to_frame(cv2.transform(points, self._get_matrix(pose))[0]))
        return cast(Box, cv2.boundingRect(points.round().astype(np.int32)))

    def map_to_frame(self, points: Image) -> Image:
        """Map points (N, 2) from the output of `correct_optics` to the raw frame."""
        distorted: Image = self._lens.distort_points(points) if self._lens else points
        return np.asarray(distorted + np.array([self._region.x, self._region.y]))

    def map_from_frame(self, points: Image) -> Image:
        """The inverse of `map_to_frame`. With a lens, `points` are first clipped to the region."""
        origin = np.array([self._region.x, self._region.y])
        if self._lens:
            return self._lens.undistort_points(self._clip(points) - origin)
        return np.asarray(points - origin)

    def map_from_reference(self, polygon: Image) -> Image:
        """Map a polygon (N, 2) on a raw frame in the reference pose to the corrected image."""
        points = self.map_from_frame(subdivide_polygon(polygon, 8) if self._lens else polygon)
        return np.asarray(points - (self._window.x, self._window.y))

    def _clip(self, points: Image) -> Image:
        x, y, width, height = msgspec.structs.astuple(self._region)
        clipped: Image = points.clip((x, y), (x + width - 1, y + height - 1))
        return clipped

    def _get_matrix(self, pose: Pose | None) -> Image:
        """The affine matrix from the corrected image to the output of `correct_optics`."""
        matrix = self._locator.compute_transform(pose) if self._locator and pose else np.eye(2, 3)
        offset = GRID_OFFSET_PX if pose else 0
        matrix[:, 2] = matrix @ (self._window.x + offset, self._window.y + offset, 1)
        return matrix

    def _align(self, image: Image, pose: Pose | None) -> Image:
        matrix, flags = self._get_matrix(pose), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cv2.warpAffine(
            image, matrix, self.output_shape[::-1], None, flags, cv2.BORDER_REPLICATE
        )

    def _apply_flat_field(self, image: Image, gains: dict[int, Image]) -> Image:
        if (gain := gains.get(image.shape[2] if image.ndim == 3 else 1)) is None:
            raise FrameError(
                "pixel_format",
                f"Got pixels of shape {image.shape}, which do not suit the camera file's flat "
                "field. Use the pixel format of its blank frames, or give --blank again.",
            )
        if image.dtype == np.uint8:
            return cv2.multiply(image, gain, dtype=cv2.CV_8U)
        return cv2.multiply(image, gain, dtype=cv2.CV_16U).clip(max=2**self.camera.bits - 1)


def load_correction(path: Path | str) -> Correction:
    return Correction(load_camera_file(Path(path)))


def require_match(frame: Image, camera: CameraFile) -> None:
    """Refuse a frame of another size or depth than the camera file was made for."""
    if frame.shape[:2] != (camera.height, camera.width):
        raise FrameError(
            "resolution",
            f"Got {frame.shape[1]}×{frame.shape[0]} pixels, but the camera file is for "
            f"{camera.width}×{camera.height}. Use that resolution, or make a new camera file.",
        )
    is_16_bit = camera.bits > 8
    if frame.dtype != (np.uint16 if is_16_bit else np.uint8) or (
        is_16_bit and frame.max() >> camera.bits
    ):
        raise FrameError(
            "pixel_format",
            f"Got {frame.dtype} pixels up to {frame.max()}, but the camera file is for "
            f"{camera.bits} bits. Use that pixel format, or make a new camera file.",
        )


def _compute_stamp(camera: CameraFile) -> str | None:
    """Identify what `camera` does to pixels, whatever its controls. None if it does nothing."""
    steps = [camera.region, camera.lens, camera.shading, camera.part, camera.ignore_mask]
    content = msgspec.json.encode([camera.width, camera.height, *(step or None for step in steps)])
    return compute_digest(content) if any(steps) else None


def _decode_ignore_mask(content: bytes, camera: CameraFile) -> Image:
    mask = cv2.imdecode(np.frombuffer(content or b"\0", np.uint8), cv2.IMREAD_GRAYSCALE)
    if mask is None or mask.shape != (camera.height, camera.width):
        raise UserError("The camera file's `ignore_mask` is corrupt. Give --ignore again.")
    return mask > 127


def _compute_gains(shading: bytes, region: Region) -> dict[int, Image]:
    """Each pixel's gain, by the frame's channels. None is below 1, so that white stays white."""
    light = cv2.imdecode(np.frombuffer(shading or b"\0", np.uint8), cv2.IMREAD_UNCHANGED)
    if light is None or light.dtype != np.uint16 or light.min() < 65535 // MAX_GAIN:
        raise UserError("The camera file's flat field is corrupt. Give --blank again.")
    size = region.width, region.height
    gain = 65535 / cv2.resize(light.astype(np.float32), size, interpolation=cv2.INTER_LINEAR)
    gain = gain.astype(np.float32)
    return {3: gain} if gain.ndim == 3 else {1: gain, 3: cv2.merge([gain] * 3)}
