"""The files of a data set's directory, and finding the image that an annotation file names."""

import operator
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import takewhile
from pathlib import Path, PureWindowsPath

import msgspec

from edge_runtime.common.files import read_limited
from edge_runtime.common.images import SUFFIXES, get_natural_sort_key, is_hidden
from edge_runtime.common.names import normalize_name
from edge_runtime.datasets.annotation import (
    UNANNOTATED,
    Annotation,
    annotate_regions,
    format_list,
)
from edge_runtime.datasets.masks import Region
from edge_runtime.errors import UserError

MAX_ANNOTATION_BYTES = 2**30
SUBSETS = {"train": "", "val": "val", "valid": "val", "validation": "val", "test": "test"}


def normalize_path(path: Path) -> Path:
    """Resolve the directory but not the file, whose symlink may point into a cache as DVC's do."""
    return path.parent.resolve() / path.name


def list_files(root: Path) -> list[Path]:
    """Return the visible files below `root`, except those of an earlier `fit` or `audit`."""

    def raise_error(error: OSError) -> None:
        raise error

    paths: list[Path] = []
    for parent, directories, names in os.walk(root, onerror=raise_error, followlinks=True):
        directory = Path(parent)
        is_cycle = directory.is_symlink() and any(map(directory.samefile, directory.parents))
        directories[:] = [name for name in directories if not is_hidden(name) and not is_cycle]
        if not is_cycle and not is_output_directory(directory):
            paths += [directory / name for name in names if not is_hidden(name)]
    if dangling := [f"{path} -> {path.readlink()}" for path in paths if not path.exists()]:
        raise UserError(
            f"{root} has symlinks whose target does not exist. Mount or restore the targets, or "
            f"remove the symlinks.{format_list(dangling)}"
        )
    return sorted(paths, key=lambda path: get_natural_sort_key(str(path)))


def is_output_directory(directory: Path) -> bool:
    """`trainer fit .` and `trainer audit .` leave their results beside the classes."""
    return (directory / "suspects.csv").exists() and not any(
        path.is_dir() or (path.suffix.lower() in SUFFIXES and path.name != "calibration.png")
        for path in directory.iterdir()
    )


def read_text(path: Path) -> str:
    try:
        return read_limited(path, MAX_ANNOTATION_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


@contextmanager
def translate_errors(path: Path, format_name: str) -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, ValueError, SyntaxError, OverflowError, RecursionError) as error:
        raise UserError(
            f"{path} is not a valid {format_name} file: {error}. Correct it, or export it again."
        ) from error


class FileIndex:
    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self.files = list_files(self.root)
        self.images = self.select_files(*SUFFIXES)
        self._references: dict[Path, tuple[Path, str]] = {}

    def select_files(self, *suffixes: str) -> list[Path]:
        return [path for path in self.files if path.suffix.lower() in suffixes]

    def get_subset(self, path: Path) -> str:
        """Read it from a directory such as `valid`, `val2017` or `obj_valid_data`."""
        parts = path.parent.parts[len(self.root.parts) :]
        names = (re.sub(r"^obj_|_data$|\d+$", "", part.casefold()) for part in parts)
        return next((SUBSETS[name] for name in names if name in SUBSETS), "")

    def find_image(self, reference: str, source: Path, subset: str = "") -> Path:
        """Return the image that the annotation file `source` names as `reference`.

        Exports keep paths of the machine that made them, so the longest matching tail decides.
        """
        parts = PureWindowsPath(reference).parts or ("",)
        keys = [normalize_name(part) for part in reversed(parts)]
        candidates = self._images_by_name.get(keys[0])
        if not candidates:
            raise UserError(
                f"{source} names the image {reference!r}, which is not below {self.root}. "
                "Export the images too, and give the directory that holds them all."
            )
        if len(candidates) > 1:
            exact = Path(os.path.normpath(source.parent.joinpath(*parts)))

            def rank_candidate(path: Path) -> tuple[bool, int, bool, int]:
                tail = [normalize_name(part) for part in reversed(path.parts)]
                return (
                    path == exact,
                    _count_common_prefix(tail, keys),
                    self.get_subset(path) == subset,
                    _count_common_prefix(path.parts, source.parts),
                )

            candidates = sorted(candidates, key=rank_candidate, reverse=True)
            if rank_candidate(candidates[0]) == rank_candidate(candidates[1]):
                raise UserError(
                    f"{source} names the image {reference!r}, which could be {candidates[0]} or "
                    f"{candidates[1]}. Give the path below {self.root}."
                )
        first = self._references.setdefault(candidates[0], (source, reference))
        if first[0] == source and first[1] != reference:
            raise UserError(
                f"{source} names {first[1]!r} and {reference!r}, which would both mean "
                f"{candidates[0]}. Copy the missing image."
            )
        return candidates[0]

    def find_image_by_stem(self, source: Path, reference: str = "") -> Path:
        """Return the image of a file that annotates one image, and is usually named after it."""
        if images := self._images_by_stem.get(normalize_name(source.stem)):
            # The reference goes stale when files are renamed; it only chooses among suffixes.
            names = [image.name for image in images]
            name = PureWindowsPath(reference).name
            path = source.relative_to(self.root).with_name(name if name in names else names[0])
            reference = path.as_posix()
        return self.find_image(reference or source.stem, source, self.get_subset(source))

    def create_annotations(
        self, regions: dict[Path, list[Region]], subsets: dict[Path, str]
    ) -> list[Annotation]:
        """Annotate every image: with its regions, or as UNANNOTATED if `regions` lacks it."""
        annotations = []
        for image in self.images:
            path, subset = normalize_path(image), subsets.get(image, self.get_subset(image))
            if image in regions:
                annotations += annotate_regions(path, regions[image], subset)
            else:
                annotations.append(Annotation(path, UNANNOTATED, subset=subset))
        return annotations

    @cached_property
    def _images_by_name(self) -> dict[str, list[Path]]:
        return group_paths((path.name, path) for path in self.images)

    @cached_property
    def _images_by_stem(self) -> dict[str, list[Path]]:
        return group_paths((path.stem, path) for path in self.images)


def group_paths(named_paths: Iterable[tuple[str, Path]]) -> dict[str, list[Path]]:
    groups: dict[str, list[Path]] = {}
    for name, path in named_paths:
        groups.setdefault(normalize_name(name), []).append(path)
    return groups


def _count_common_prefix(first: Iterable[str], second: Iterable[str]) -> int:
    return sum(takewhile(bool, map(operator.eq, first, second)))
