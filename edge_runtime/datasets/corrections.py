"""Applying tables of trusted labels, also to a copy of the data set that they were made on."""

import filecmp
import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from edge_runtime.common.names import normalize_name
from edge_runtime.datasets.annotation import Annotation, is_good_name
from edge_runtime.datasets.label_table import read_label_table

log = logging.getLogger(__name__)


def apply_corrections(
    annotations: list[Annotation], tables: Sequence[Path], directory: Path
) -> tuple[list[Annotation], set[Path]]:
    """Return the corrected annotations, and the images whose label is now trusted.

    An image's rows in the last table that has any replace its labels, and those of identical
    files. It is trusted if those rows agree, or if each marks its own defects.
    """
    by_path = _group_by_path(annotations)
    by_size: dict[int, list[Path]] = {}
    for path in by_path if tables else ():
        by_size.setdefault(path.stat().st_size, []).append(path)
    original_count, trusted = len(by_path), set[Path]()
    for table in tables:
        rows = read_label_table(table, directory)
        for source, corrections in _group_by_path(row for row in rows if row.label).items():
            candidates = by_size.setdefault(source.stat().st_size, [])
            copies = [p for p in candidates if p == source or filecmp.cmp(p, source, shallow=False)]
            if not copies:
                candidates.append(source)
            labels = {normalize_name(correction.label) for correction in corrections}
            is_trusted = len(labels) == 1 or all(correction.mask for correction in corrections)
            for path in copies or [source]:
                by_path[path] = _replace_labels(by_path.get(path, []), corrections, path)
                (trusted.add if is_trusted else trusted.discard)(path)
    if added_count := len(by_path) - original_count:
        log.info("The corrections add %d images that are not in %s.", added_count, directory)
    return [annotation for rows in by_path.values() for annotation in rows], trusted


def _replace_labels(
    originals: list[Annotation], corrections: list[Annotation], path: Path
) -> list[Annotation]:
    """Keep the image's group and subset, and its regions unless the corrections have their own."""
    group = next((row.group for row in originals + corrections if row.group), "")
    subset = next((row.subset for row in originals if row.subset), "")
    has_masks = any(correction.mask for correction in corrections)
    regions = [] if has_masks else [region for row in originals for region in row.mask]
    return [
        Annotation(
            path,
            row.label,
            group,
            subset,
            ()
            if is_good_name(row.label)
            else row.mask or tuple(replace(r, label=row.label) for r in regions),
        )
        for row in corrections
    ]


def _group_by_path(annotations: Iterable[Annotation]) -> dict[Path, list[Annotation]]:
    groups: dict[Path, list[Annotation]] = {}
    for annotation in annotations:
        groups.setdefault(annotation.path, []).append(annotation)
    return groups
