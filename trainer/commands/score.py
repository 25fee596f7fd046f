"""`trainer score`: the files to inspect, once or whenever they are saved, and their overlays."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from edge_runtime.common.images import encode_image, find_images
from edge_runtime.errors import UserError
from edge_runtime.inspection.heatmap import Inspection, overlay
from edge_runtime.inspection.inspector import Inspector

POLL_INTERVAL_S = 0.2
OVERLAY_SIDE = 4096


def list_image_files(inputs: Sequence[Path]) -> list[Path]:
    """Return the files in the order given, with each directory replaced by its images."""
    return [
        path for entry in inputs for path in (find_images(entry) if entry.is_dir() else [entry])
    ]


def score_files(
    inspector: Inspector, inputs: Sequence[Path], watch: bool
) -> Iterator[tuple[Path, Inspection]]:
    """Inspect each file current, and with `watch` again whenever it has been saved."""
    paths = list_image_files(inputs)
    if not paths and not watch:
        raise UserError(f"No images in {', '.join(map(str, inputs))}.")
    scored = previous = _stat_files(paths)
    yield from zip(paths, inspector.examine_files(paths), strict=True)
    while watch:
        time.sleep(POLL_INTERVAL_S)
        current = _stat_files(list_image_files(inputs))
        for path, version in current.items():
            # A file that has stopped changing is no longer half written.
            if version == previous.get(path) != scored.get(path):
                scored = scored | {path: version}
                yield path, inspector.examine_file(path)
        previous = current


class Overlays:
    """Writes NAME.heat.png for each image, and NAME.2.heat.png for another of the same name."""

    def __init__(self, directory: Path, inputs: Sequence[Path]) -> None:
        if enclosing := [
            entry for entry in inputs if directory.resolve().is_relative_to(entry.resolve())
        ]:
            raise UserError(
                f"--overlays ({directory}) would be scored too. Put it outside {enclosing[0]}."
            )
        directory.mkdir(parents=True, exist_ok=True)
        self._directory, self._paths_by_stem = directory, defaultdict[str, list[Path]](list)

    def write(self, path: Path, inspection: Inspection) -> None:
        if inspection.picture is None:
            return
        if path not in (same_stem_paths := self._paths_by_stem[path.stem.casefold()]):
            same_stem_paths.append(path)
        ordinal = same_stem_paths.index(path) + 1
        name = f"{path.stem}.{ordinal}.heat.png" if ordinal > 1 else f"{path.stem}.heat.png"
        (self._directory / name).write_bytes(
            encode_image(overlay(inspection, OVERLAY_SIDE), ".png")
        )


def _stat_files(paths: Sequence[Path]) -> dict[Path, tuple[int, int, int]]:
    versions = {}
    for path in paths:
        try:
            status = path.stat()
        except OSError:
            continue  # Editors remove a file for a moment while they save it.
        versions[path] = status.st_mtime_ns, status.st_size, status.st_ino
    return versions
