"""The index: the columns of results and images that search, counts and retention need.

It is a separate file, updated from the journal outside the inspection loop. It is rebuilt from the
journal and the archive's directories if it is lost.
"""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from edge_runtime.storage.database import open_database

BATCH_SIZE = 5000
"""The maximum number of results that one transaction adds or removes."""
MAX_COUNT_ROWS = 200_000
SERIAL_KEY = ""
"""The key of a serial number in the table `contexts`. No context has an empty key."""

# The stored column `shelf` is an image's category, and `share` a verdict or a category.
SCHEMA = """
CREATE TABLE progress AS SELECT 0 AS seq;
CREATE TABLE entries (seq INTEGER PRIMARY KEY, at, verdict, label, trigger_id, certainty, bytes);
CREATE INDEX by_verdict ON entries (verdict, seq, at, label);
CREATE INDEX by_label ON entries (label, seq, at, verdict) WHERE label IS NOT NULL;
CREATE INDEX by_trigger ON entries (trigger_id) WHERE trigger_id IS NOT NULL;
CREATE TABLE contexts (
    key TEXT, value TEXT, seq INTEGER, PRIMARY KEY (key, value, seq)) WITHOUT ROWID;
CREATE INDEX context_by_seq ON contexts (seq);
-- The range of seq in each minute, so that a search by time survives a clock step.
CREATE TABLE spans (minute INTEGER PRIMARY KEY, first, last);
CREATE TABLE counts (minute, verdict, label, n, PRIMARY KEY (minute, verdict, label)) WITHOUT ROWID;
-- An image duplicates its entry's columns, so that a search among images needs no join.
CREATE TABLE images (
    seq INTEGER PRIMARY KEY, shelf, bytes, at, verdict, label, trigger_id, certainty);
CREATE INDEX by_shelf ON images (shelf, seq, bytes);
CREATE INDEX by_doubt ON images (certainty, seq, shelf, at, verdict, label, trigger_id);
CREATE TABLE usage (store, share, bytes, PRIMARY KEY (store, share)) WITHOUT ROWID;
""" + "".join(
    f"""
    CREATE TRIGGER {store}_{event} AFTER {event} ON {store} BEGIN
        INSERT INTO usage VALUES ('{store}', {row}.{group_column}, {sign}{row}.bytes)
        ON CONFLICT DO UPDATE SET bytes = bytes + excluded.bytes;
    END;"""
    for store, group_column in [("entries", "verdict"), ("images", "shelf")]
    for event, row, sign in [("INSERT", "new", "+"), ("DELETE", "old", "-")]
)
ADD_LOTS = """
ALTER TABLE counts RENAME TO old_counts;
CREATE TABLE counts (
    minute, verdict, label, lot, n, PRIMARY KEY (minute, verdict, label, lot)) WITHOUT ROWID;
INSERT INTO counts SELECT minute, verdict, label, '', n FROM old_counts;
DROP TABLE old_counts
"""

MILLISECONDS = "CAST(round((julianday({}) - 2440587.5) * 86400000) AS INTEGER)"
_IN_BATCH = "seq > :after AND seq <= :through"
_FIELD = "json_extract(body, '$.{}')".format
_DESCRIBE_IMAGES = """UPDATE images SET (at, verdict, label, trigger_id, certainty) =
(SELECT at, verdict, label, trigger_id, certainty FROM entries WHERE seq = images.seq)"""
# A result's bytes allow for part-filled pages and for its rows in this file.
_ADD = f"""
INSERT INTO entries SELECT
    seq, {MILLISECONDS.format(_FIELD("captured_at"))}, {_FIELD("verdict")}, {_FIELD("label")},
    {_FIELD("trigger_id")},
    CASE WHEN {_FIELD("reason")} IN ('unfamiliar', 'no_model') THEN 0
        ELSE coalesce({_FIELD("confidence")}, 2) END,
    length(CAST(body AS BLOB)) * 5 / 4 + 150 + 4 * coalesce(length({_FIELD("context")}), 0)
        + 3 * coalesce(length({_FIELD("serial")}) + 10, 0)
FROM journal.results WHERE {_IN_BATCH} AND CASE WHEN json_valid(body)
    THEN {_FIELD("verdict")} IS NOT NULL AND julianday({_FIELD("captured_at")}) END;
INSERT OR IGNORE INTO contexts SELECT item.key, item.value, seq
FROM entries CROSS JOIN journal.results USING (seq), json_each(body, '$.context') AS item
WHERE {_IN_BATCH} AND typeof(item.key) = 'text' AND item.value IS NOT NULL;
INSERT OR IGNORE INTO contexts SELECT '{SERIAL_KEY}', {_FIELD("serial")}, seq
FROM entries CROSS JOIN journal.results USING (seq)
WHERE {_IN_BATCH} AND {_FIELD("serial")} IS NOT NULL;
INSERT INTO spans SELECT at / 60000, min(seq), max(seq) FROM entries WHERE {_IN_BATCH} GROUP BY 1
ON CONFLICT DO UPDATE SET last = excluded.last;
INSERT INTO counts SELECT at / 60000, verdict, coalesce(label, ''), coalesce(
    (SELECT value FROM contexts WHERE contexts.seq = entries.seq AND lower(key) = 'lot'), ''),
    count(*)
FROM entries NOT INDEXED WHERE {_IN_BATCH} GROUP BY 1, 2, 3, 4
ON CONFLICT DO UPDATE SET n = n + excluded.n;
{_DESCRIBE_IMAGES} WHERE {_IN_BATCH};
UPDATE progress SET seq = :through
""".split(";")


