"""Recognising a data set's format. A new format is one importer and one line in IMPORTERS."""

from collections.abc import Callable
from pathlib import Path

from edge_runtime.datasets.annotation import UNANNOTATED, Annotation
from edge_runtime.datasets.class_directories import list_subdirectories, read_class_directories
from edge_runtime.datasets.coco import is_coco_file, read_coco
from edge_runtime.datasets.file_index import FileIndex
from edge_runtime.datasets.label_table import read_label_table
from edge_runtime.datasets.labelme import read_labelme
from edge_runtime.datasets.mask_pairs import read_mask_pairs
from edge_runtime.datasets.mvtec import read_mvtec
from edge_runtime.datasets.voc import read_voc
from edge_runtime.datasets.yolo import read_yolo
from edge_runtime.errors import UserError

LABEL_TABLES = "labels.csv", "labels.xlsx"


def _read_table_directory(index: FileIndex) -> list[Annotation]:
    """The layout that `trainer convert` and `edge-ctl labels` write."""
    tables = [path for name in LABEL_TABLES if (path := index.root / name).is_file()]
    has_no_classes = {path.name for path in list_subdirectories(index.root)} <= {"images", "masks"}
    return read_label_table(tables[0]) if tables and has_no_classes else []


IMPORTERS: dict[str, Callable[[FileIndex], list[Annotation]]] = {
    "a table": _read_table_directory,
    "MVTec AD": read_mvtec,
    "COCO": read_coco,
    "YOLO": read_yolo,
    "Pascal VOC": read_voc,
    "LabelMe": read_labelme,
    "images beside their masks": read_mask_pairs,
    "class directories": read_class_directories,
}
"""Tried in order. An importer returns no annotations for a directory that is not of its format."""


def read_annotations(data: Path) -> tuple[str, list[Annotation]]:
    """Return the name of the format, and the annotations."""
    data = data.absolute()
    if data.is_dir():
        index = FileIndex(data)
        for name, read in IMPORTERS.items():
            if annotations := read(index):
                return name, annotations
        raise UserError(f"{data} has no images in a format that docs/data.md lists.")
    if not data.exists():
        raise UserError(f"{data} does not exist. Give a data set's directory, or a table.")
    if data.suffix.lower() in (".yaml", ".yml"):
        return "YOLO", read_yolo(FileIndex(data.parent), data)
    if data.suffix.lower() != ".json":
        return "a table", read_label_table(data)
    if not is_coco_file(data):
        raise UserError(f"{data} is not a COCO file in UTF-8. For LabelMe, give the directory.")
    is_nested = data.parent.name.casefold() == "annotations"
    annotations = read_coco(FileIndex(data.parents[is_nested]), [data])
    # One file was chosen, so the other images are not part of the data set.
    return "COCO", [annotation for annotation in annotations if annotation.label != UNANNOTATED]
