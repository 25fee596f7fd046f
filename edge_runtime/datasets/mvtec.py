"""Importing MVTec AD's layout: class directories, with ground_truth/CLASS/NAME_mask.png."""

import logging
from dataclasses import replace
from pathlib import Path

from edge_runtime.common.names import normalize_name
from edge_runtime.datasets.annotation import Annotation, is_good_name
from edge_runtime.datasets.class_directories import read_class_directories
from edge_runtime.datasets.file_index import FileIndex
from edge_runtime.datasets.masks import MaskFile, Region

log = logging.getLogger(__name__)


def read_mvtec(index: FileIndex) -> list[Annotation]:
    depth = len(index.root.parts)
    mask_paths = [path for path in index.images if path.parts[depth].casefold() == "ground_truth"]
    if not mask_paths or not any(path.name.casefold() == "train" for path in index.root.iterdir()):
        return []
    index.images = [path for path in index.images if path.parts[depth].casefold() != "ground_truth"]
    masks: dict[tuple[str, str], list[Path]] = {}
    for path in mask_paths:
        label, name, *_ = *path.parts[depth + 1 :], ""
        # MVTec LOCO has a directory of masks for each image.
        masks.setdefault(_create_key(label, Path(name).stem.removesuffix("_mask")), []).append(path)

    annotations = read_class_directories(index)
    # File names repeat between subsets, and the ground truth is that of test/.
    for row in sorted(range(len(annotations)), key=lambda row: annotations[row].subset != "test"):
        label, stem = annotations[row].label, annotations[row].path.stem
        paths = masks.pop(_create_key(label, stem), [])
        if not is_good_name(label):
            mask = tuple(Region(label, MaskFile(path), path) for path in paths)
            annotations[row] = replace(annotations[row], mask=mask)
    if masks:
        example = next(iter(masks.values()))[0]
        log.warning("%d masks match no image and are left out, such as %s.", len(masks), example)
    return annotations


def _create_key(label: str, stem: str) -> tuple[str, str]:
    return normalize_name(label), normalize_name(stem)
