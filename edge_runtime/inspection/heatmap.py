"""Where in an image the model sees a defect: the heatmap, its strongest region, the overlay."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from edge_runtime.common.images import Image
from edge_runtime.inspection.verdicts import Observation, create_fault
from edge_runtime.model.input_spec import resize_image
from edge_runtime.protocol.messages import Box, Defect, Finding

Heatmap = NDArray[np.float32]
"""For each cell (h, w) of an image, the log odds that it shows a defect."""

REGION_FRACTION = 0.5
"""The strongest region is what touches the peak and has at least this fraction of its height."""
TINT_BGR = (0, 40, 255)
BOX_BGR = (0, 230, 255)
ZONE_BGR = (255, 200, 0)
MAX_TINT = 0.45
FONT, FONT_SCALE = cv2.FONT_HERSHEY_SIMPLEX, 0.45


class Inspection(NamedTuple):
    finding: Finding
    picture: Image | None = None
    """The frame after the camera's correction, on which `heat` lies."""
    heat: Heatmap | None = None
    """None if the network did not run."""
    reach: tuple[float, float] = (1.0, 1.0)
    """The height and width that `heat` covers, relative to those of `picture`."""
    observation: Observation = Observation()
    """The input of `decide_verdict`."""
    camera_stamp: str | None = None
    """`Correction.stamp` of the correction that `picture` went through."""
    zones: Mapping[str, Image] | None = None
    """The corners (N, 2) of each zone of the defect rules, in the pixels of `picture`."""


def create_fault_inspection(reason: str, image: Image | None = None) -> Inspection:
    return Inspection(create_fault(reason), image, observation=Observation(fault_reason=reason))


def compute_heatmap(
    evidence: NDArray[np.float32], class_indices: Sequence[int], good_index: int | None
) -> Heatmap:
    """Return the highest `evidence` (K, h, w) of `class_indices` minus that of the good class.

    Without a good class, the mean of all classes is subtracted.
    """
    baseline = evidence.mean(0) if good_index is None else evidence[good_index]
    heatmap: Heatmap = evidence[list(class_indices)].max(0) - baseline
    return heatmap


def find_strongest_region(
    heatmap: Heatmap, coverage: tuple[float, float], height: int, width: int
) -> Box:
    """Return the box around the heatmap's peak, in the pixels of an image of this size."""
    lowest, peak, _, seed = cv2.minMaxLoc(heatmap)
    drop = (1 - REGION_FRACTION) * (peak if peak > 0 else (peak - lowest) / 2)
    flags = 8 | cv2.FLOODFILL_FIXED_RANGE
    x, y, columns, rows = cv2.floodFill(heatmap.copy(), None, seed, (0,), (drop,), (0,), flags)[3]
    cell_height = coverage[0] * height / heatmap.shape[0]
    cell_width = coverage[1] * width / heatmap.shape[1]
    left, top = min(round(x * cell_width), width - 1), min(round(y * cell_height), height - 1)
    right = min(max(round((x + columns) * cell_width), left + 1), width)
    bottom = min(max(round((y + rows) * cell_height), top + 1), height)
    return left, top, right - left, bottom - top


def overlay(inspection: Inspection, longest: int = 1024) -> Image:
    """Draw heatmap, zones and defects on the image: 8-bit BGR, at most `longest` pixels a side."""
    finding, image, heatmap, coverage = inspection[:4]
    if image is None:
        raise ValueError("inspection.picture is None, so there is nothing to draw on.")
    zoom = min(1, longest / max(image.shape[:2]))
    height, width = (max(1, round(side * zoom)) for side in image.shape[:2])
    drawing = resize_image(image, height, width)
    if drawing.dtype != np.uint8:
        drawing = cv2.convertScaleAbs(drawing, alpha=255 / max(1, int(drawing.max())))
    if drawing.ndim == 2:
        drawing = cv2.cvtColor(drawing, cv2.COLOR_GRAY2BGR)
    if heatmap is None:
        return drawing
    alpha = np.clip(heatmap / max(float(heatmap.max()), 4), 0, 1) ** 2 * np.float32(MAX_TINT)
    alpha = resize_image(alpha, round(height * coverage[0]), round(width * coverage[1]))
    alpha = alpha[:height, :width]
    drawing = cv2.blendLinear(drawing, np.full_like(drawing, TINT_BGR), 1 - alpha, alpha)
    thickness = max(1, round(max(height, width) / 400))
    captions = []
    for name, corners in (inspection.zones or {}).items():
        points = (corners * zoom).round().astype(np.int32)
        cv2.polylines(drawing, [points], True, ZONE_BGR, thickness)
        captions.append((name, points[points.sum(1).argmin()].tolist(), ZONE_BGR))
    for defect in finding.defects or []:
        box = [round(value * zoom) for value in defect.image_box or defect.box]
        pad = 2 * thickness if defect.length_px else 0  # Keeps a small defect visible.
        left, top = box[0] - pad, box[1] - pad
        size = (max(1, side + 2 * pad) for side in box[2:])
        cv2.rectangle(drawing, (left, top, *size), BOX_BGR, thickness)
        if defect.length_px:
            captions.append((_format_size(defect), [left, top], BOX_BGR))
    _draw_captions(drawing, captions)
    return drawing


def _format_size(defect: Defect) -> str:
    return f"{defect.length_mm:.3g} mm" if defect.length_mm else f"{defect.length_px:.0f} px"


def _draw_captions(
    drawing: Image, captions: Sequence[tuple[str, list[int], Sequence[int]]]
) -> None:
    """Write each text above its corner, inside the drawing, unless an earlier one is there."""
    occupied = np.zeros(drawing.shape[:2], bool)
    for text, (left, top), color in captions:
        (width, height), descent = cv2.getTextSize(text, FONT, FONT_SCALE, 1)
        x, y = max(0, min(left, drawing.shape[1] - width)), max(height, top - descent - 1)
        area = np.s_[y - height : y + descent, x : x + width]
        if not occupied[area].any():
            occupied[area] = True
            drawing[area] //= 2
            cv2.putText(drawing, text, (x, y), FONT, FONT_SCALE, color, 1, cv2.LINE_AA)
