"""From a camera's frames to its camera file, a preview, and a comparison with a model."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from dataclasses import replace as replace_controls
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import UNSET
from msgspec.structs import replace

from calibration.camera.capture import write_png
from calibration.camera.comparison import compare_with_model
from calibration.camera.lens import MIN_VIEW_COUNT, compute_coverage, find_corners, fit_lens
from calibration.camera.part import encode_ignore_mask, measure_part, measure_square_px
from calibration.camera.preview import draw_preview
from calibration.camera.sampling import sample_frames
from calibration.camera.shading import fit_shading
from edge_runtime.camera.camera_file import CameraFile, Region, load_camera_file
from edge_runtime.camera.controls import NO_CONTROLS, Controls
from edge_runtime.camera.correction import Correction, require_match
from edge_runtime.common.files import write_atomically
from edge_runtime.common.images import Image, encode_image
from edge_runtime.errors import FrameError, UserError
from edge_runtime.model.model_file import Metadata
from edge_runtime.sources import Frame, Frames, open_source

log = logging.getLogger(__name__)

SAMPLE_FRAME_COUNT = 30
MIN_COVERAGE = 0.6


class KnownLength(NamedTuple):
    """`length_mm` spans a number of pixels, two raw points (x, y, x, y), or a chessboard square."""

    length_mm: float
    span: Sequence[float] = ()


@dataclass(frozen=True)
class CameraRequest:
    """What to change. Whatever is not given stays as the existing camera file has it."""

    controls: Controls = NO_CONTROLS
    region: Region | None = None
    blank: Path | None = None
    chessboard: Path | None = None
    board: tuple[int, int] = (9, 6)
    bits: int | None = None
    scale: KnownLength | None = None
    locate: bool = False
    part_box: Region | None = None
    ignore: Sequence[Region | Path] = ()


def calibrate_camera(
    open_frames: Callable[[Controls], Frames],
    request: CameraRequest,
    model: Metadata | None,
    output_path: Path,
) -> list[str]:
    """Write the camera file and its preview, and return the lines of a report.

    Nothing is written unless every step succeeds.
    """
    old = load_camera_file(output_path) if output_path.exists() else None
    changes = request.controls.get_set_values()
    controls = replace_controls(old.controls if old else NO_CONTROLS, **changes)
    frames = open_frames(controls.bypass_hardware_trigger())
    samples = islice(sample_frames(frames), SAMPLE_FRAME_COUNT)
    frame, image = first = next(samples)
    if changes and not frame.live:
        raise UserError(f"Cannot set {request.controls} on a recording. Give --camera.")
    camera = _merge_request(image, controls, request, old, output_path)
    report, shown = [_describe_frame_format(frame, camera)], [("part", image)]
    views: list[Image] = []
    if request.blank:
        camera = _add_shading(camera, request.blank, report)
        shown.append(("blank", next(_read_directory(request.blank, camera))))
    if request.chessboard:
        camera, views = _add_lens(camera, request.chessboard, request, report)
        shown.append(("chessboard", next(_read_directory(request.chessboard, camera))))
    if old:
        _require_remeasurement(old, camera, request, output_path)
    camera = _add_part_geometry(camera, image, views, request, report)
    correction = Correction(camera)
    if model or request.locate:
        images = _correct_samples(
            _require_matching(chain([first], samples), camera), correction, report
        )
        report += compare_with_model(images, model) if model else []
    preview_path = output_path.with_name(f"{output_path.stem}.preview.png")
    write_png(preview_path, draw_preview(shown, correction))
    if request.locate:
        write_png(path := output_path.with_name(f"{output_path.stem}.reference.png"), image)
        report.append(f"Zones and --ignore are in the pixels of {path}.")
    if old and old != camera:
        backup_path = output_path.with_name(f"{output_path.stem}.previous{output_path.suffix}")
        write_atomically(backup_path, output_path.read_bytes())
    write_atomically(output_path, msgspec.json.format(msgspec.json.encode(camera)) + b"\n")
    return [*report, f"Wrote {output_path} ({correction.digest}). Look at {preview_path}."]


def _merge_request(
    image: Image, controls: Controls, request: CameraRequest, old: CameraFile | None, path: Path
) -> CameraFile:
    """Return the camera file for frames like `image`, with the measurements of `old`."""
    height, width = image.shape[:2]
    bits = 8 if image.dtype == np.uint8 else request.bits or (old and old.bits)
    if not bits:
        raise UserError("The frames have 16-bit pixels. Give the bits in use, as in --bits 12.")
    old = old or CameraFile(width=width, height=height)
    measurements = old.region, old.lens, old.shading, old.mm_per_px, old.part, old.ignore_mask
    if any(measurements) and (old.width, old.height) != (width, height):
        raise UserError(
            f"{path} was measured at {old.width}×{old.height}, and these frames are "
            f"{width}×{height}. Give another --out, or delete it."
        )
    region = request.region or old.region
    return replace(old, width=width, height=height, bits=bits, controls=controls, region=region)


def _require_remeasurement(
    old: CameraFile, new: CameraFile, request: CameraRequest, path: Path
) -> None:
    """Raise UserError if `request` changes what a measurement that it keeps depends on."""
    new_region, new_lens = old.effective_region != new.effective_region, old.lens != new.lens
    for option, name, is_stale in [
        ("--blank", "flat field", old.shading and new_region and not request.blank),
        ("--scale", "scale", old.mm_per_px and new_lens and not request.scale),
        ("--locate", "part", old.part and (new_region or new_lens) and not request.locate),
        ("--ignore", "ignore mask", old.ignore_mask and request.locate and not request.ignore),
    ]:
        if is_stale:
            raise UserError(f"This change invalidates the {name} in {path}. Give {option} again.")


def _describe_frame_format(frame: Frame, camera: CameraFile) -> str:
    if frame.controls is None:
        return f"Frames: {camera.width}×{camera.height}, {camera.bits} bits."
    unread = camera.controls.get_set_values().keys() - frame.controls.get_set_values().keys()
    note = f" Set, but not read back: {' and '.join(sorted(unread))}." if unread else ""
    return f"Read back from {frame.source}: {frame.controls}.{note}"


def _add_shading(camera: CameraFile, directory: Path, report: list[str]) -> CameraFile:
    blanks = (image[camera.effective_region.slices] for image in _read_directory(directory, camera))
    shading = fit_shading(blanks, camera.bits)
    report.append(f"Flat field: the darkest area has {shading.min() / 65535:.0%} of the light.")
    return replace(camera, shading=encode_image(shading, ".png"))


def _add_lens(
    camera: CameraFile, directory: Path, request: CameraRequest, report: list[str]
) -> tuple[CameraFile, list[Image]]:
    """Also returns the chessboard's corners in each image that shows it."""
    detections = [
        find_corners(image, request.board) for image in _read_directory(directory, camera)
    ]
    views = [corners for corners in detections if corners is not None]
    if request.scale and not request.scale.span and 0 < len(views) < MIN_VIEW_COUNT:
        report.append(f"Lens: unchanged, as fewer than {MIN_VIEW_COUNT} images show the board.")
        return camera, views
    lens, error = fit_lens(views, request.board, (camera.width, camera.height))
    coverage = compute_coverage(views, camera.effective_region)
    report.append(
        f"Lens: found the board in {len(views)} of {len(detections)} images, across {coverage:.0%} "
        f"of the region. The fit is within {error:.2f} px."
    )
    if coverage < MIN_COVERAGE:
        log.warning("The boards cover little of the region. Add images of them near its corners.")
    return replace(camera, lens=lens), views


