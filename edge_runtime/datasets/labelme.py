"""Importing LabelMe's JSON files, one for each image."""

import math
from itertools import chain
from pathlib import Path

import msgspec

from edge_runtime.common.files import read_limited
from edge_runtime.datasets.annotation import Annotation, is_good_name
from edge_runtime.datasets.file_index import (
    MAX_ANNOTATION_BYTES,
    FileIndex,
    read_text,
    translate_errors,
)
from edge_runtime.datasets.masks import Bitmap, Polygon, Region, Shape, Size

CIRCLE_VERTEX_COUNT = 64


class _Shape(msgspec.Struct):
    label: str
    points: list[tuple[float, float]]
    shape_type: str | None = None
    mask: bytes | None = None


class _Document(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str = ""
    image_height: int | None = None
    image_width: int | None = None
    flags: dict[str, bool] | None = None


def read_labelme(index: FileIndex) -> list[Annotation]:
    regions: dict[Path, list[Region]] = {}
    for path in index.select_files(".json"):
        if b'"shapes"' not in read_limited(path, MAX_ANNOTATION_BYTES):
            continue
        with translate_errors(path, "LabelMe"):
            document = msgspec.json.decode(read_text(path), type=_Document)
            height, width = document.image_height, document.image_width
            canvas = (height, width) if height and width else None
            shapes = [Region(s.label, _convert_shape(s, canvas), path) for s in document.shapes]
            flags = [Region(name, None, path) for name, on in (document.flags or {}).items() if on]
            # Beside drawn defects, flags are notes; otherwise they classify the whole image.
            has_defects = not all(is_good_name(region.label) for region in shapes)
            image = index.find_image_by_stem(path, document.image_path)
            regions.setdefault(image, []).extend(shapes if has_defects else shapes + flags)
    return index.create_annotations(regions, {}) if regions else []


def _convert_shape(shape: _Shape, canvas: Size | None) -> Shape:
    points = shape.points
    if not points:
        raise ValueError(f"a {shape.label!r} shape has no points")
    if shape.shape_type == "mask" and shape.mask:
        return Bitmap(shape.mask, int(points[0][0]), int(points[0][1]))
    if shape.shape_type in ("rectangle", "mask") and len(points) == 2:
        return Polygon.from_box((*points[0], *points[1]), canvas)
    if shape.shape_type == "circle":
        (x, y), rim = points
        radius = math.dist((x, y), rim)
        angles = (math.tau * step / CIRCLE_VERTEX_COUNT for step in range(CIRCLE_VERTEX_COUNT))
        points = [(x + radius * math.cos(a), y + radius * math.sin(a)) for a in angles]
    elif shape.shape_type in ("line", "linestrip", "point") or len(points) < 3:
        points = [*points, *reversed(points), points[0]]  # No area, so its outline is drawn.
    return Polygon(tuple(chain.from_iterable(points)), canvas)
