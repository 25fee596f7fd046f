"""Writing CSV tables in which no text can run as a spreadsheet's formula."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from edge_runtime.common.files import write_atomically

CELL_START = r"(^|[;\t\r\n])"
"""In many countries a spreadsheet divides cells at semicolons, whatever the quotes say."""
FORMULA = r'(?=[ "]*[=+\-@\t\r])'
CHUNK_LENGTH = 65_536


def escape_formula(text: str) -> str:
    return re.sub(CELL_START + FORMULA, r"\1'", text)


def unescape_formula(text: str) -> str:
    return re.sub(f"{CELL_START}'{FORMULA}", r"\1", text)


def encode_table_chunks(
    header: Sequence[str], rows: Iterable[Sequence[object]], delimiter: str = ","
) -> Iterator[bytes]:
    """Yield the table in chunks, as UTF-8 with the BOM that spreadsheets require."""
    encode = codecs.getincrementalencoder("utf-8-sig")("backslashreplace").encode
    text = io.StringIO()
    for row in chain([header], rows):
        csv.writer(text, delimiter=delimiter).writerow(
            escape_formula(cell) if isinstance(cell, str) else cell for cell in row
        )
        if text.tell() >= CHUNK_LENGTH:
            yield encode(text.getvalue())
            text = io.StringIO()
    yield encode(text.getvalue())


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    write_atomically(path, b"".join(encode_table_chunks(header, rows)))
