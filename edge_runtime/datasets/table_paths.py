"""Finding the files that a table names, although it may come from Windows or another machine."""

import logging
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path, PureWindowsPath

from edge_runtime.common.names import normalize_name
from edge_runtime.datasets.file_index import group_paths, normalize_path

log = logging.getLogger(__name__)


def locate_files(references: Iterable[str], roots: Sequence[Path]) -> dict[str, Path]:
    """Return the file of each reference that exists. Relative ones are tried in each root."""
    list_directory = cache(_list_directory)

    def find_file(root: Path, names: Sequence[str]) -> Path | None:
        path = root
        for name in names:
            if (path / name).exists():
                path /= name
            elif len(matches := list_directory(path).get(normalize_name(name), [])) == 1:
                path = matches[0]
            else:
                return None
        return normalize_path(path) if path.is_file() else None

    def find_in_roots(names: Sequence[str]) -> Path | None:
        return next(filter(None, (find_file(root, names) for root in roots)), None)

    files: dict[str, Path] = {}
    foreign: dict[str, dict[str, PureWindowsPath]] = {}
    for reference in dict.fromkeys(filter(None, references)):
        windows = PureWindowsPath(reference)
        if (path := roots[0] / reference).is_file():
            files[reference] = normalize_path(path)
        elif windows.drive:
            foreign.setdefault(windows.drive.casefold(), {})[reference] = windows
        elif match := find_in_roots(Path(windows.as_posix()).parts):
            files[reference] = match

    # One directory of each drive was copied here. Matching each path by its own longest tail
    # would give a file that was not copied another file of the same name.
    for paths in foreign.values():
        matches: dict[PureWindowsPath, dict[str, Path]] = {}
        for reference, windows in paths.items():
            for prefix in windows.parents:
                if match := find_in_roots(windows.parts[len(prefix.parts) :]):
                    matches.setdefault(prefix, {})[reference] = match
        if matches:
            prefix = max(matches, key=lambda p: (len(matches[p]), -len(p.parts)))
            files |= matches[prefix]
            is_namesake = normalize_name(prefix.name) == normalize_name(roots[0].name)
            level = logging.INFO if is_namesake else logging.WARNING
            log.log(level, "The table's directory %s is taken to be %s.", prefix, roots[0])
    return files


def _list_directory(directory: Path) -> dict[str, list[Path]]:
    return group_paths((p.name, p) for p in (directory.iterdir() if directory.is_dir() else ()))
