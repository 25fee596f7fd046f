"""Lossless copies of raw images and their masks, corrected as a station corrects frames."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from calibration.camera.capture import require_empty, write_png
from edge_runtime.camera.correction import CorrectedFrame, Correction
from edge_runtime.common.csv_tables import write_table
from edge_runtime.common.images import find_images, format_path, read_image
from edge_runtime.common.thread_map import map_in_threads
from edge_runtime.datasets.dataset import Dataset, load_dataset
from edge_runtime.datasets.masks import read_mask, select_regions
from edge_runtime.datasets.registry import read_annotations
from edge_runtime.errors import FrameError, UserError
from edge_runtime.model.frame_spec import read_camera_stamp

log = logging.getLogger(__name__)


def correct_directory(raw: Path, output_directory: Path, correction: Correction) -> int:
    """Copy the images of `raw`, with a table if it has annotations, and return their count."""
    if output_directory.resolve().is_relative_to(raw.resolve()):
        raise UserError(
            f"{output_directory} is inside {raw}, so training would see both. "
            "Name a directory beside it."
        )
    require_empty(output_directory)
    if _has_annotations(raw):
        dataset = load_dataset(raw)
        count, total = correct_dataset(dataset, output_directory, correction)[1], len(dataset.paths)
    else:
        if not (paths := find_images(raw)):
            raise UserError(f"No images in {raw}. Name the directory of the raw training images.")
        pairs = zip(paths, _name_copies(paths, raw, output_directory), strict=True)
        frames = map_in_threads(lambda pair: _copy_image(*pair, correction), pairs)
        count, total = sum(frame is not None for frame in frames), len(paths)
    if count < total:
        raise UserError(
            f"{total - count} of {total} images were left out, for the reasons above. "
            f"The others are in {output_directory}."
        )
    return count


def correct_dataset(
    dataset: Dataset, output_directory: Path, correction: Correction
) -> tuple[Path, int]:
    """Write `dataset` as labels.csv with corrected images and masks.

    Returns the table's path and the image count, which omits the images that give a fault.
    """
    root = Path(os.path.commonpath([path.parent for path in dataset.paths]))
    copies = _name_copies(dataset.paths, root, output_directory / "images")

    def correct_row(row: int) -> list[list[str]]:
        if (frame := _copy_image(dataset.paths[row], copies[row], correction)) is None:
            return []
        name, table = copies[row].relative_to(output_directory / "images"), []
        votes = {dataset.classes[k]: int(n) for k, n in enumerate(dataset.label_counts[row]) if n}
        for index, (label, count) in enumerate((votes or {"": 1}).items()):
            mask_name = ""
            if regions := select_regions(dataset.masks[row] or (), label):
                size = correction.camera.height, correction.camera.width
                if frame.correction:
                    mask = correction.warp_mask(read_mask(regions, size), frame.pose)
                else:
                    mask = np.where(read_mask(regions, frame.image.shape), 255, 0).astype(np.uint8)
                mask_name = f"masks/{name.with_suffix(f'.{index}.png').as_posix()}"
                write_png(output_directory / mask_name, mask)
            cells = [label, dataset.groups[row], mask_name, dataset.subsets[row]]
            table += [[f"images/{name.as_posix()}", *cells]] * count
        return table

    tables = [rows for rows in map_in_threads(correct_row, range(len(copies))) if rows]
    if not tables:
        raise UserError("No image matches the camera file, for the reasons above.")
    header = ["path", "label", "group", "mask", "subset"][: 5 if any(dataset.subsets) else 4]
    path = output_directory / "labels.csv"
    write_table(path, header, (cells[: len(header)] for rows in tables for cells in rows))
    return path, len(tables)


def _has_annotations(raw: Path) -> bool:
    try:
        return read_annotations(raw)[0] != "class directories"
    except UserError:
        return raw.is_file()


def _name_copies(paths: Sequence[Path], root: Path, output_directory: Path) -> list[Path]:
    """Return where each of `paths` goes, at its position relative to `root`."""
    copies = [output_directory / path.relative_to(root).with_suffix(".png") for path in paths]
    [(copy, count)] = Counter(copies).most_common(1)
    if count > 1:
        raise UserError(f"{count} images would all become {format_path(copy)}. Rename them.")
    return copies


def _copy_image(path: Path, copy: Path, correction: Correction) -> CorrectedFrame | None:
    """Returns None for a fault. The frame has no `correction` if the file had it already."""
    try:
        image = read_image(path)
        is_corrected = correction.stamp and correction.stamp == read_camera_stamp(path)
        frame = CorrectedFrame(image) if is_corrected else correction.correct_frame(image)
    except FrameError as error:
        log.warning("Left out %s. %s", format_path(path), error)
        return None
    write_png(copy, frame.image, correction.stamp)
    return frame