def _add_part_geometry(
    camera: CameraFile, image: Image, views: list[Image], request: CameraRequest, report: list[str]
) -> CameraFile:
    """Apply --scale, --locate and --ignore, with `image` as the reference frame."""
    optics = Correction(replace(camera, part=UNSET, ignore_mask=UNSET))
    if request.scale:
        length_mm, span = request.scale
        if len(span) == 4:
            length_px = math.dist(*optics.map_from_frame(np.reshape(span, (2, 2))))
        else:
            length_px = span[0] if span else measure_square_px(views, request.board, optics)
        camera = replace(camera, mm_per_px=float(f"{length_mm / length_px:.6g}"))
        width_mm = camera.effective_region.width * length_mm / length_px
        report.append(f"Scale: {camera.mm_per_px} mm a pixel; the view is {width_mm:.4g} mm wide.")
    if request.locate:
        camera = replace(camera, part=(part := measure_part(image, request.part_box, optics)))
        report.append(f"Part: {part.window.width}×{part.window.height} pixels will be inspected.")
    if request.ignore:
        camera = replace(camera, ignore_mask=encode_ignore_mask(request.ignore, camera))
    return camera


def _correct_samples(
    frames: Iterable[Image], correction: Correction, report: list[str]
) -> list[Image]:
    """Return the corrected `frames` in which the part is located."""
    images, errors = [], []
    for frame in frames:
        try:
            images.append(correction.apply(frame))
        except FrameError as error:
            errors.append(error)
    if not images:
        raise errors[0]
    if correction.camera.part:
        report.append(
            f"Located a whole part in {len(images)} of {len(images) + len(errors)} frames."
        )
    return images


def _read_directory(directory: Path, camera: CameraFile) -> Iterator[Image]:
    return _require_matching(sample_frames(open_source(str(directory))), camera)


def _require_matching(frames: Iterable[tuple[Frame, Image]], camera: CameraFile) -> Iterator[Image]:
    for frame, image in frames:
        try:
            require_match(image, camera)
        except FrameError as error:
            raise UserError(f"{frame.source}: {error}") from error
        yield image
