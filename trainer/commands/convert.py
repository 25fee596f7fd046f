"""`trainer convert`: a data set in any format as labels.csv with mask images."""

import logging
import os
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image

from edge_runtime.common.csv_tables import write_table
from edge_runtime.common.images import encode_image, read_image
from edge_runtime.common.thread_map import map_in_threads
from edge_runtime.datasets.dataset import Dataset, Unannotated, load_dataset
from edge_runtime.datasets.masks import read_mask, select_regions
from edge_runtime.errors import UserError
from trainer.output.progress import track_progress
from trainer.output.workspace import stage_output

log = logging.getLogger(__name__)

TABLE_FILE, MASK_DIRECTORY = "labels.csv", "masks"
COLUMNS = "path", "label", "group", "mask", "subset"


def convert(data: Path | str, out: Path | str, unannotated: Unannotated | None = None) -> Path:
    """Write the table and its masks into `out`, and return the table's path. No image is copied."""
    output_directory = Path(out).resolve()
    for name in (TABLE_FILE, MASK_DIRECTORY):
        if (output_directory / name).exists():
            raise UserError(f"{Path(out, name)} exists and may hold edits. Give another --out.")
    if output_directory.is_relative_to(Path(data).resolve()):
        raise UserError(f"--out {out} is inside {data}, which would then hold the masks as images.")
    dataset = load_dataset(Path(data), unannotated=unannotated)
    column_count = len(COLUMNS) if any(dataset.subsets) else len(COLUMNS) - 1
    with stage_output(output_directory) as staging:
        (staging / MASK_DIRECTORY).mkdir()
        rows = range(len(dataset.paths))
        converted = map_in_threads(lambda row: _convert_image(dataset, row, staging), rows)
        table = [
            cells[:column_count]
            for image_rows in track_progress(converted, "Writing masks", len(rows))
            for cells in image_rows
        ]
        write_table(staging / TABLE_FILE, COLUMNS[:column_count], table)
    log.info("Wrote %s.", Path(out, TABLE_FILE))
    return Path(out, TABLE_FILE)


def _convert_image(dataset: Dataset, row: int, staging: Path) -> list[list[str]]:
    """Write one mask for each class of the image, and return one table row for each label."""
    path, counts = dataset.paths[row], dataset.label_counts[row]
    relative_path = Path(os.path.relpath(path, staging.parent)).as_posix()
    labels = {dataset.classes[column]: int(counts[column]) for column in np.flatnonzero(counts)}
    size = _read_image_size(path) if dataset.masks[row] else (0, 0)
    table = []
    for number, (label, count) in enumerate((labels or {"": 1}).items(), 1):
        mask_path = ""
        if regions := select_regions(dataset.masks[row] or (), label):
            mask_path = f"{MASK_DIRECTORY}/{row + 1}-{path.stem[:60]}-{number}.png"
            pixels = read_mask(regions, size).view(np.uint8)
            content = encode_image(pixels, ".png", cv2.IMWRITE_PNG_BILEVEL, 1)
            (staging / mask_path).write_bytes(content)
        cells = [
            relative_path,
            label,
            dataset.groups[row],
            mask_path,
            dataset.subsets[row] or "train",
        ]
        table += [cells] * count
    return table


def _read_image_size(path: Path) -> tuple[int, ...]:
    """Return the height and width, from the header alone where that is certain to be right."""
    try:
        with Image.open(path) as image:
            # Pillow decodes a PNG to find EXIF data that follows the pixels.
            if Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1) == 1:
                return image.height, image.width
    except (OSError, ValueError, Image.DecompressionBombError):
        pass
    return read_image(path).shape[:2]
