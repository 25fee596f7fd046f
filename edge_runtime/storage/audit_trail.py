"""The audit trail: an append-only file of events, and a copy of each file that they name.

Nothing here is deleted, and none of it counts towards the journal's size limit.
"""

import logging
import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from edge_runtime.common.files import decode_versioned, sync_directory, write_atomically
from edge_runtime.protocol.audit import AUDIT_FORMAT, AuditEvent

log = logging.getLogger(__name__)

RESERVE_BYTES = 2**18
"""Trailing spaces that new events overwrite, so that a rollback is recorded on a full disk."""


class AuditTrail:
    """Thread-safe. `record_event` waits for the disk."""

    def __init__(self, state_directory: Path) -> None:
        self._directory = state_directory / "audit"
        self._path = self._directory / "events.jsonl"
        self._lock = threading.Lock()
        content = self._path.read_bytes().rstrip(b" ") if self._path.exists() else b""
        self._end_offset = len(content)
        # A power cut can leave a partial line, which must not run into the next event.
        self._separator = b"\n" if content and not content.endswith(b"\n") else b""
        lines = content.splitlines()
        self._line_count = len(lines)
        self._events = [
            event
            for line_number, line in enumerate(lines, 1)
            if (event := self._decode_line(line_number, line))
        ]

    def list_events(self, after: int = 0) -> list[AuditEvent]:
        """Return the events whose `number` is above `after`, oldest first."""
        with self._lock:
            return [event for event in self._events if event.number > after]

    def record_event(self, event: AuditEvent, files: Mapping[str, bytes]) -> None:
        """Append `event` durably, unless it is a start that changes nothing. Raises OSError.

        `files` maps `<digest><suffix>` to the content of each file that the event names.
        """
        # After a JSON round trip, tuples and lists in `settings` compare equal to stored ones.
        event = msgspec.json.decode(msgspec.json.encode(event), type=AuditEvent)
        with self._lock:
            self._directory.mkdir(exist_ok=True)
            self._store_files(files)
            if event.action != "start" or self._changes_configuration(event):
                event.number = self._line_count + 1
                self._append_line(msgspec.json.encode(event))
                self._events.append(event)

    def _changes_configuration(self, event: AuditEvent) -> bool:
        last = next((e for e in reversed(self._events) if e.product == event.product), None)
        return last is None or (last.cameras, last.settings) != (event.cameras, event.settings)

    def _store_files(self, files: Mapping[str, bytes]) -> None:
        for name, content in files.items():
            try:
                if not (path := self._directory / name).exists():
                    write_atomically(path, content)
            except OSError as error:
                log.warning("Cannot write %s: %s. The next start retries.", path, error)

    def _append_line(self, line: bytes) -> None:
        content = self._separator + line + b"\n"
        self._path.touch()
        with self._path.open("r+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            with suppress(OSError):
                size += file.write(b" " * (self._end_offset + len(content) + RESERVE_BYTES - size))
            if size < self._end_offset + len(content):
                raise OSError(f"{self._path} cannot grow: the disk is full")
            file.seek(self._end_offset)
            file.write(content)
            os.fsync(file.fileno())
        sync_directory(self._directory)
        self._end_offset += len(content)
        self._line_count += 1
        self._separator = b""

    def _decode_line(self, line_number: int, line: bytes) -> AuditEvent | None:
        try:
            return decode_versioned(line, AuditEvent, AUDIT_FORMAT, f"{self._path} has")
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            log.warning("Line %d of %s is corrupt: %s.", line_number, self._path, error)
            return None
