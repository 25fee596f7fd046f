"""SQLite helpers: opening, format migrations and detecting corruption."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from edge_runtime.errors import UserError


def open_database(path: Path, migrations: Sequence[str]) -> sqlite3.Connection:
    """Open or create a database in which each statement commits, without waiting for the disk.

    `migrations[n]` is the script that takes format n to n + 1; format 0 is an empty file.
    """
    version = len(migrations)
    database = sqlite3.connect(path, isolation_level=None, check_same_thread=False, timeout=0.01)
    try:
        (stored_version,) = database.execute("PRAGMA user_version").fetchone()
        if stored_version > version:
            raise UserError(
                f"{path} has format {stored_version}, and this release reads up to {version}. "
                "Upgrade edge-inspect, or give another --state."
            )
        database.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = OFF"
        )
        if script := ";".join(migrations[stored_version:]):
            database.executescript(f"BEGIN; {script}; PRAGMA user_version = {version}; COMMIT")
    except BaseException:
        database.close()
        raise
    return database


def is_corruption_error(error: Exception) -> bool:
    """A full or failing disk raises a subclass, and only a corrupt file the class itself."""
    return type(error) is sqlite3.DatabaseError


def is_corrupt(path: Path) -> bool:
    """Read the whole file, which can take a minute."""
    try:
        with closing(sqlite3.connect(path)) as database:
            return bool(database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",))
    except sqlite3.Error as error:
        return is_corruption_error(error)


def remove_database(path: Path, backup_path: Path | None = None) -> None:
    for suffix in ("-shm", "-wal", ""):
        file = Path(f"{path}{suffix}")
        if backup_path:
            Path(f"{backup_path}{suffix}").unlink(missing_ok=True)
        if backup_path and file.exists():
            file.rename(f"{backup_path}{suffix}")
        file.unlink(missing_ok=True)
