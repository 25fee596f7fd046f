"""Reading the cells of an Excel workbook as text."""

import warnings
from contextlib import closing
from pathlib import Path

from edge_runtime.errors import UserError

MAX_COLUMNS = 256


def read_sheets(path: Path) -> dict[str, list[list[str]]]:
    """Return the rows of each sheet by its name. A formula gives its last computed value."""
    import openpyxl

    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They concern styles and extensions.
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as workbook:
                sheets = {}
                for sheet in workbook.worksheets:
                    sheet.reset_dimensions()  # Some writers store a wrong size.
                    rows = sheet.iter_rows(values_only=True)
                    cells = [[_format_cell(value) for value in row[:MAX_COLUMNS]] for row in rows]
                    sheets[sheet.title] = cells
    except Exception as error:  # openpyxl passes on whatever its ZIP and XML readers raise.
        raise UserError(f"{path} is not a valid .xlsx file ({error}). Save it again.") from error
    return sheets


def _format_cell(value: object) -> str:
    is_whole = isinstance(value, float) and value.is_integer()
    return "" if value is None else f"{value:.0f}" if is_whole else str(value)
