"""The archive's files: one directory (category) per verdict, and one for kept images."""

import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, get_args
from urllib.parse import quote

from edge_runtime.common.files import sync_directory
from edge_runtime.protocol.messages import Verdict

KEPT = "kept"
CATEGORIES = (KEPT, *get_args(Verdict))
OVERLAY, ORIGINAL = ".jpg", ".png"
BLOCK_BYTES = 4096
STAGING = "staging"
ENTRY_NAME = re.compile(r"([1-9][0-9]{0,15})(\.png)?")


class EncodedImage(NamedTuple):
    original: bytes
    overlay: bytes


class ImageStore:
    """A result's images are two files, or with several cameras a directory of two per camera.

    They count as present once the original or the directory is, which is written and moved last.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def get_path(self, category: str, seq: int, suffix: str, camera: str | None = None) -> Path:
        stem = f"{seq}/{quote(camera, safe='')}" if camera else seq
        return self._directory / category / f"{stem}{suffix}"

    def write(self, category: str, seq: int, images: Mapping[str | None, EncodedImage]) -> None:
        """`images` is keyed by camera name, or by None on a station with one camera."""
        staging = self._directory / STAGING
        shutil.rmtree(staging, ignore_errors=True)
        try:
            for camera, image in images.items():
                for suffix, content in ((OVERLAY, image.overlay), (ORIGINAL, image.original)):
                    path = self.get_path(STAGING, seq, suffix, camera)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(content)
            self.move(seq, STAGING, category, durable=category != "pass")
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def find_category(self, seq: int) -> str | None:
        for category in CATEGORIES:
            if any(self.get_path(category, seq, suffix).exists() for suffix in (ORIGINAL, "")):
                return category
        return None

    def get_size(self, category: str, seq: int) -> int:
        """Return the disk space of a result's images, in bytes."""
        return sum(
            -(-path.stat().st_size // BLOCK_BYTES) * BLOCK_BYTES
            for path in self._list_files(category, seq)
        )

    def list_seqs(self, category: str) -> set[int]:
        directory = self._directory / category
        names = os.listdir(directory) if directory.is_dir() else []  # noqa: PTH208 (faster)
        return {int(match[1]) for name in names if (match := ENTRY_NAME.fullmatch(name))}

    def move(self, seq: int, category: str, target: str, durable: bool = True) -> None:
        """Move a result's images. With `durable`, they survive a power cut."""
        (self._directory / target).mkdir(exist_ok=True)
        for path in self._list_files(category, seq) if durable else ():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        for path in self._list_entries(category, seq):
            path.replace(self._directory / target / path.name)
        if durable:
            sync_directory(self._directory / target)

    def remove(self, category: str, seq: int) -> None:
        for path in self._list_files(category, seq):
            path.unlink()
        with suppress(FileNotFoundError):
            self.get_path(category, seq, "").rmdir()

    def _list_entries(self, category: str, seq: int) -> list[Path]:
        paths = (self.get_path(category, seq, suffix) for suffix in (OVERLAY, ORIGINAL, ""))
        return [path for path in paths if path.exists()]

    def _list_files(self, category: str, seq: int) -> list[Path]:
        entries = self._list_entries(category, seq)
        return [file for path in entries for file in (path.iterdir() if path.is_dir() else [path])]
