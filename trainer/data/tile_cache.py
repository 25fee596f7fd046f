"""Decoding every image once, into tile files at each candidate input size."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from calibration.manifest import compute_pixel_digest
from edge_runtime.common.files import write_atomically
from edge_runtime.common.images import Image, read_image
from edge_runtime.common.thread_map import map_in_threads
from edge_runtime.datasets.annotation import format_list
from edge_runtime.errors import FrameError, UserError
from edge_runtime.model.input_spec import InputSpec, to_model_input
from trainer.data.input_sizes import SizePolicy
from trainer.data.row_file import RowFile
from trainer.output.progress import track_progress

SAMPLE_SIZE = 32


class ImageInfo(msgspec.Struct, array_like=True):
    digest: str
    height: int
    width: int
    is_colour: bool
    max_value: int | None
    """The largest value of a 16-bit image; None for an 8-bit image."""


class _Index(msgspec.Struct):
    specs: list[InputSpec]
    entries: list[ImageInfo | str]
    """For each file its ImageInfo, or its read error."""


@dataclass(frozen=True)
class DecodedImages:
    """`image_infos` and `tiles` have one row for each of `readable_rows`."""

    readable_rows: list[int]
    image_infos: list[ImageInfo]
    tiles: dict[InputSpec, RowFile]
    read_errors: list[str]


def decode_images(
    paths: Sequence[Path], size_policy: SizePolicy, bits: int | None, directory: Path
) -> DecodedImages:
    """Decode `paths` into `directory`, unless an earlier run has done so."""
    index_path = directory / "decoded.json"
    if not index_path.exists():
        index = _build_index(paths, size_policy, bits, directory)
        write_atomically(index_path, msgspec.json.encode(index))
    index = msgspec.json.decode(index_path.read_bytes(), type=_Index)
    return DecodedImages(
        readable_rows=[row for row, info in enumerate(index.entries) if not isinstance(info, str)],
        image_infos=[entry for entry in index.entries if isinstance(entry, ImageInfo)],
        tiles={spec: _open_tile_file(directory, spec) for spec in index.specs},
        read_errors=[entry for entry in index.entries if isinstance(entry, str)],
    )


def decode_to_specs(
    paths: Sequence[Path], specs: list[InputSpec], directory: Path
) -> tuple[list[tuple[Path, str]], dict[InputSpec, RowFile]]:
    """Return the paths, digests and tiles of the files that are readable under `specs`."""
    readable = [
        (path, info.digest)
        for path, (info, written) in zip(paths, _write_tiles(paths, specs, directory), strict=True)
        if written and isinstance(info, ImageInfo)
    ]
    return readable, {spec: _open_tile_file(directory, spec) for spec in specs}


def get_tile_file(paths: Sequence[Path], spec: InputSpec, directory: Path) -> RowFile:
    """Return the tiles of `paths` at `spec`, decoding them unless `directory` has them all."""
    file = _open_tile_file(directory, spec)
    if len(file) < len(paths):
        _write_tiles(paths, [spec], directory)
    if len(file) < len(paths):
        raise UserError(f"{len(paths) - len(file)} images became unreadable during this run.")
    return file


def _build_index(
    paths: Sequence[Path], size_policy: SizePolicy, bits: int | None, directory: Path
) -> _Index:
    """Infer the pixel format from a sample, and decode again if the full set contradicts it."""
    shuffled = [paths[row] for row in np.random.default_rng(0).permutation(len(paths))]
    infos: list[ImageInfo] = []
    errors: list[str] = []
    for entry, _ in map_in_threads(lambda path: _decode_image(path, []), shuffled):
        infos.append(entry) if isinstance(entry, ImageInfo) else errors.append(entry)
        if len(infos) == SAMPLE_SIZE:
            break
    if not infos:
        raise UserError(f"None of the images can be read:{format_list(sorted(errors))}")
    sizes = size_policy.list_sizes(*np.median([(i.height, i.width) for i in infos], axis=0))
    while True:
        specs = _infer_specs(sizes, infos, bits)
        index = _Index(specs, [entry for entry, _ in _write_tiles(paths, specs, directory)])
        infos = [entry for entry in index.entries if isinstance(entry, ImageInfo)]
        if _infer_specs(sizes, infos, bits) == specs:
            return index


def _infer_specs(
    sizes: list[tuple[int, int]], infos: list[ImageInfo], bits: int | None
) -> list[InputSpec]:
    if maxima := [info.max_value for info in infos if info.max_value is not None]:
        if bits and max(maxima) >= 2**bits:
            raise UserError(f"--bits {bits} is too few: pixel values reach {max(maxima)}.")
        bits = bits or next(count for count in (8, 10, 12, 14, 16) if max(maxima) < 2**count)
    is_colour = any(info.is_colour for info in infos)
    return [InputSpec(height, width, 3 if is_colour else 1, bits) for height, width in sizes]


def _write_tiles(
    paths: Sequence[Path], specs: list[InputSpec], directory: Path
) -> list[tuple[ImageInfo | str, bool]]:
    files = [_open_tile_file(directory, spec) for spec in specs]
    for file in files:
        file.path.write_bytes(b"")
        file.check_disk_space(len(paths))
    results = []
    row = 0
    decoded = map_in_threads(lambda path: _decode_image(path, specs), paths)
    for entry, tiles in track_progress(decoded, "Reading images", len(paths)):
        results.append((entry, len(tiles) == len(specs)))
        for file, tile in zip(files, tiles, strict=False):
            file.write_rows(row, tile)
        row += bool(tiles)
    return results


def _decode_image(path: Path, specs: list[InputSpec]) -> tuple[ImageInfo | str, list[Image]]:
    try:
        image = read_image(path)
    except FrameError as error:
        return str(error), []
    is_colour = image.ndim == 3 and any(np.any(image[..., n] != image[..., 0]) for n in (1, 2))
    max_value = int(image.max()) if image.dtype == np.uint16 else None
    info = ImageInfo(
        compute_pixel_digest(image), image.shape[0], image.shape[1], is_colour, max_value
    )
    try:
        return info, [to_model_input(image, spec) for spec in specs]
    except FrameError:
        return info, []  # The inferred bit depth is too low; `info` corrects the next pass.


def _open_tile_file(directory: Path, spec: InputSpec) -> RowFile:
    return RowFile(directory / f"tiles-{spec.height}x{spec.width}", spec.shape, np.uint8)
