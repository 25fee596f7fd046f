"""Importing COCO's JSON: boxes, polygons and run lengths."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec

from edge_runtime.common.files import read_limited
from edge_runtime.datasets.annotation import Annotation
from edge_runtime.datasets.file_index import (
    MAX_ANNOTATION_BYTES,
    SUBSETS,
    FileIndex,
    read_text,
    translate_errors,
)
from edge_runtime.datasets.masks import Polygon, Region, RunLength, Shape, Size

Count = Annotated[int, msgspec.Meta(ge=0)]


class _Image(msgspec.Struct):
    id: int | str
    file_name: str
    height: Count | None = None
    width: Count | None = None


class _Category(msgspec.Struct):
    id: int | str
    name: str


class _RunLength(msgspec.Struct):
    counts: str | tuple[Count, ...]
    size: tuple[Count, Count]


class _Object(msgspec.Struct):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, ...] | None = None
    segmentation: list[tuple[float, ...]] | _RunLength | None = None


class _Document(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Object]
    categories: list[_Category]


def read_coco(index: FileIndex, sources: Sequence[Path] = ()) -> list[Annotation]:
    """Read `sources`, or else every COCO file in the index."""
    if not (sources := sources or list(filter(is_coco_file, index.select_files(".json")))):
        return []
    regions: dict[Path, list[Region]] = {}
    subsets: dict[Path, str] = {}
    for source in sources:
        words = re.findall("[a-z]+", source.stem.casefold())
        subset = next((SUBSETS[w] for w in words if w in SUBSETS), index.get_subset(source))
        with translate_errors(source, "COCO"):
            for image, image_regions in _read_document(source):
                path = index.find_image(image.file_name, source, subset)
                regions.setdefault(path, []).extend(image_regions)
                if subset:
                    subsets[path] = subset
    return index.create_annotations(regions, subsets)


def is_coco_file(path: Path) -> bool:
    """Search for keys, so that a truncated file is reported and not skipped."""
    content = read_limited(path, MAX_ANNOTATION_BYTES)
    return b'"category_id"' in content or (b'"images"' in content and b'"file_name"' in content)


def _read_document(source: Path) -> list[tuple[_Image, list[Region]]]:
    document = msgspec.json.decode(read_text(source), type=_Document, strict=False)
    names = {str(category.id): category.name for category in document.categories}
    images = {str(image.id): (image, list[Region]()) for image in document.images}
    if len(images) < len(document.images) or len(names) < len(document.categories):
        raise ValueError("two images or two categories have the same id")
    for item in document.annotations:
        if str(item.image_id) not in images or str(item.category_id) not in names:
            raise ValueError(
                f"an annotation has image_id {item.image_id} and category_id {item.category_id}, "
                "and one of them is not defined"
            )
        image, regions = images[str(item.image_id)]
        canvas = (image.height, image.width) if image.height and image.width else None
        name = names[str(item.category_id)]
        regions += [Region(name, shape, source) for shape in _get_shapes(item, canvas)]
    return list(images.values())


def _get_shapes(item: _Object, canvas: Size | None) -> list[Shape | None]:
    if isinstance(item.segmentation, _RunLength):
        return [RunLength(item.segmentation.counts, item.segmentation.size)]
    if polygons := [points for points in item.segmentation or () if len(points) >= 6]:
        return [Polygon(points, canvas) for points in polygons]
    if not item.bbox:
        return [None]
    x, y, width, height = item.bbox
    return [Polygon.from_box((x, y, x + width, y + height), canvas)]
