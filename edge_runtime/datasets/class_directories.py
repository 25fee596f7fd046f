"""Importing a directory for each class, directly or under train/, val/ and test/."""

import logging
from pathlib import Path

from edge_runtime.common.images import SUFFIXES, format_path, is_hidden
from edge_runtime.datasets.annotation import Annotation
from edge_runtime.datasets.file_index import (
    SUBSETS,
    FileIndex,
    is_output_directory,
    normalize_path,
)
from edge_runtime.errors import UserError

log = logging.getLogger(__name__)

EXPORT_DIRECTORIES = {"annotations", "images", "imagesets", "jpegimages", "labels", "masks"}
"""These names alone mean an export whose annotations are missing, and not classes."""


def read_class_directories(index: FileIndex) -> list[Annotation]:
    parents = {index.root: ""}
    directories = list_subdirectories(index.root)
    if any(directory.name.casefold() == "train" for directory in directories):
        names = {directory: directory.name.casefold() for directory in directories}
        parents = {directory: SUBSETS[name] for directory, name in names.items() if name in SUBSETS}
    images: dict[Path, list[Path]] = {}
    for parent in parents:
        class_directories = list_subdirectories(parent)
        if {directory.name.casefold() for directory in class_directories} <= EXPORT_DIRECTORIES:
            raise UserError(
                f"{parent} has no class directories or readable annotation files. Put the images "
                "of each class in a directory named after it, or give a table with the columns "
                "path and label. docs/data.md lists the formats."
            )
        images |= {directory: [] for directory in class_directories}
    depth = len(next(iter(images)).parts)
    ignored: list[Path] = []
    for path in index.images:
        images.get(Path(*path.parts[:depth]), ignored).append(path)
    if ignored:
        log.warning(
            "%d images are in no class directory and are left out, such as %s.",
            len(ignored),
            format_path(ignored[0]),
        )
    for directory, paths in images.items():
        if not paths and not parents[directory.parent]:
            raise UserError(
                f"The class {directory.name!r} is empty: {directory} holds no images "
                f"({', '.join(sorted(SUFFIXES))}). Add some, or remove the directory."
            )
    return [
        Annotation(normalize_path(path), format_path(directory.name), "", parents[directory.parent])
        for directory, paths in images.items()
        for path in paths
    ]


def list_subdirectories(root: Path) -> list[Path]:
    directories = (path for path in root.iterdir() if path.is_dir() and not is_hidden(path.name))
    return sorted(directory for directory in directories if not is_output_directory(directory))
