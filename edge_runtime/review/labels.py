"""`edge-ctl labels`: the reviewed images, their labels and masks as a self-contained directory."""

import csv
import filecmp
import logging
import shutil
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np

from edge_runtime.common.csv_tables import unescape_formula, write_table
from edge_runtime.common.files import compute_digest, write_atomically
from edge_runtime.common.images import encode_image, read_image
from edge_runtime.errors import UserError
from edge_runtime.protocol.messages import Box
from edge_runtime.review.decisions import DATABASE_FILE, Decision, Decisions, get_image_name

log = logging.getLogger(__name__)

TABLE_FILE, IMAGE_DIRECTORY, MASK_DIRECTORY = "labels.csv", "images", "box-masks"
HEADER = (
    *("path", "label", "group", "mask"),
    *("station", "seq", "captured_at", "model_label", "reviewed_at", "reviewed_by"),
)
ADDED_COLUMNS = {"mask", "reviewed_by"}
"""Absent from the tables of earlier releases."""

Row = dict[str, str]


def write_labels(
    state_directory: Path,
    output_directory: Path,
    stations: Collection[str] = (),
    product: str | None = None,
    group_by: str | None = None,
    camera: str | None = None,
) -> Path:
    """Write the table, images and masks into `output_directory`, and return the table's path."""
    if not (state_directory / DATABASE_FILE).exists():
        raise UserError(
            f"{state_directory} holds no decisions. Review images in `edge-ctl screen`, and give "
            "this command the same --state."
        )
    table = output_directory / TABLE_FILE
    previous_rows = _read_previous_rows(table) if table.exists() else {}
    rows: list[Row] = []
    with Decisions(state_directory) as decisions:
        labelled = [decision for decision in decisions.get_effective() if decision.label]
        selected = _select_decisions(labelled, stations, product, camera)
        if group_by and not any(group_by in (d.result.context or {}) for d in selected):
            raise UserError(f"No reviewed image has {group_by!r} in its context. Check --group-by.")
        for decision in selected:
            image_path = decisions.get_image_path(decision.result)
            _copy_image(image_path, output_directory / IMAGE_DIRECTORY)
            row = _format_row(decision, group_by, previous_rows)
            for label, boxes in _group_boxes(decision):
                mask = _write_mask(image_path, boxes, output_directory) if boxes else row["mask"]
                rows.append(row | {"label": label, "mask": mask})
    write_table(table, HEADER, ([row[column] for column in HEADER] for row in rows))
    label_counts = Counter(decision.label for decision in selected).most_common()
    log.info("Wrote %s: %s.", table, ", ".join(f"{n} {label}" for label, n in label_counts))
    return table


def _select_decisions(
    decisions: list[Decision], stations: Collection[str], product: str | None, camera: str | None
) -> list[Decision]:
    """One table trains one model, so stations, products and cameras are never mixed by default."""
    if not decisions:
        raise UserError("No image has been given a class yet. Review some in `edge-ctl screen`.")
    names = sorted({decision.result.station for decision in decisions})
    if set(stations) - set(names) or (not stations and len(names) > 1):
        raise UserError(
            f"There are reviewed images from {', '.join(names)}. Give --station for each of "
            "these that the model is for."
        )
    decisions = [d for d in decisions if not stations or d.result.station in stations]
    products = [decision.result.product or "" for decision in decisions]
    decisions = _filter_decisions(decisions, products, "product", product)
    cameras = [decision.result.camera or "" for decision in decisions]
    return _filter_decisions(decisions, cameras, "camera", camera)


def _filter_decisions(
    decisions: list[Decision], values: list[str], option: str, requested: str | None
) -> list[Decision]:
    choices = sorted(set(values))
    if len(choices) > 1 if requested is None else requested not in choices:
        raise UserError(
            f"The reviewed images are of the {option}s {', '.join(map(repr, choices))}. "
            f"Choose one with --{option}."
        )
    return [d for d, value in zip(decisions, values, strict=True) if requested in (None, value)]


def _read_previous_rows(table: Path) -> dict[str, Row]:
    """Return the rows of an earlier export by path, so that its groups and masks are kept."""
    with table.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        reader = csv.DictReader(file, restval="")
        if {*ADDED_COLUMNS, *(reader.fieldnames or ())} != set(HEADER):
            raise UserError(f"{table} is not a table that this command wrote. Give another --out.")
        return {row["path"]: row for row in reader}


def _format_row(decision: Decision, group_by: str | None, previous_rows: dict[str, Row]) -> Row:
    result = decision.result
    path = f"{IMAGE_DIRECTORY}/{get_image_name(result)}"
    group, mask = (
        unescape_formula(previous_rows.get(path, {}).get(column, ""))
        for column in ("group", "mask")
    )
    if group_by:
        group = str((result.context or {}).get(group_by, ""))
    return {
        "path": path,
        "group": group or result.serial or "",
        "mask": "" if mask.startswith(f"{MASK_DIRECTORY}/") else mask,
        "station": result.station,
        "seq": str(result.seq),
        "captured_at": result.captured_at.isoformat(),
        "model_label": result.label or "",
        "reviewed_at": decision.decided_at.isoformat(),
        "reviewed_by": decision.reviewer or "",
    }


def _group_boxes(decision: Decision) -> Iterator[tuple[str, list[Box]]]:
    """Yield each class with its boxes, starting with the part's class, which may have none."""
    for label in dict.fromkeys([decision.label or "", *(box.label for box in decision.boxes)]):
        yield label, [box.box for box in decision.boxes if box.label == label]


def _write_mask(image_path: Path, boxes: list[Box], output_directory: Path) -> str:
    """Write a mask named by its content, and return its path relative to `output_directory`."""
    mask = np.zeros(read_image(image_path).shape[:2], np.uint8)
    for x, y, width, height in boxes:
        mask[y : y + height, x : x + width] = 255
    content = encode_image(mask, ".png")
    relative_path = f"{MASK_DIRECTORY}/{image_path.stem}-{compute_digest(content)}.png"
    if not (path := output_directory / relative_path).exists():
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, content)
    return relative_path


def _copy_image(image_path: Path, directory: Path) -> None:
    """An unchanged file is not rewritten, so that the trainer's cache stays valid."""
    if not image_path.is_file():
        raise UserError(f"{image_path} is missing. Restore it, or review that image again.")
    directory.mkdir(parents=True, exist_ok=True)
    target = directory / image_path.name
    if not (target.exists() and filecmp.cmp(image_path, target)):
        shutil.copy2(image_path, target)
