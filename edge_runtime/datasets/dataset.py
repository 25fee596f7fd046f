"""A data set: one row for each image, with the labels that it was given."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from edge_runtime.common.images import format_path, get_natural_sort_key
from edge_runtime.common.names import normalize_name
from edge_runtime.datasets.annotation import (
    NO_DEFECT,
    UNANNOTATED,
    Annotation,
    find_class,
    format_list,
    is_good_name,
)
from edge_runtime.datasets.class_directories import EXPORT_DIRECTORIES
from edge_runtime.datasets.corrections import apply_corrections
from edge_runtime.datasets.file_index import SUBSETS
from edge_runtime.datasets.masks import Flags, Mask
from edge_runtime.datasets.registry import read_annotations
from edge_runtime.errors import UserError

log = logging.getLogger(__name__)

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Unannotated = Literal["good", "skip", "unlabelled"]
MAX_IMAGES = 500_000
MAX_CLASSES = 200


@dataclass(frozen=True)
class Dataset:
    paths: list[Path]
    classes: list[str]
    label_counts: Floats
    """(N, K) how often each image was given each label."""
    groups: list[str]
    subsets: list[str]
    trusted: Flags
    masks: list[Mask | None]
    directory: Path = Path()
    """The directory that a correction's relative path may start from."""

    def select_rows(self, rows: Ints) -> "Dataset":
        return replace(
            self,
            paths=[self.paths[row] for row in rows],
            label_counts=self.label_counts[rows],
            groups=[self.groups[row] for row in rows],
            subsets=[self.subsets[row] for row in rows],
            trusted=self.trusted[rows],
            masks=[self.masks[row] for row in rows],
        )


def load_dataset(
    data: Path,
    corrections: Sequence[Path] = (),
    good: str | None = None,
    unannotated: Unannotated | None = None,
) -> Dataset:
    """Read a data set in any format of `registry.IMPORTERS`.

    A correction replaces every other label of its image, and adds the image if `data` lacks it.
    `good` is the class of the images that the format declares free of defects, and `unannotated`
    says what to do with those that it does not mention.
    """
    format_name, annotations = read_annotations(data)
    if len({annotation.subset for annotation in annotations}) == 1:  # One subset is no split.
        annotations = [replace(annotation, subset="") for annotation in annotations]
    directory = (data if data.is_dir() else data.parent).resolve()
    annotations, trusted = apply_corrections(annotations, corrections, directory)
    annotations = _resolve_implicit_labels(annotations, data, good, unannotated)
    dataset = replace(_create_dataset(annotations, trusted, data), directory=directory)
    counts = zip(dataset.classes, np.count_nonzero(dataset.label_counts, axis=0), strict=True)
    log.info(
        "Read %d images from %s, as %s: %s; %d with masks.",
        *(len(dataset.paths), format_path(data), format_name),
        ", ".join(f"{count} {name}" for name, count in counts) or "no labels",
        sum(map(bool, dataset.masks)),
    )
    return dataset


def load_labelled(
    data: Path, classes: Sequence[str], allow_unknown: bool = False, good: str | None = None
) -> Dataset:
    """Return the labelled images of `data`, of its test subset if it has one, in `classes`.

    With `allow_unknown`, other classes follow `classes` in the result.
    """
    dataset = load_dataset(data, good=good or next(filter(is_good_name, classes), None))
    is_selected = dataset.label_counts.any(1)
    if "test" in dataset.subsets:
        log.info("Using only the images under test/.")
        is_selected &= np.array(dataset.subsets) == "test"
    if not is_selected.any():
        raise UserError(f"{data} has no labelled image.")
    dataset = dataset.select_rows(np.flatnonzero(is_selected))
    used_columns = np.flatnonzero(dataset.label_counts.any(0))
    names = [dataset.classes[column] for column in used_columns]
    if allow_unknown:
        known_keys = set(map(normalize_name, classes))
        classes = [*classes, *(name for name in names if normalize_name(name) not in known_keys)]
    columns = [find_class(classes, name, str(data)) for name in names]
    label_counts = dataset.label_counts[:, used_columns] @ np.eye(len(classes))[columns]
    return replace(dataset, classes=list(classes), label_counts=label_counts)


