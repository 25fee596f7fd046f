"""Converts the samples of a TIFF file to grey or BGR pixels, as its tags prescribe."""

import io
import logging
import math
import struct
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from edge_runtime.common.limits import MAX_PIXELS

logging.getLogger("tifffile").addHandler(logging.NullHandler())

MAX_SAMPLES_PER_PIXEL = 4
LAST_BASELINE_TAG = 339
FAX_COMPRESSIONS = 2, 3, 4
"""The CCITT codes, whose names differ between releases of tifffile."""
DIRECT_COLOUR_SPACES = PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB


def decode_tiff(content: bytes) -> NDArray[Any] | None:
    """Return the first page, or None for OpenCV to decode 8-bit CMYK, YCbCr, Lab or a fax.

    Raises ValueError, or the codec's own exception, for a file that cannot be read exactly.
    """
    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page = file.pages.first
        if page.imagelength * page.imagewidth * page.imagedepth > MAX_PIXELS:
            raise ValueError(f"more than the limit of {MAX_PIXELS:,} pixels; scale it down")
        if not _is_complete(content, page):
            raise ValueError("the file is truncated")
        if page.compression in FAX_COMPRESSIONS:  # JetPack 6's imagecodecs lacks them.
            return None
        if page.photometric not in (*DIRECT_COLOUR_SPACES, PHOTOMETRIC.PALETTE):
            if page.bitspersample == 8:
                return None
            raise ValueError(f"a {page.bitspersample}-bit TIFF that is not grey or RGB")
        if page.samplesperpixel > MAX_SAMPLES_PER_PIXEL:
            raise ValueError(f"{page.samplesperpixel} channels; save it as grey or RGB")
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        samples = np.moveaxis(planes, 0, -1).reshape(page.imagelength, page.imagewidth, -1)
        if samples.dtype not in (np.bool_, np.uint8, np.uint16):
            return samples  # The caller rejects the type by name.
        pixels = _convert_samples(samples, page)
        return _apply_orientation(pixels, int(page.tags.valueof("Orientation", 1)))


def _is_complete(content: bytes, page: tifffile.TiffPage) -> bool:
    """tifffile would substitute a default for an unreadable tag, and zeros for an absent strip."""
    layout = page.parent.tiff
    (tag_count,) = struct.unpack_from(layout.tagnoformat, content, page.offset)
    entry_format = f"{layout.byteorder}H{layout.tagsize - 2}x"
    entries = memoryview(content)[page.offset + layout.tagnosize :][: tag_count * layout.tagsize]
    codes = [code for (code,) in struct.iter_unpack(entry_format, entries)]
    extents = list(zip(page.dataoffsets, page.databytecounts, strict=True))
    return (
        all(code in page.tags for code in codes if code <= LAST_BASELINE_TAG)
        and len(extents) >= math.prod(page.chunked)
        and all(0 < offset < offset + size <= len(content) for offset, size in extents)
    )


def _convert_samples(samples: NDArray[Any], page: tifffile.TiffPage) -> NDArray[Any]:
    """Map samples (H, W, S) to pixels (H, W) or (H, W, 3) that span the range of their type."""
    if page.photometric == PHOTOMETRIC.PALETTE:
        palette = np.asarray(page.colormap)[::-1].T
        # Some writers store 8-bit entries in the 16-bit colour map.
        palette = (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)
        return np.take(palette, samples[..., 0], axis=0)
    colour_count = 3 if page.photometric == PHOTOMETRIC.RGB else 1
    bit_count, max_level = page.bitspersample, 2**page.bitspersample - 1
    pixels: NDArray[Any] = samples[..., :colour_count].astype("u1" if bit_count <= 8 else "u2")
    if page.extrasamples[:1] == (EXTRASAMPLE.ASSOCALPHA,):
        gain = np.float32(max_level) / np.maximum(samples[..., colour_count, None], 1)
        pixels = np.minimum(np.rint(pixels * gain), max_level).astype(pixels.dtype)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        pixels = max_level - pixels
    if bit_count < 8:
        pixels = (pixels * np.uint16(255) // max_level).astype(np.uint8)
    elif bit_count > 8:
        pixels <<= 16 - bit_count
    return pixels[..., ::-1] if colour_count == 3 else pixels[..., 0]


def _apply_orientation(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)
