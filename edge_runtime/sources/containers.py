"""Detects a truncated video file from the sizes that its container declares.

OpenCV's frame count cannot: it is estimated from the duration of the longest track.
"""

from collections.abc import Callable
from pathlib import Path

HEADER_BYTES = 16
TS_SYNC_BYTE = 0x47

SizeParser = Callable[[bytes], int | None]
"""Maps an element's header to the offset of the next element, or to None for a trailer."""


def check_truncated(path: Path) -> bool | None:
    """Return whether the file ends inside an element, or None for an unknown container."""
    file_size = path.stat().st_size
    with path.open("rb") as file:
        header = file.read(1024)
        for packet_size, sync_offset in [(188, 0), (192, 4)]:  # MPEG-TS and M2TS.
            if set(header[sync_offset::packet_size]) == {TS_SYNC_BYTE}:
                return file_size % packet_size > 0
        if (parse_size := _select_parser(header)) is None:
            return None
        offset = 0
        while offset < file_size and (size := parse_size(header[:HEADER_BYTES])):
            offset = file.seek(min(offset + size, file_size + 1))
            header = file.read(HEADER_BYTES)
        return offset > file_size


def _select_parser(header: bytes) -> SizeParser | None:
    if header.startswith(b"RIFF"):
        return _parse_avi_size
    if header.startswith(b"\x1a\x45\xdf\xa3"):
        return _parse_matroska_size
    return _parse_mp4_size if header[4:8] in (b"ftyp", b"moov", b"mdat", b"wide") else None


def _parse_avi_size(header: bytes) -> int | None:
    size = int.from_bytes(header[4:8], "little")
    if header[:4] in (b"RIFF", b"LIST") and size in (0, 2**32 - 1):
        return 12  # The writer never filled in the size: check the children instead.
    return 8 + size + size % 2 if header[:4].isalnum() else None


def _parse_mp4_size(header: bytes) -> int | None:
    size = int.from_bytes(header[:4], "big")
    if header[4:8] not in (b"ftyp", b"moov", b"mdat", b"moof") and size > 2**24:
        return None
    return int.from_bytes(header[8:16], "big") if size == 1 else size


def _parse_matroska_size(header: bytes) -> int | None:
    id_length = 9 - header[0].bit_length()
    if id_length > 4:
        return None
    size_length = 9 - header.ljust(HEADER_BYTES, b"\xff")[id_length].bit_length()
    unknown_size = 2 ** (7 * size_length) - 1
    size = int.from_bytes(header[id_length : id_length + size_length], "big") & unknown_size
    return int(id_length + size_length + (0 if size == unknown_size else size))
