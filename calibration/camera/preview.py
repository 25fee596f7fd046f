"""A before-and-after image of what a camera file does."""

from collections.abc import Sequence

import cv2
import msgspec
import numpy as np

from edge_runtime.camera.correction import CorrectedFrame, Correction
from edge_runtime.common.images import Image
from edge_runtime.errors import FrameError
from edge_runtime.model.input_spec import resize_image

PANEL_WIDTH, PANEL_HEIGHT, CAPTION_HEIGHT, GAP = 640, 480, 30, 8
BACKGROUND_BGR, TEXT_BGR = (255, 255, 255), (30, 30, 30)
REGION_BGR, PART_BGR, IGNORED_BGR = (0, 140, 255), (0, 200, 0), (255, 0, 255)


def draw_preview(frames: Sequence[tuple[str, Image]], correction: Correction) -> Image:
    """One row for each named raw frame: with the region and the part outlined, and corrected."""
    camera, rows = correction.camera, []
    for name, frame in frames:
        try:
            corrected = correction.correct_frame(frame)
        except FrameError:  # A blank sheet or a chessboard shows no part.
            corrected = CorrectedFrame(correction.correct_optics(frame))
        before, after = (_to_bgr(image, camera.bits) for image in (frame, corrected.image))
        thickness = 1 + max(frame.shape) // 400
        if region := camera.region:
            cv2.rectangle(before, msgspec.structs.astuple(region), REGION_BGR, thickness)
        if corrected.pose:
            outline = correction.get_outline(corrected.pose).round().astype(np.int32)
            cv2.polylines(before, [outline], True, PART_BGR, thickness)
        if corrected.correction and correction.ignored is not None:
            ignored = correction.ignored > 0
            after[ignored] = after[ignored] // 2 + np.array(IGNORED_BGR) // 2
        panels = _draw_panel(before, f"{name}: before"), _draw_panel(after, f"{name}: after")
        rows.append(np.hstack(panels))
    return np.vstack(rows)


def _to_bgr(image: Image, bits: int) -> Image:
    image = cv2.convertScaleAbs(image, alpha=255 / (2**bits - 1))
    return image if image.ndim == 3 else cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)


def _draw_panel(image: Image, title: str) -> Image:
    height, width = image.shape[:2]
    scale = min(PANEL_HEIGHT / height, PANEL_WIDTH / width)
    resized = resize_image(image, max(1, int(scale * height)), max(1, int(scale * width)))
    panel = np.full(
        (CAPTION_HEIGHT + PANEL_HEIGHT + GAP, PANEL_WIDTH + 2 * GAP, 3), BACKGROUND_BGR, np.uint8
    )
    panel[CAPTION_HEIGHT : CAPTION_HEIGHT + resized.shape[0], GAP : GAP + resized.shape[1]] = (
        resized
    )
    text = f"{title}, {width} x {height}"
    cv2.putText(
        panel,
        text,
        (GAP, CAPTION_HEIGHT - 9),
        cv2.FONT_HERSHEY_SIMPLEX,
        0.6,
        TEXT_BGR,
        1,
        cv2.LINE_AA,
    )
    return panel
