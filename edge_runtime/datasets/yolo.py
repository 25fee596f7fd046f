"""Importing YOLO's text files, boxes and polygons, in Ultralytics' or Darknet's layout."""

import logging
import os
import re
from pathlib import Path, PureWindowsPath
from typing import Any

import msgspec
import yaml

from edge_runtime.datasets.annotation import Annotation
from edge_runtime.datasets.file_index import SUBSETS, FileIndex, read_text, translate_errors
from edge_runtime.datasets.masks import RELATIVE, Polygon, Region
from edge_runtime.errors import UserError

log = logging.getLogger(__name__)

NAMES_KEY = re.compile(r"^names\s*:", re.MULTILINE)
NAME_FILES = "classes.txt", "obj.names", "classes.names", "_darknet.labels"


class _Config(msgspec.Struct):
    names: list[str] | dict[int, str]
    path: str = ""
    train: str | list[str] = []
    val: str | list[str] = []
    test: str | list[str] = []
    kpt_shape: Any = None


def read_yolo(index: FileIndex, source: Path | None = None) -> list[Annotation]:
    """Read the data set that the YAML file `source` describes, or else the one in the index."""
    configs = [path for path in index.select_files(".yaml", ".yml") if path.parent == index.root]
    configs = (
        [source] if source else [path for path in configs if NAMES_KEY.search(read_text(path))]
    )
    if len(configs) > 1:
        raise UserError(f"Both {configs[0]} and {configs[1]} describe a data set. Give one.")
    subsets: dict[Path, str] = {}
    listed: set[Path] = set()
    if configs:
        with translate_errors(configs[0], "YOLO"):
            config = _read_config(configs[0])
        subsets, listed = _find_subsets(config, index)
        if subsets:
            if ignored := [path for path in index.images if path not in subsets]:
                log.warning(
                    "%d images are in no subset of %s and are left out.", len(ignored), configs[0]
                )
            index.images = list(subsets)
    elif names_file := next((path for path in index.files if path.name in NAME_FILES), None):
        config = _Config([line.strip() for line in read_text(names_file).rstrip().splitlines()])
    else:
        return []
    names = config.names if isinstance(config.names, dict) else dict(enumerate(config.names))
    label_paths = {image: path for image in index.images if (path := _find_label_file(image))}
    if not label_paths and not configs:
        return []
    if not label_paths:
        raise UserError(f"{configs[0]} has no images with label files. Export them too.")
    # A listed image needs no label file, unless its whole directory has lost them.
    labelled_directories = {image.parent for image in label_paths}
    regions: dict[Path, list[Region]] = {p: [] for p in listed if p.parent in labelled_directories}
    for image, path in label_paths.items():
        with translate_errors(path, "YOLO"):
            regions[image] = _read_label_file(path, names, has_keypoints=bool(config.kpt_shape))
    return index.create_annotations(regions, subsets)


def _read_config(path: Path) -> _Config:
    try:
        # BaseLoader keeps the class names `no`, `007` and `null` as text.
        values = yaml.load(read_text(path), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(error) from error
    return msgspec.convert(values, _Config, strict=False)


def _find_subsets(config: _Config, index: FileIndex) -> tuple[dict[Path, str], set[Path]]:
    """Return each image's subset, and the images that a list file names."""
    subsets: dict[Path, str] = {}
    listed: set[Path] = set()
    for key in ("test", "val", "train"):  # `val` often repeats `train`, which then wins.
        entries = getattr(config, key)
        for entry in filter(None, [entries] if isinstance(entries, str) else entries):
            parts = PureWindowsPath(entry).parts
            # Roboflow writes ../train/images, and others the paths of another machine.
            tails = (index.root.joinpath(*parts[start:]) for start in range(len(parts)))
            candidates = [index.root.joinpath(config.path, *parts), *tails]
            path = next((Path(os.path.normpath(c)) for c in candidates if c.exists()), None)
            if path is None:
                if entry not in ("null", "~"):
                    log.warning("The %s subset %s does not exist and is left out.", key, entry)
            elif path.is_dir():
                inside = path.is_relative_to(index.root)
                images = index.images if inside else FileIndex(path).images
                subsets |= {image: SUBSETS[key] for image in images if image.is_relative_to(path)}
            else:
                lines = filter(None, map(str.strip, read_text(path).splitlines()))
                images = [index.find_image(line, path, SUBSETS[key]) for line in lines]
                listed.update(images)
                subsets |= dict.fromkeys(images, SUBSETS[key])
    return subsets, listed


def _find_label_file(image: Path) -> Path | None:
    candidates = [image.with_suffix(".txt")]
    for position, part in enumerate(image.parts[:-1]):
        if part.casefold() in ("images", "jpegimages"):
            path = Path(*image.parts[:position], "labels", *image.parts[position + 1 :])
            candidates.append(path.with_suffix(".txt"))
    return next(filter(Path.is_file, reversed(candidates)), None)


def _read_label_file(path: Path, names: dict[int, str], has_keypoints: bool) -> list[Region]:
    regions = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        class_id, *values = map(float, line.split())
        if class_id not in names:
            raise ValueError(f"line {line_number} has the class {class_id:g}, which has no name")
        if len(values) in (4, 5) or has_keypoints:  # A fifth value is a confidence or track id.
            x, y, width, height = values = values[:4]
            corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
            shape = Polygon.from_box(corners, RELATIVE)
        else:
            shape = Polygon(tuple(values), RELATIVE)
        if len(values) < 4 or len(values) % 2 or not all(-0.5 <= v <= 1.5 for v in values):
            raise ValueError(f"line {line_number} is no box or polygon in fractions from 0 to 1")
        regions.append(Region(names[int(class_id)], shape, path))
    return regions
