"""What the class names mean: which is good, their PLC codes and their grades."""

import re
from collections.abc import Sequence

from edge_runtime.common.names import normalize_name
from edge_runtime.datasets.annotation import find_class
from edge_runtime.datasets.dataset import Dataset
from edge_runtime.errors import UserError
from edge_runtime.inspection.verdicts import is_empty_class
from edge_runtime.model.model_file import ClassInfo


def find_good(classes: Sequence[str], requested: str | None) -> int | None:
    if requested is not None:
        if is_empty_class(requested):
            raise UserError(f"{requested!r} is the bare conveyor, and cannot be the good class.")
        return find_class(classes, requested, "--good")
    matches = [
        index for index, name in enumerate(classes) if normalize_name(name) in ("good", "ok")
    ]
    if len(matches) > 1:
        raise UserError("There is a class `good` and a class `ok`. Name the right one with --good.")
    return matches[0] if matches else None


def check_classes(dataset: Dataset, good: str | None) -> None:
    """Require two classes, or the good class alone, each with a labelled image."""
    names = dataset.classes
    if not names:
        raise UserError("The data has no labels. Put the images in a directory for each class.")
    if len(names) == 1 and find_good(names, good) is None:
        raise UserError(
            f"The data has only the class {names[0]!r}. Add another class, or name it with "
            "--good to train on good parts alone."
        )
    for name, count in zip(names, dataset.label_counts.sum(0), strict=True):
        if not count:
            raise UserError(f"The class {name!r} has no readable image. Add some, or remove it.")


def find_grades(classes: Sequence[str], order: Sequence[str]) -> list[float | None]:
    """Grades from 1 upwards in `order`, or else the number in each name. `empty` has none."""
    graded = [name for name in classes if not is_empty_class(name)]
    if order:
        grades = {classes[find_class(classes, n, "--order")]: i + 1.0 for i, n in enumerate(order)}
    else:
        numbers = {name: re.findall(r"(?:^-)?\d+(?:[.,]\d+)?", name) for name in graded}
        grades = {n: float(f[0].replace(",", ".")) for n, f in numbers.items() if len(f) == 1}
    if len({grades[name] for name in graded if name in grades}) < len(graded):
        raise UserError(
            f"Cannot tell the order of {', '.join(graded)}. Give each name a number of its own, "
            "or list them all, lowest first: --order light,medium,severe."
        )
    return [grades.get(name) for name in classes]


def match_spelling(classes: Sequence[str], previous: Sequence[ClassInfo]) -> list[str]:
    """A station identifies a class by its exact name, so the previous model's spelling stays."""
    spellings = {normalize_name(info.name): info.name for info in previous}
    return [spellings.get(normalize_name(name), name) for name in classes]


def describe_classes(
    classes: Sequence[str], ordinal: bool, order: Sequence[str], previous: Sequence[ClassInfo] = ()
) -> list[ClassInfo]:
    """Classes of the `previous` model keep their PLC codes, and new ones follow its highest."""
    grades = find_grades(classes, order) if ordinal or order else [None] * len(classes)
    codes = {normalize_name(info.name): info.code for info in previous}
    for name in classes:
        codes.setdefault(normalize_name(name), max(codes.values(), default=0) + 1)
    return [ClassInfo(n, codes[normalize_name(n)], g) for n, g in zip(classes, grades, strict=True)]
