"""Importing images that lie beside their masks, such as KolektorSDD2's NAME.png and NAME_GT.png."""

import re
from pathlib import Path

from edge_runtime.datasets.annotation import Annotation
from edge_runtime.datasets.file_index import FileIndex, translate_errors
from edge_runtime.datasets.mask_images import decode_mask_image
from edge_runtime.datasets.masks import MaskFile, Region

MASK_MARKER = re.compile(r"_(gt|mask)\b", re.IGNORECASE)
DEFECT_LABEL = "defect"


def read_mask_pairs(index: FileIndex) -> list[Annotation]:
    """An image with an empty mask is good. Directories other than subsets would be classes."""
    directories = {
        path.parent.relative_to(index.root).as_posix().casefold() for path in index.images
    }
    mask_paths = {
        (path.parent, MASK_MARKER.sub("", path.stem)): path
        for path in index.images
        if MASK_MARKER.search(path.stem)
    }
    if not mask_paths or not directories <= {".", "train", "val", "test"}:
        return []
    index.images = [path for path in index.images if not MASK_MARKER.search(path.stem)]
    regions: dict[Path, list[Region]] = {}
    for path in index.images:
        if mask_path := mask_paths.get((path.parent, path.stem)):
            region = Region(DEFECT_LABEL, MaskFile(mask_path), mask_path)
            with translate_errors(mask_path, "mask"):
                regions[path] = [region] if decode_mask_image(mask_path).any() else []
    return index.create_annotations(regions, {})
