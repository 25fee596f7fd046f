"""The CSV download: one row per result, with cells that a spreadsheet reads unchanged."""

import re
import time
from collections.abc import Iterator

import msgspec

from edge_runtime.client import Client, Search
from edge_runtime.common.csv_tables import encode_table_chunks
from edge_runtime.protocol.messages import Result

PAGE_SIZE = 200
COLUMNS = (
    *("captured_at", "station", "seq", "trigger_id", "product", "verdict", "reason", "label"),
    *("code", "confidence", "score", "novelty", "latency_ms", "model", "source", "context"),
    *("probabilities", "serial", "lot", "rule", "defect_score", "defect_count"),
    *("max_length_px", "max_length_mm", "defects", "cameras", "camera_file", "rules"),
)
TEXT_COLUMNS = "station", "product", "label", "source", "serial", "lot", "rule"
NUMBER_LIKE = re.compile(r"[0-9.,][0-9.,:/ -]*([eE][+-]?[0-9]+|%)?")
EXACT_INTEGER = re.compile(r"0|[1-9][0-9]{0,10}")
"""A spreadsheet shows these unchanged. It would rewrite other number-like text, such as 007."""


class _Decimal(float):
    """Never has exactly three decimals, because the other locale would read 1.234 as 1234."""

    separator = "."

    def __repr__(self) -> str:
        text = float.__repr__(self)
        return (text + "0" * bool(re.search(r"\.[0-9]{3}$", text))).replace(".", self.separator)


class _CommaDecimal(_Decimal):
    separator = ","


def encode_results(client: Client, search: Search, decimal_comma: bool) -> Iterator[bytes]:
    """Yield the CSV of every hit, newest first. A decimal comma implies semicolon delimiters."""
    decimal_type = _CommaDecimal if decimal_comma else _Decimal
    rows = (_format_row(result, decimal_type) for result in _iterate_results(client, search))
    return encode_table_chunks(COLUMNS, rows, delimiter=";" if decimal_comma else ",")


def _iterate_results(client: Client, search: Search) -> Iterator[Result]:
    """Sleep as long as each page took, which bounds the load on the station."""
    search = msgspec.structs.replace(search, limit=PAGE_SIZE, cursor=None)
    while True:
        start_time = time.monotonic()
        found = client.search(search)
        time.sleep(time.monotonic() - start_time)
        yield from (hit.result for hit in found.hits)
        if found.cursor is None:
            return
        search.cursor = found.cursor


def _format_row(result: Result, decimal_type: type[_Decimal]) -> list[object]:
    context = {key.lower(): value for key, value in (result.context or {}).items()}
    values = msgspec.to_builtins(result) | {
        "captured_at": result.captured_at.astimezone().isoformat(" ", "milliseconds"),
        "lot": str(context.get("lot", "")),
        "defect_count": len(result.defects),
        "max_length_px": max((d.length_px for d in result.defects if d.length_px), default=None),
        "max_length_mm": max((d.length_mm for d in result.defects if d.length_mm), default=None),
    }
    values |= {column: _escape_number_like(values[column] or "") for column in TEXT_COLUMNS}
    return [_format_cell(values.get(column), decimal_type) for column in COLUMNS]


def _format_cell(value: object, decimal_type: type[_Decimal]) -> object:
    if isinstance(value, dict | list):
        return msgspec.json.encode(value).decode()
    return decimal_type(value) if isinstance(value, float) else value


def _escape_number_like(text: str) -> str:
    is_altered = NUMBER_LIKE.fullmatch(text) and not EXACT_INTEGER.fullmatch(text)
    return f"'{text}" if is_altered else text