class Index:
    def __init__(self, path: Path, journal_path: Path) -> None:
        self.database = open_database(path, [SCHEMA, ADD_LOTS])
        try:
            self.database.execute("ATTACH ? AS journal", (bytes(journal_path),))
        except BaseException:
            self.close()
            raise

    @property
    def seq(self) -> int:
        """The last result that has been indexed."""
        return int(self.database.execute("SELECT seq FROM progress").fetchone()[0])

    def index_batch(self, max_seq: int) -> bool:
        """Index the next batch of results up to `max_seq`, and return whether more may remain."""
        after = self.seq
        through, result_count = self.database.execute(
            "SELECT max(seq), count(*) FROM "
            "(SELECT seq FROM journal.results WHERE seq > ? AND seq <= ? ORDER BY seq LIMIT ?)",
            (after, max_seq, BATCH_SIZE),
        ).fetchone()
        if result_count:
            self._execute(_ADD, after=after, through=through)
        return bool(result_count == BATCH_SIZE)

    def find_surplus_results(self, quota_bytes: int) -> list[int]:
        """Return the oldest results of each verdict above `quota_bytes`, except kept ones."""
        return [
            seq
            for verdict, excess_bytes in self._get_excess_bytes("entries", quota_bytes)
            for seq in self._select_oldest(
                "SELECT seq, bytes FROM entries WHERE verdict = ? AND NOT EXISTS "
                "(SELECT 1 FROM images WHERE images.seq = entries.seq AND shelf = 'kept')",
                verdict,
                excess_bytes,
            )
        ]

    def find_surplus_images(self, quota_bytes: int) -> list[tuple[int, str]]:
        return [
            (seq, category)
            for category, excess_bytes in self._get_excess_bytes("images", quota_bytes)
            if category != "kept"
            for seq in self._select_oldest(
                "SELECT seq, bytes FROM images WHERE shelf = ?", category, excess_bytes
            )
        ]

    def delete_results(self, seqs: Iterable[int]) -> None:
        self._execute_for_seqs(
            seqs, "DELETE FROM entries", "DELETE FROM contexts", _DESCRIBE_IMAGES
        )

    def delete_images(self, seqs: Iterable[int]) -> None:
        self._execute_for_seqs(seqs, "DELETE FROM images")

    def delete_old_minutes(self) -> None:
        self._execute(
            [
                "DELETE FROM spans WHERE last < (SELECT min(seq) FROM entries)",
                "DELETE FROM counts WHERE minute < "
                "(SELECT minute FROM counts ORDER BY minute DESC LIMIT 1 OFFSET :rows)",
            ],
            rows=MAX_COUNT_ROWS,
        )

    def upsert_image(self, seq: int, category: str, size: int) -> None:
        self._execute(
            [
                "DELETE FROM images WHERE seq = :seq",
                "INSERT INTO images (seq, shelf, bytes) VALUES (:seq, :category, :size)",
                f"{_DESCRIBE_IMAGES} WHERE seq = :seq",
            ],
            seq=seq,
            category=category,
            size=size,
        )

    def list_images(self, category: str) -> set[int]:
        rows = self.database.execute("SELECT seq FROM images WHERE shelf = ?", (category,))
        return {seq for (seq,) in rows}

    def get_category_bytes(self, category: str) -> int:
        return dict(self._get_excess_bytes("images", 0)).get(category, 0)

    def close(self) -> None:
        self.database.close()

    def _get_excess_bytes(self, store: str, quota_bytes: int) -> list[tuple[str, int]]:
        return self.database.execute(
            "SELECT share, bytes - :limit FROM usage WHERE store = :store AND bytes > :limit",
            {"store": store, "limit": quota_bytes},
        ).fetchall()

    def _select_oldest(self, candidates: str, category: str, excess_bytes: int) -> list[int]:
        query = f"""SELECT seq FROM (
            SELECT seq, sum(bytes) OVER (ORDER BY seq) - bytes AS freed
            FROM ({candidates} ORDER BY seq LIMIT {BATCH_SIZE})) WHERE freed < ?"""
        return [seq for (seq,) in self.database.execute(query, (category, excess_bytes))]

    def _execute_for_seqs(self, seqs: Iterable[int], *statements: str) -> None:
        condition = "WHERE seq IN (SELECT value FROM json_each(:seqs))"
        seqs_json = msgspec.json.encode(list(seqs)).decode()
        self._execute([f"{statement} {condition}" for statement in statements], seqs=seqs_json)

    def _execute(self, statements: list[str], **parameters: object) -> None:
        with self.database:
            self.database.execute("BEGIN")
            for statement in statements:
                self.database.execute(statement, parameters)
