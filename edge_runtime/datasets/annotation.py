"""What every importer returns: one label of one image, with the regions that show it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from edge_runtime.common.names import normalize_name
from edge_runtime.datasets.masks import Mask, Region
from edge_runtime.errors import UserError

NO_DEFECT = "\0no defect"
"""The label of an image that its format declares free of objects. It becomes the good class."""
UNANNOTATED = "\0unannotated"
"""The label of an image that the annotation files do not mention."""


@dataclass(frozen=True, slots=True)
class Annotation:
    path: Path
    label: str
    """Empty for an image that is to be trained on without a label."""
    group: str = ""
    subset: str = ""
    """`val` or `test`; empty for training."""
    mask: Mask = ()


def is_good_name(name: str) -> bool:
    return normalize_name(name) in ("good", "ok")


def annotate_regions(path: Path, regions: Iterable[Region], subset: str) -> list[Annotation]:
    """Return one annotation for each class among an image's regions.

    A region of the good class outlines the part, so it is no defect and gets no mask.
    """
    masks: dict[str, list[Region]] = {}
    label = NO_DEFECT
    for region in regions:
        if not region.label.strip():
            raise UserError(f"An annotation of {path} has no class name. Give it one.")
        if is_good_name(region.label):
            label = region.label
        else:
            masks.setdefault(region.label, []).append(region)
    # Roboflow names the augmented copies of one photo NAME.rf.HASH.jpg.
    match = re.fullmatch(r"(.+)\.rf\.\w+", path.stem)
    group = match[1] if match else ""
    return [
        Annotation(path, name, group, subset, tuple(r for r in mask if r.shape))
        for name, mask in (masks or {label: []}).items()
    ]


def format_list(lines: Sequence[object], max_count: int = 20) -> str:
    text = "".join(f"\n  {line}" for line in lines[:max_count])
    return text + (f"\n  and {len(lines) - max_count} more" if len(lines) > max_count else "")


def find_class(classes: Sequence[str], name: str, origin: str) -> int:
    keys = [normalize_name(class_name) for class_name in classes]
    if normalize_name(name) not in keys:
        raise UserError(f"{origin} names the class {name!r}; the classes are {', '.join(classes)}.")
    return keys.index(normalize_name(name))
