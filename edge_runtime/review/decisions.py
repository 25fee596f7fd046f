"""The stored decisions. Nothing is overwritten: an undo restores the previous decision."""

import sqlite3
import threading
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import msgspec

from edge_runtime.common.files import compute_digest, write_atomically
from edge_runtime.common.names import normalize_name
from edge_runtime.errors import UserError
from edge_runtime.protocol.messages import Box, Result
from edge_runtime.storage.database import open_database
from edge_runtime.storage.state_directory import get_default_directory

DATABASE_FILE = "decisions.db"
SCHEMA = """
CREATE TABLE decisions (
    number INTEGER PRIMARY KEY, image TEXT NOT NULL, station TEXT NOT NULL, product TEXT,
    label TEXT, decided_at TEXT NOT NULL, undone_at TEXT, result BLOB NOT NULL);
CREATE INDEX by_image ON decisions (image, number);
CREATE INDEX by_class ON decisions (station, product, label) WHERE undone_at IS NULL;
CREATE INDEX undone ON decisions (station) WHERE undone_at IS NOT NULL
"""
# `standing` has each reviewer's last decision on an image. Decisions of format 1 have no reviewer,
# and any later decision replaces them.
ADD_REVIEWERS = """
ALTER TABLE decisions ADD COLUMN reviewer TEXT;
ALTER TABLE decisions ADD COLUMN boxes BLOB NOT NULL DEFAULT '[]';
DROP VIEW IF EXISTS standing;
CREATE VIEW standing AS SELECT * FROM decisions d WHERE undone_at IS NULL AND NOT EXISTS (
    SELECT 1 FROM decisions WHERE image = d.image AND number > d.number AND undone_at IS NULL
    AND (d.reviewer IS NULL OR reviewer = d.reviewer));
CREATE TABLE class_keys (scope, name, UNIQUE (scope, name));
CREATE TABLE stations (address TEXT PRIMARY KEY, name TEXT NOT NULL)
"""
_IN_LIST = "IN (SELECT value FROM json_each(?))"


class LabelledBox(msgspec.Struct, frozen=True):
    label: str
    box: Box
    """In the pixels of the archived image."""


class Decision(msgspec.Struct, frozen=True):
    number: int
    label: str | None
    """None is an abstention: it gives the trainer no vote."""
    decided_at: datetime
    is_undone: bool
    result: Result
    """One camera's view of the part."""
    reviewer: str | None
    boxes: list[LabelledBox]


def get_image_name(view: Result) -> str:
    """Return a unique file name. `seq` alone repeats between stations and state directories."""
    identity = [view.station, view.captured_at, *([view.camera] if view.camera else [])]
    return f"{view.seq}-{compute_digest(msgspec.json.encode(identity))}.png"


def get_screen_directory(state_directory: Path | None) -> Path:
    return state_directory or get_default_directory("screen")


