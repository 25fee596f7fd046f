"""Importing Pascal VOC: XML boxes and index masks. LabelMe 3's XML has the same outline."""

from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np
from defusedxml import ElementTree

from edge_runtime.common.files import read_limited
from edge_runtime.datasets.annotation import Annotation
from edge_runtime.datasets.file_index import (
    MAX_ANNOTATION_BYTES,
    SUBSETS,
    FileIndex,
    read_text,
    translate_errors,
)
from edge_runtime.datasets.mask_images import (
    IGNORE_COLOUR,
    IGNORE_INDEX,
    pack_colours,
    read_mask_pixels,
)
from edge_runtime.datasets.masks import MaskFile, Polygon, Region, Shape, Size

CLASS_MASKS = "segmentationclass"
MASK_DIRECTORIES = CLASS_MASKS, "segmentationobject", "segmentationclassvisualization", "masks"
NAME_FILES = "labelmap.txt", "class_names.txt", "labels.txt", "classes.txt"


def read_voc(index: FileIndex) -> list[Annotation]:
    def get_directory_names(path: Path) -> set[str]:
        return {part.casefold() for part in path.parent.relative_to(index.root).parts}

    contents = {
        path: read_limited(path, MAX_ANNOTATION_BYTES) for path in index.select_files(".xml")
    }
    contents = {path: content for path, content in contents.items() if b"<annotation" in content}
    mask_paths = [path for path in index.images if CLASS_MASKS in get_directory_names(path)]
    if not contents and not mask_paths:
        return []
    index.images = [p for p in index.images if get_directory_names(p).isdisjoint(MASK_DIRECTORIES)]
    regions: dict[Path, list[Region]] = {}
    for path, content in contents.items():
        with translate_errors(path, "Pascal VOC"):
            root = ElementTree.fromstring(content)
            if root.tag != "annotation":
                raise ValueError(f"its root element is <{root.tag}>, not <annotation>")
            image = index.find_image_by_stem(path, root.findtext("filename", "").strip())
            regions.setdefault(image, []).extend(_read_objects(root, path))
    names = _read_class_names(index) if mask_paths else {}
    for path in mask_paths:
        image = index.find_image_by_stem(path)
        with translate_errors(path, "Pascal VOC mask"):
            regions[image] = _refine_boxes(regions.get(image, []), path, names)
    return index.create_annotations(regions, _read_image_sets(index))


def _read_objects(root: Element, source: Path) -> list[Region]:
    height = root.findtext("size/height") or root.findtext("imagesize/nrows") or "0"
    width = root.findtext("size/width") or root.findtext("imagesize/ncols") or "0"
    size = int(float(height)), int(float(width))
    return [
        Region(
            item.findtext("name", "").strip(),
            _read_shape(item, size if min(size) > 0 else None),
            source,
        )
        for item in root.findall("object")
        if item.findtext("deleted", "").strip() != "1"
    ]


def _read_shape(item: Element, canvas: Size | None) -> Shape | None:
    # LabelMe nests <x> and <y> in <pt>; Roboflow writes <x1>, <y1> and so on.
    nodes = [node for node in item.iterfind("polygon//*") if node.tag[0] in "xy"]
    if len(coordinates := tuple(float(node.text or "") for node in nodes)) >= 6:
        return Polygon(coordinates, canvas)
    if (box := item.find("bndbox")) is None and (box := item.find("segm/box")) is None:
        return None
    texts = [box.findtext(tag, "").strip() for tag in ("xmin", "ymin", "xmax", "ymax")]
    left, top, right, bottom = map(float, texts)
    # The specification counts pixels from 1, inclusively. CVAT writes decimals that count from 0.
    offset = 1 if all(text.isdecimal() for text in texts) else 0
    return Polygon.from_box((left - offset, top - offset, right, bottom), canvas)


def _read_class_names(index: FileIndex) -> dict[int, str]:
    """Return the class of each mask value, by index and by packed colour."""
    path = next((path for name in NAME_FILES for path in index.files if path.name == name), None)
    if path is None:
        return {}
    lines = [line.strip() for line in read_text(path).splitlines()]
    lines = [line for line in lines if line and not line.startswith("#") and line != "__ignore__"]
    entries = [line.split(":") if path.name == "labelmap.txt" else [line] for line in lines]
    if entries and entries[0][0].strip("_").casefold() != "background":
        entries = [["background"], *(e for e in entries if e[0].casefold() != "background")]
    names = {value: entry[0] for value, entry in enumerate(entries)}
    with translate_errors(path, "label map"):
        for name, *fields in entries:
            if fields and fields[0]:
                names.setdefault(int(pack_colours(np.array(fields[0].split(","), int))), name)
    return names


def _refine_boxes(boxes: list[Region], path: Path, names: dict[int, str]) -> list[Region]:
    """Return the mask's regions, and the boxes of the classes that the mask lacks."""
    values = set(np.unique(read_mask_pixels(path)).tolist()) - {0}
    if values - {IGNORE_INDEX, IGNORE_COLOUR}:
        values -= {IGNORE_INDEX, IGNORE_COLOUR} - names.keys()
    box_labels = {box.label for box in boxes}
    regions = []
    for value in sorted(values):
        if value in names:
            label = names[value]
        elif len(box_labels) == 1:
            [label] = box_labels
        elif not names and not box_labels:
            label = f"class {value}"
        else:
            raise ValueError(f"the value {value} has no class name in a labelmap.txt")
        if label.strip("_").casefold() != "background":
            regions.append(Region(label, MaskFile(path, value), path))
    mask_labels = {region.label for region in regions}
    return regions + [box for box in boxes if box.label not in mask_labels]


def _read_image_sets(index: FileIndex) -> dict[Path, str]:
    subsets = {
        line.strip().rpartition("/")[2]: SUBSETS[path.stem.casefold()]
        for path in index.select_files(".txt")
        if path.parent.parent.name == "ImageSets" and path.stem.casefold() in SUBSETS
        for line in read_text(path).splitlines()
    }
    return {image: subsets[image.stem] for image in index.images if image.stem in subsets}
