"""The cache directory that lets a run resume, and atomic replacement of output files."""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import filelock

from edge_runtime.errors import UserError
from edge_runtime.model.model_file import MAIN_FILE
from trainer.training.distributed import first_process_first, get_rank

CACHE_NAME = "edge-inspect-cache"
"""The cache is a subdirectory of this name, so that deleting it never deletes user files."""
SIGNATURES = {
    "report.html": rb"<title>(Training report|Label audit)</title>",
    "suspects.csv": rb"path\W+given_label\W+likely_label",
    "manifest.json": rb'"graph":\s*"',
}
SIGNATURE_BYTES = 4096


@contextmanager
def open_cache_directory(output_directory: Path, kept_parent: Path | None) -> Iterator[Path]:
    """Yield the cache directory. Unless the user named it, it is removed after a complete run."""
    output_directory = output_directory.resolve()
    parent = kept_parent or output_directory.with_name(f".{output_directory.name}.work")
    directory = parent / CACHE_NAME
    directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(directory / "lock")
    with first_process_first():
        try:
            if get_rank() == 0:
                lock.acquire(blocking=False)
        except filelock.Timeout as error:
            raise UserError(f"Another run is using {parent}. Wait for it to end.") from error
    try:
        yield directory
    finally:
        lock.release()
    if kept_parent is None and get_rank() == 0:
        shutil.rmtree(directory)
        if not any(parent.iterdir()):
            parent.rmdir()


def check_output(output_directory: Path, names: Sequence[str]) -> None:
    """Raise if a file in `names` exists there and was not written by an earlier run."""
    if output_directory.exists() and not output_directory.is_dir():
        raise UserError(f"--out {output_directory} is a file. Give a directory.")
    for name in names:
        if (output_directory / name).exists() and not _is_generated(output_directory / name):
            raise UserError(
                f"{output_directory / name} was not written by `trainer`, and would be "
                "overwritten. Move it, or give --out another directory."
            )


def _is_generated(path: Path) -> bool:
    """Text files are identified by content, binary files by the model file beside them."""
    if path.name not in SIGNATURES:
        return (path.parent / MAIN_FILE).exists()
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return re.search(SIGNATURES[path.name], file.read(SIGNATURE_BYTES)) is not None


@contextmanager
def stage_output(output_directory: Path, stale: Sequence[str] = ()) -> Iterator[Path]:
    """Yield a staging directory whose files, once all are written, replace the outputs.

    The `stale` files are deleted first. Any other file belongs to the user, and stays.
    """
    staging = output_directory / ".incomplete"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        for name in stale:
            (output_directory / name).unlink(missing_ok=True)
        for path in sorted(staging.iterdir()):
            path.replace(output_directory / path.name)
    finally:
        shutil.rmtree(staging)
