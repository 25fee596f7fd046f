"""The journal: each result's JSON by its seq, with no other index, so that an append is fast."""

import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from edge_runtime.protocol.messages import Result
from edge_runtime.storage.database import open_database

FORMAT = 1
SCHEMA = "CREATE TABLE results (seq INTEGER PRIMARY KEY, body TEXT NOT NULL)"
CHECKPOINT_WRITES = 1000
"""Small, because `append` waits while a checkpoint copies this many writes."""
BYTES_PER_WRITE = 6000
DELETE_BATCH_SIZE = 100
"""Small, because `append` waits for the lock during one batch."""

_decoder = msgspec.json.Decoder(Result)


class Journal:
    """`append` is for the inspection loop. The other methods may block, on one other thread."""

    def __init__(self, path: Path) -> None:
        self._write_lock = threading.Lock()
        self._writer = open_database(path, [SCHEMA])
        self._writer.execute("PRAGMA wal_autocheckpoint = 0")
        self._reader = open_database(path, [SCHEMA])
        self._reader.execute("PRAGMA query_only = ON")
        self._wal_path = Path(f"{path}-wal")
        self._synced_count = self._checkpointed_count = 0
        # A kill leaves the WAL in place.
        self._write_count = self._wal_path.stat().st_size // BYTES_PER_WRITE

    def append(self, seq: int, body: bytes) -> None:
        with self._write_lock:
            self._writer.execute("REPLACE INTO results VALUES (?, CAST(? AS TEXT))", (seq, body))
            self._write_count += 1

    def read(self, after: int, through: int, limit: int) -> tuple[list[Result], int]:
        """Return the first results in the range, and the seq up to which they are complete."""
        rows = self._reader.execute(
            "SELECT seq, CAST(body AS BLOB) FROM results WHERE seq > ? AND seq <= ? "
            "ORDER BY seq LIMIT ?",
            (after, through, limit),
        ).fetchall()
        results = [result for seq, body in rows if (result := decode_result(seq, body))]
        return results, rows[-1][0] if len(rows) == limit else through

    def get_last_seq(self) -> int:
        return self._reader.execute("SELECT max(seq) FROM results").fetchone()[0] or 0

    def delete(self, seqs: list[int]) -> None:
        for start in range(0, len(seqs), DELETE_BATCH_SIZE):
            batch_json = msgspec.json.encode(seqs[start : start + DELETE_BATCH_SIZE]).decode()
            with self._write_lock:
                self._writer.execute(
                    "DELETE FROM results WHERE seq IN (SELECT value FROM json_each(?))",
                    (batch_json,),
                )
                self._write_count += 1
            time.sleep(0.001)  # Python's locks are not fair.

    def sync(self) -> None:
        """Make the appended results durable, and checkpoint the WAL when it is due."""
        if (write_count := self._write_count) == self._synced_count:
            return
        wal_descriptor = os.open(self._wal_path, os.O_RDWR)
        try:
            os.fsync(wal_descriptor)
        finally:
            os.close(wal_descriptor)
        self._synced_count = write_count
        if write_count - self._checkpointed_count >= CHECKPOINT_WRITES:
            # Only the writer checkpoints: before SQLite 3.51.3, a checkpoint on one connection
            # that races with a write on another can corrupt the file (the WAL-reset bug).
            with self._write_lock:
                self._writer.execute("PRAGMA wal_checkpoint").fetchall()
                # The first write after a checkpoint syncs the WAL header, so it is made here.
                self._writer.execute(f"PRAGMA user_version = {FORMAT}")
            self._checkpointed_count = write_count

    def close(self) -> None:
        with self._write_lock:
            self._reader.close()
            self._writer.close()


def decode_result(seq: int, body: bytes | None) -> Result | None:
    """Return None for a row that is absent or is corrupt."""
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        if body and (result := _decoder.decode(body)).seq == seq:
            return result
    return None


def find_gaps(seqs: Iterable[int], after: int, through: int) -> list[tuple[int, int]]:
    """Return the ranges in (`after`, `through`] that the ascending `seqs` omit."""
    gaps = []
    for seq in [*seqs, through + 1]:
        if seq > after + 1:
            gaps.append((after + 1, seq - 1))
        after = seq
    return gaps
