"""Importing a table of labels, CSV or .xlsx, however a spreadsheet has saved it."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from edge_runtime.common.csv_tables import unescape_formula
from edge_runtime.common.files import read_limited
from edge_runtime.common.images import SUFFIXES
from edge_runtime.common.names import normalize_name
from edge_runtime.datasets.annotation import Annotation, format_list
from edge_runtime.datasets.file_index import MAX_ANNOTATION_BYTES, SUBSETS
from edge_runtime.datasets.masks import MaskFile, Region
from edge_runtime.datasets.table_paths import locate_files
from edge_runtime.datasets.xlsx import read_sheets
from edge_runtime.errors import UserError

SYNONYMS = {
    "path": "(image|img|file|photo|picture)?(file)?(name|path)?(?<!^name)",
    "label": "(defect|image)?(label|class|category|defect)(name|type|label)?",
    "group": "groupid",
    "mask": "mask(file)?(name|path)?",
    "subset": "subset",
}
"""Other headers of each column, without spaces and punctuation. The column's own name wins."""
DELIMITERS = ",;\t|"
MAX_HEADER_LINE = 30

Rows = Iterator[tuple[int, list[str]]]
"""Line numbers and cells."""


def read_label_table(table: Path, data_directory: Path | None = None) -> list[Annotation]:
    """Return an annotation for each row. Paths are relative to the table or `data_directory`."""
    is_workbook = table.suffix.lower() in (".xlsx", ".xlsm")
    rows = list(_parse_rows(table, _read_workbook(table) if is_workbook else _read_csv(table)))
    if not rows:
        raise UserError(f"{table} has no rows under its header.")
    roots = [table.absolute().parent, table.resolve().parent, *filter(None, [data_directory])]
    references = (row.get(column, "") for _, row in rows for column in ("path", "mask"))
    files = locate_files(references, list(dict.fromkeys(roots)))
    annotations, missing = [], []
    for line, row in rows:
        label, mask_path = row["label"], files.get(row.get("mask", ""))
        subset = SUBSETS.get(normalize_name(row.get("subset", "")), "")
        if row["path"] not in files:
            missing.append(f"line {line}: {row['path'] or 'no path'}")
        elif row.get("mask") and not mask_path:
            missing.append(f"line {line}: the mask {row['mask']}")
        else:
            mask = (Region(label, MaskFile(mask_path), mask_path),) if mask_path else ()
            annotations.append(
                Annotation(files[row["path"]], label, row.get("group", ""), subset, mask)
            )
    if missing:
        raise UserError(
            f"{table} names files that do not exist. Paths are absolute, or relative to the "
            f"table's directory.{format_list(missing)}"
        )
    return annotations


def _read_csv(table: Path) -> Rows:
    """Yield the header row and those below it."""
    try:
        text = read_limited(table, MAX_ANNOTATION_BYTES).decode("utf-8-sig")
        lines = io.StringIO(text, newline=None).readlines()
        candidates = [
            (
                start,
                delimiter,
                next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []),
            )
            for start, line in enumerate(lines[:MAX_HEADER_LINE])
            for delimiter in DELIMITERS
        ]
        header = next((candidate for candidate in candidates if _is_header(candidate[2])), None)
        if header is None:
            raise _create_header_error(table, (cells for *_, cells in candidates))
        start, delimiter, _ = header
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
        for cells in reader:
            yield start + reader.line_num, cells
    except UnicodeDecodeError as error:
        raise UserError(f'{table} is not UTF-8 text. Save it as "CSV UTF-8" or .xlsx.') from error
    except csv.Error as error:
        raise UserError(f"{table} is not a valid table ({error}). Check its quotes.") from error


def _read_workbook(table: Path) -> Rows:
    sheets = read_sheets(table)
    starts = {
        name: start
        for name, rows in sheets.items()
        for start in islice(
            (n for n, row in enumerate(rows[:MAX_HEADER_LINE]) if _is_header(row)), 1
        )
    }
    if not starts:
        raise _create_header_error(
            table, (r for rows in sheets.values() for r in rows[:MAX_HEADER_LINE])
        )
    if len(starts) > 1:
        raise UserError(f"{table} has labels on the sheets {', '.join(starts)}. Put them on one.")
    [(name, start)] = starts.items()
    return enumerate(sheets[name][start:], start + 1)


def _parse_rows(table: Path, rows: Rows) -> Iterator[tuple[int, dict[str, str]]]:
    header = [normalize_name(cell) for cell in next(rows)[1]]
    columns = _find_columns(header)
    for name, indices in columns.items():
        if len(indices) > 1:
            raise UserError(
                f"{table} has two columns that could be the {name}: "
                f"{' and '.join(repr(header[i]) for i in indices)}. Name only the right one {name}."
            )
    suffixes = "|".join(map(re.escape, SUFFIXES))
    swallowed_row = re.compile(rf"\n.*({suffixes})\s*([{DELIMITERS}]|$)", re.IGNORECASE)
    for line, raw_cells in rows:
        cells = [unescape_formula(cell.strip()) for cell in raw_cells]
        if any(cells[len(header) :]):
            raise UserError(
                f"{table}, line {line}, has more cells than the header. "
                "Put quotes around any text that holds the delimiter."
            )
        if any("\n" in cell and swallowed_row.search(cell) for cell in cells):
            raise UserError(
                f"{table} has a quoted cell that ends on line {line} and holds other rows. "
                "Remove the stray quotes."
            )
        if any(cells) and [normalize_name(cell) for cell in cells] != header:
            cells += [""] * len(header)
            yield line, {name: cells[index] for name, [index] in columns.items()}


def _find_columns(cells: Sequence[str]) -> dict[str, list[int]]:
    """Return the indices of the header cells that could be each column."""
    keys = [re.sub(r"[\W_]", "", normalize_name(cell)) for cell in cells]
    columns = {
        name: [index for index, key in enumerate(keys) if key == name]
        or [index for index, key in enumerate(keys) if key and re.fullmatch(pattern, key)]
        for name, pattern in SYNONYMS.items()
    }
    return {name: indices for name, indices in columns.items() if indices}


def _is_header(cells: Sequence[str]) -> bool:
    return {"path", "label"} <= _find_columns(cells).keys()


def _create_header_error(table: Path, rows: Iterable[Sequence[str]]) -> UserError:
    widest = max(([cell for cell in row if cell] for row in rows), key=len, default=[])
    return UserError(
        f"{table} needs a header row with the columns path and label. Its columns seem to be "
        f"{str(widest)[:200]}: rename the one with the image files to path, and the one with the "
        "classes to label."
    )
