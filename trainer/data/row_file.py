"""An on-disk array that grows by rows, so that memory use is constant and work can resume."""

import hashlib
import math
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from calibration.stats.arrays import Ints
from edge_runtime.errors import UserError


def compute_cache_key(*values: object) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode())
    return digest.hexdigest()[:20]


class RowFile:
    def __init__(self, path: Path, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.path, self.shape, self.dtype = path, shape, np.dtype(dtype)
        self._row_bytes = math.prod(shape) * self.dtype.itemsize
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    def __len__(self) -> int:
        return self.path.stat().st_size // self._row_bytes

    def __getitem__(self, rows: Ints) -> NDArray[Any]:
        result = np.empty((len(rows), math.prod(self.shape)), self.dtype)
        with self.path.open("rb", buffering=0) as file:
            for row, buffer in zip(rows, result, strict=True):
                file.seek(int(row) * self._row_bytes)
                if file.readinto(buffer.view(np.uint8).data) != self._row_bytes:
                    raise UserError(
                        f"Cache file {self.path} is truncated at row {row}. "
                        f"Delete {self.path.parent} and rerun."
                    )
        return result.reshape(len(rows), *self.shape)

    def write_rows(self, start: int, rows: NDArray[Any]) -> None:
        with self.path.open("r+b") as file:
            file.seek(start * self._row_bytes)
            file.write(np.ascontiguousarray(rows, self.dtype).tobytes())

    def check_disk_space(self, row_count: int) -> None:
        required_bytes = (row_count - len(self)) * self._row_bytes
        if required_bytes > shutil.disk_usage(self.path.parent).free:
            raise UserError(
                f"The cache in {self.path.parent} needs {required_bytes / 1e9:.1f} GB, more than "
                "is free. Free some space, or give --work a directory on a larger disk."
            )