class Decisions(AbstractContextManager["Decisions"]):
    """Holds its own copy of each labelled image. Threads and processes may share it."""

    def __init__(self, directory: Path) -> None:
        self._path, self._image_directory = directory / DATABASE_FILE, directory / "reviewed"
        self._lock = threading.Lock()
        try:
            self._image_directory.mkdir(parents=True, exist_ok=True)
            self._database = open_database(self._path, [SCHEMA, ADD_REVIEWERS])
        except (sqlite3.Error, OSError) as error:
            raise self._create_error(error) from error
        self._execute("PRAGMA busy_timeout = 5000")
        self._execute("PRAGMA synchronous = FULL")

    def add_decision(
        self,
        view: Result,
        label: str | None,
        png: bytes,
        reviewer: str | None = None,
        boxes: Sequence[LabelledBox] = (),
    ) -> None:
        if label is not None:
            write_atomically(self.get_image_path(view), png)
        self._execute(
            "INSERT INTO decisions VALUES (NULL, ?, ?, ?, ?, ?, NULL, ?, ?, ?)",
            *(get_image_name(view), view.station, view.product, label, _format_now()),
            *(msgspec.json.encode(view), reviewer, msgspec.json.encode(boxes)),
        )

    def get_decision(self, number: int) -> Decision | None:
        return next(iter(self._select("decisions WHERE number = ?", number)), None)

    def undo_decision(self, number: int) -> None:
        self._execute(
            "UPDATE decisions SET undone_at = ? WHERE number = ? AND undone_at IS NULL",
            *(_format_now(), number),
        )

    def get_image_path(self, view: Result) -> Path:
        return self._image_directory / get_image_name(view)

    def get_effective(self) -> list[Decision]:
        """Return each reviewer's effective decision on each image, oldest first."""
        return self._select("standing ORDER BY number")

    def list_recent(self, station: str, limit: int) -> list[Decision]:
        """Return a station's latest effective decisions, newest first."""
        query = "standing WHERE +station = ? ORDER BY number DESC LIMIT ?"
        return self._select(query, station, limit)

    def list_history(self, view: Result) -> list[Decision]:
        """Return every decision on an image, newest first."""
        return self._select("decisions WHERE image = ? ORDER BY number DESC", get_image_name(view))

    def find_effective(self, views: Iterable[Result]) -> list[Decision]:
        names = msgspec.json.encode([get_image_name(view) for view in views]).decode()
        return self._select(f"standing WHERE image {_IN_LIST} ORDER BY number", names)

    def filter_undecided(self, views: Collection[Result]) -> list[Result]:
        decided = {get_image_name(decision.result) for decision in self.find_effective(views)}
        return [view for view in views if get_image_name(view) not in decided]

    def list_reopened(self, station: str) -> list[Result]:
        """Return the images whose decisions have all been undone."""
        undone = self._select(
            "decisions WHERE station = ? AND undone_at IS NOT NULL AND NOT EXISTS "
            "(SELECT 1 FROM standing WHERE image = decisions.image) GROUP BY image",
            station,
        )
        return [decision.result for decision in undone]

    def list_labels(self, station: str, product: str | None) -> list[str]:
        """Return the labels in use on parts and boxes, in order of first use."""
        rows = self._execute(
            "SELECT label, boxes FROM standing WHERE station = ? AND product IS ? "
            "AND label IS NOT NULL ORDER BY number",
            *(station, product),
        )
        labels: dict[str, None] = {}
        for label, boxes in rows:
            labels |= dict.fromkeys([label, *(box.label for box in _decode_boxes(boxes))])
        return list(labels)

    def assign_keys(self, view: Result, labels: list[str]) -> dict[int, str]:
        """Return `labels` by shortcut number. A label keeps the number that it first got."""
        scope = msgspec.json.encode([view.station, view.product, view.camera]).decode()
        labels_by_name = {normalize_name(label): label for label in labels}
        for name in labels_by_name:
            self._execute("INSERT OR IGNORE INTO class_keys VALUES (?, ?)", scope, name)
        rows = self._execute("SELECT name FROM class_keys WHERE scope = ? ORDER BY rowid", scope)
        return {
            key: labels_by_name[name]
            for key, (name,) in enumerate(rows, 1)
            if name in labels_by_name
        }

    def get_station_name(self, address: str) -> str | None:
        rows = self._execute("SELECT name FROM stations WHERE address = ?", address)
        return rows[0][0] if rows else None

    def set_station_name(self, address: str, name: str) -> None:
        self._execute("REPLACE INTO stations VALUES (?, ?)", address, name)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._database.close()

    def _select(self, source: str, *parameters: object) -> list[Decision]:
        columns = "number, label, decided_at, undone_at, result, reviewer, boxes"
        rows = self._execute(f"SELECT {columns} FROM {source}", *parameters)
        try:
            return [
                Decision(
                    number,
                    label,
                    datetime.fromisoformat(decided_at),
                    undone_at is not None,
                    _decode_result(result),
                    reviewer,
                    _decode_boxes(boxes),
                )
                for number, label, decided_at, undone_at, result, reviewer, boxes in rows
            ]
        except (ValueError, msgspec.DecodeError) as error:
            raise self._create_error(error) from error

    def _execute(self, statement: str, *parameters: object) -> list[Any]:
        try:
            with self._lock:
                return self._database.execute(statement, parameters).fetchall()
        except sqlite3.Error as error:
            raise self._create_error(error) from error

    def _create_error(self, error: Exception) -> UserError:
        return UserError(
            f"{self._path} cannot be used: {error}. Check --state and its disk. If the file is "
            "corrupt, restore it from a backup."
        )


_decode_result = msgspec.json.Decoder(Result).decode
_decode_boxes = msgspec.json.Decoder(list[LabelledBox]).decode


def _format_now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="microseconds")
