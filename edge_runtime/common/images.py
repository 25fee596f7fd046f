"""Finding, reading and encoding images: the one reader that training, export and the line share."""

import os
import re
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edge_runtime.common.limits import MAX_FILE_BYTES, MAX_PIXELS
from edge_runtime.errors import FrameError, UserError

Image = NDArray[Any]
"""uint8 or uint16 pixels, (H, W) grey or (H, W, 3) in OpenCV's BGR order."""

SUFFIXES = frozenset(
    {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm"}
)
TOO_MANY_PIXELS = f"more than the limit of {MAX_PIXELS:,} pixels; scale it down"
TIFF_SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
NETPBM_HEADER = re.compile(rb"P[56](?:(?:\s|#.*\n)+(\d{1,9})){3}")
"""Matches a binary PGM or PPM header. The group is its last number, the level of white."""
JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
"""Matches the end-of-image marker and every marker that a segment length follows."""


def get_natural_sort_key(text: str) -> tuple[list[str | int], str]:
    """Sort key under which `part2` comes before `part10`."""
    tokens = re.split(r"(\d+)", text.casefold())
    return [int(token) if i % 2 else token for i, token in enumerate(tokens)], text


def is_hidden(name: str) -> bool:
    """Return whether `name` is metadata of an operating system or a file server."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def find_images(directory: Path) -> list[Path]:
    """Return the image files in and below `directory`, in natural order."""

    def raise_error(error: OSError) -> None:
        raise error

    paths: list[Path] = []
    broken_links: list[str] = []
    for parent, subdirectories, names in os.walk(directory, onerror=raise_error, followlinks=True):
        if Path(parent).is_symlink() and any(map(Path(parent).samefile, Path(parent).parents)):
            subdirectories.clear()  # A link to an ancestor would list the same images endlessly.
            continue
        subdirectories[:] = [name for name in subdirectories if not is_hidden(name)]
        for path in (Path(parent, name) for name in names if not is_hidden(name)):
            if path.suffix.lower() in SUFFIXES:
                paths.append(path)
            elif not path.exists():
                broken_links.append(f"{format_path(path)} -> {format_path(path.readlink())}")
    if broken_links:
        raise UserError(
            f"Broken symbolic links, which may be image directories: {', '.join(broken_links[:5])}."
            " Mount or restore their targets, or delete the links."
        )
    return sorted(paths, key=lambda path: get_natural_sort_key(str(path)))


def format_path(path: Path | str) -> str:
    """A path as valid Unicode, even where the file system holds bytes that are not."""
    return os.fsencode(path).decode(errors="backslashreplace")


def read_image(path: Path | str) -> Image:
    """Read a file at its own bit depth, rotated by its EXIF orientation, without alpha."""
    try:
        with Path(path).open("rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise _create_read_error(
                    path, f"larger than the limit of {MAX_FILE_BYTES >> 20} MB"
                )
            content = file.read()
    except OSError as error:
        raise _create_read_error(path, str(error.strerror)) from error
    return _decode_image(content, path)


def _decode_image(content: bytes, path: Path | str) -> Image:
    image = _decode_with_tifffile(content, path) if content.startswith(TIFF_SIGNATURES) else None
    if image is None:
        image = _decode_with_opencv(content, path)
    if image.shape[0] * image.shape[1] > MAX_PIXELS:
        raise _create_read_error(path, TOO_MANY_PIXELS)
    if image.dtype not in (np.uint8, np.uint16):
        raise _create_read_error(path, f"{image.dtype} pixels; save it with 8 or 16 bits, unsigned")
    return image


def _decode_with_tifffile(content: bytes, path: Path | str) -> Image | None:
    from edge_runtime.common.tiff import decode_tiff

    try:
        return decode_tiff(content)
    except Exception as error:  # A corrupt tag or strip can raise any type.
        raise _create_read_error(path, f"cannot decode the TIFF: {error}") from error


def _has_jpeg_end_marker(content: bytes) -> bool:
    """Follow the segments, so that no thumbnail or trailer is taken for the image's own data."""
    offset = 0
    while marker := JPEG_MARKER.search(content, offset):
        if marker[0] == b"\xff\xd9":
            return True
        offset = marker.end() + int.from_bytes(content[marker.end() : marker.end() + 2], "big")
    return False


def _decode_with_opencv(content: bytes, path: Path | str) -> Image:
    # Older OpenCV fills a truncated JPEG with grey, which could hide the defect.
    if content[:2] == b"\xff\xd8" and not _has_jpeg_end_marker(content):
        raise _create_read_error(path, "the JPEG is truncated")
    is_bmp = content[:2] == b"BM"
    # Left to choose, OpenCV takes a colour palette behind the 12-byte BMP header for grey.
    is_os2_bmp = is_bmp and content[14:15] == b"\x0c"
    # OpenCV 4.8 misreads these, so training and the line would see different pixels.
    if is_bmp and not is_os2_bmp and content[30:34] == b"\x02\0\0\0":
        raise _create_read_error(path, "a BMP with 4-bit run-length coding; save it as PNG")
    flags = cv2.IMREAD_ANYDEPTH | (cv2.IMREAD_COLOR if is_os2_bmp else cv2.IMREAD_ANYCOLOR)
    try:
        image = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    except cv2.error as error:
        # The commands give OpenCV the limit, so that it rejects the file before allocating.
        if "CV_IO_MAX_IMAGE_PIXELS" in str(error):
            raise _create_read_error(path, TOO_MANY_PIXELS) from error
        image = None
    if image is None:
        raise _create_read_error(path, "corrupt, or not an image format that OpenCV reads")
    if (header := NETPBM_HEADER.match(content[:4096])) and 0 < int(header[1]) < 255:
        return cv2.convertScaleAbs(image, alpha=255 / int(header[1]))  # OpenCV scales only ASCII.
    return image


def encode_image(image: Image, suffix: str, *parameters: int) -> bytes:
    is_encoded, content = cv2.imencode(suffix, image, parameters)
    if not is_encoded:
        raise ValueError(f"OpenCV cannot write {image.dtype} {image.shape} as {suffix}")
    return bytes(content.data)


def _create_read_error(path: Path | str, cause: str) -> FrameError:
    return FrameError("unreadable", f"{format_path(path)}: {cause}")