def get_given_labels(label_counts: Floats, good: int | None = None) -> Ints:
    """Return each image's most frequent label, or -1 for none. The good class loses ties."""
    penalty = 0.5 * (np.arange(label_counts.shape[1]) == good)
    return np.where(label_counts.any(1), (label_counts - penalty).argmax(1), -1)


def _resolve_implicit_labels(
    annotations: list[Annotation], data: Path, good: str | None, unannotated: Unannotated | None
) -> list[Annotation]:
    labels = dict.fromkeys(annotation.label for annotation in annotations)
    good = good or next(filter(is_good_name, labels), "good")
    classes = {normalize_name(label): label for label in labels} | {"good": good, "ok": good}
    # Beside a directory of good images, every directory is a class.
    directories = {annotation.path.parent for annotation in annotations}
    class_parents = {path.parent for path in directories if is_good_name(path.name)}
    for path in directories:
        if path.parent in class_parents and path.name.casefold() not in {
            *SUBSETS,
            *EXPORT_DIRECTORIES,
        }:
            classes.setdefault(normalize_name(path.name), format_path(path.name))
    defaults = {
        NO_DEFECT: good,
        UNANNOTATED: {"good": good, "unlabelled": ""}.get(unannotated or ""),
    }
    resolved, unresolved = [], []
    for annotation in annotations:
        label: str | None = annotation.label
        if label in defaults:  # In a directory named after a class, the user has said which.
            label = classes.get(normalize_name(annotation.path.parent.name), defaults[label])
        if label is None:
            unresolved.append(format_path(annotation.path))
        else:
            resolved.append(
                annotation if label == annotation.label else replace(annotation, label=label)
            )
    if unresolved and unannotated is None:
        raise UserError(
            f"{len(unresolved)} images in {data} have no annotation, so they may be good or just "
            "not labelled yet. Move the good ones into a directory named good, or run "
            "`trainer convert DATA --out DIR --unannotated good` (or skip, or unlabelled) and "
            f"give DIR.{format_list(unresolved, 5)}"
        )
    if unresolved:
        log.warning("%d images have no annotation and are left out.", len(unresolved))
    return resolved


def _create_dataset(annotations: list[Annotation], trusted: set[Path], data: Path) -> Dataset:
    paths = sorted({row.path for row in annotations}, key=lambda p: get_natural_sort_key(str(p)))
    classes = _get_class_names([annotation.label for annotation in annotations if annotation.label])
    if len(paths) > MAX_IMAGES or len(classes) > MAX_CLASSES:
        raise UserError(
            f"{data} has {len(paths)} images in {len(classes)} classes; the limits are "
            f"{MAX_IMAGES} and {MAX_CLASSES}. Check the labels, or train on a sample."
        )
    rows = {path: row for row, path in enumerate(paths)}
    columns = {normalize_name(name): column for column, name in enumerate(classes)}
    label_counts = np.zeros((len(paths), len(classes)))
    groups, subsets = [""] * len(paths), [""] * len(paths)
    masks: list[Mask | None] = [None] * len(paths)
    for annotation in annotations:
        row, group = rows[annotation.path], normalize_name(annotation.group)
        if group and groups[row] not in ("", group):
            raise UserError(f"{annotation.path} is in two groups, {groups[row]} and {group}.")
        groups[row], subsets[row] = groups[row] or group, subsets[row] or annotation.subset
        masks[row] = (masks[row] or ()) + annotation.mask or None
        if annotation.label:
            label_counts[row, columns[normalize_name(annotation.label)]] += 1
    is_trusted = np.array([path in trusted for path in paths], bool)
    return Dataset(paths, classes, label_counts, groups, subsets, is_trusted, masks)


def _get_class_names(labels: list[str]) -> list[str]:
    """Return each class once, in its most frequent spelling, in natural order."""
    spellings: dict[str, str] = {}
    for label, _ in Counter(labels).most_common():
        if any(unicodedata.category(character) == "Cc" for character in label):
            raise UserError(f"The label {label!r} holds a control character. Remove it.")
        spellings.setdefault(normalize_name(label), unicodedata.normalize("NFC", label.strip()))
    return sorted(spellings.values(), key=get_natural_sort_key)
