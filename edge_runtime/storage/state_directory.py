"""A station's state directory: its lock, and the `seq` that must never be reused."""

import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import filelock
import msgspec
import platformdirs

from edge_runtime.common.files import decode_versioned, write_atomically
from edge_runtime.errors import UserError
from edge_runtime.protocol.messages import Count

FORMAT = 2
RESERVED_COUNT = 10_000_000
"""Numbers are reserved on disk far ahead, so that they last for days after the disk has failed."""
SHARED_MEMORY = Path("/dev/shm")
"""A file here outlives a killed process but not a power cut, so it is exact or it is absent."""
FILE_BYTES = 128


class _SeqFile(msgspec.Struct):
    format: int
    reserved: Count
    counter: Annotated[str, msgspec.Meta(pattern=r"^edge-inspect-\w+$")] | None = None
    """The file in SHARED_MEMORY that has the last number used."""


def get_default_directory(station: str) -> Path:
    name = quote(station, safe="").replace(".", "%2E")
    return platformdirs.user_state_path("edge-inspect") / name


class StateDirectory:
    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self._path = directory / "seq.json"
        self._lock = filelock.FileLock(directory / "lock")
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout as error:
            raise UserError(
                f"Another station is using {directory}. Give this one its own --station or --state."
            ) from error
        stored = self._read_seq_file()
        self.seq = _read_counter(stored.counter, default=stored.reserved)
        """The last committed seq."""
        self._counter_name = f"edge-inspect-{secrets.token_hex(12)}"
        self._counter: int | None = None
        with suppress(OSError):
            flags = os.O_CREAT | os.O_EXCL | os.O_WRONLY
            self._counter = os.open(SHARED_MEMORY / self._counter_name, flags, 0o600)
        self.commit_seq(self.seq)
        self._write_reservation(self.seq + RESERVED_COUNT)
        if stored.counter:
            _remove_counter(stored.counter)

    def next_seq(self) -> int:
        """Return the seq for the next result. It is used once it is passed to `commit_seq`."""
        if self.seq >= self._reserved:
            self._write_reservation(self.seq + RESERVED_COUNT)
        return self.seq + 1

    def commit_seq(self, seq: int) -> None:
        self.seq = seq
        if self._counter is not None:
            try:
                os.pwrite(self._counter, seq.to_bytes(8, "little"), 0)
            except OSError:
                self._close_counter()

    def renew_reservation(self) -> None:
        """Extend the reservation before it runs out. This may block on the disk."""
        if self._reserved - self.seq < RESERVED_COUNT * 0.9:
            self._write_reservation(self.seq + RESERVED_COUNT)

    def close(self) -> None:
        """Release the unused part of the reservation."""
        with suppress(OSError):
            self._write_reservation(self.seq)
            self._close_counter()
        self._lock.release()

    def _close_counter(self) -> None:
        if self._counter is not None:
            os.close(self._counter)
            self._counter = None
            _remove_counter(self._counter_name)

    def _read_seq_file(self) -> _SeqFile:
        try:
            return decode_versioned(self._path.read_bytes(), _SeqFile, FORMAT, f"{self._path} has")
        except FileNotFoundError:
            return _SeqFile(FORMAT, 0)
        except msgspec.DecodeError as error:
            raise UserError(
                f"{self._path} is corrupt. Write into it "
                '{"format": 1, "reserved": N}, with N above every seq published so far.'
            ) from error

    def _write_reservation(self, max_seq: int) -> None:
        content = msgspec.json.encode(_SeqFile(FORMAT, max_seq, self._counter_name)).ljust(
            FILE_BYTES
        )
        if self._path.exists() and self._path.stat().st_size == FILE_BYTES:
            # In place, which works on a full disk. A disk writes one sector whole or not at all.
            with self._path.open("r+b", buffering=0) as file:
                file.write(content)
                os.fsync(file.fileno())
        else:
            write_atomically(self._path, content)
        self._reserved = max_seq


def _read_counter(name: str | None, default: int) -> int:
    with suppress(OSError):
        if name and len(content := (SHARED_MEMORY / name).read_bytes()) == 8:
            return int.from_bytes(content, "little")
    return default


def _remove_counter(name: str) -> None:
    with suppress(OSError):
        (SHARED_MEMORY / name).unlink()
