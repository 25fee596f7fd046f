"""Searching and counting in the index. Users' text is always a bound parameter."""

import math
from collections import Counter
from datetime import datetime, timezone
from sqlite3 import Connection
from typing import NamedTuple

import msgspec

from edge_runtime.protocol.messages import MAX_INTEGER, ContextValue, Verdict
from edge_runtime.protocol.replies import Bucket, Counts, Found, Hit, LotCounts, Lots, Refused
from edge_runtime.protocol.requests import GetCounts, GetLots, Search
from edge_runtime.storage.index import MILLISECONDS, SERIAL_KEY
from edge_runtime.storage.journal import decode_result

MAX_PROBE_ROWS = 20_000
"""Rows are counted up to this many, to see which condition is the most selective."""
MAX_LOTS = 200

IN_SEQ_RANGE = "d.seq BETWEEN :first AND :last"

Parameters = dict[str, object]


class _Plan(NamedTuple):
    """The rows `d` to scan. Those of `entries` and `images` describe their result."""

    table: str
    access: str
    condition: str

    @property
    def entry(self) -> str:
        return "e" if self.table == "contexts" else "d"

    @property
    def source(self) -> str:
        join = " CROSS JOIN entries e NOT INDEXED ON e.seq = d.seq" if self.entry == "e" else ""
        return f"{self.table} d {self.access}{join}"


def search_results(database: Connection, request: Search) -> Found:
    request = msgspec.structs.replace(request, context=_resolve_context(database, request))
    parameters = _bind_parameters(database, request)
    by_certainty = request.order == "doubtful"
    certainty = "d.certainty" if by_certainty else "0"
    plan = _choose_plan(database, request, parameters)
    rows = database.execute(
        f"""SELECT seq, hit.certainty, shelf, CAST(body AS BLOB) FROM (
            SELECT d.seq AS seq, {certainty} AS certainty
            FROM {plan.source} WHERE {" AND ".join(_build_conditions(request, plan))}
            ORDER BY {"d.certainty, " * by_certainty} d.seq DESC LIMIT :limit + 1
        ) AS hit LEFT JOIN journal.results USING (seq) LEFT JOIN images USING (seq)
        ORDER BY hit.certainty, seq DESC""",
        parameters,
    ).fetchall()
    page = rows[: request.limit]
    hits = [
        Hit(result=result, image=category is not None, kept=category == "kept")
        for seq, _, category, body in page
        if (result := decode_result(seq, body))
    ]
    cursor = f"{page[-1][0]} {page[-1][1]!r}" if len(rows) > len(page) else None
    return Found(hits=hits, cursor=cursor)


def _resolve_context(database: Connection, request: Search) -> dict[str, ContextValue]:
    """Return the entries to match in the table `contexts`, spelt as they are stored."""
    context = request.context | ({} if request.serial is None else {SERIAL_KEY: request.serial})
    if not request.ignore_case:
        return context
    resolved: dict[str, ContextValue] = {}
    for key, value in context.items():
        stored_key = _find_spelling(database, "key", key)
        resolved[stored_key] = _find_spelling(database, "value", str(value), stored_key)
    return resolved


def _find_spelling(database: Connection, column: str, text: str, key: str | None = None) -> str:
    """Return `text` if `column` holds it, or else a stored variant in another letter case.

    Variants are extended one character at a time, so each probe is a seek in the primary key.
    """
    scope = "" if key is None else "key = :key AND"
    query = f"SELECT 1 FROM contexts WHERE {scope} {column} BETWEEN :low AND :high LIMIT 1"

    def is_stored(low: str, high: str) -> bool:
        return bool(database.execute(query, {"key": key, "low": low, "high": high}).fetchone())

    prefixes = [""]
    for character in text:
        variants = dict.fromkeys([character, character.lower(), character.upper()])
        extended = (prefix + variant for prefix in prefixes for variant in variants)
        prefixes = [prefix for prefix in extended if is_stored(prefix, prefix + "\U0010ffff")]
    return next((spelling for spelling in prefixes if is_stored(spelling, spelling)), text)


def _bind_parameters(database: Connection, request: Search) -> Parameters:
    parameters: Parameters = {"label": request.label, "trigger_id": request.trigger_id}
    parameters |= {f"verdict{n}": verdict for n, verdict in enumerate(request.verdicts)}
    for n, (key, value) in enumerate(request.context.items()):
        parameters |= {f"key{n}": key, f"value{n}": value}
    since, until = (
        database.execute(f"SELECT {MILLISECONDS.format('?')}", (at.isoformat(),)).fetchone()[0]
        if at
        else default
        for at, default in [(request.since, -MAX_INTEGER), (request.until, MAX_INTEGER)]
    )
    first, last = database.execute(
        "SELECT coalesce(min(first), 1), coalesce(max(last), 0) FROM spans "
        "WHERE minute BETWEEN ? / 60000 AND ? / 60000",
        (since, until),
    ).fetchone()
    seq, certainty = _parse_cursor(request.cursor)
    if request.order == "newest":
        last = min(last, seq - 1)
    parameters |= {"since": since, "until": until, "first": first, "last": last}
    return parameters | {"seq": seq, "certainty": certainty, "limit": request.limit}


def _parse_cursor(cursor: str | None) -> tuple[int, float]:
    try:
        seq, certainty = (cursor or f"{MAX_INTEGER} -1").split()
        return max(0, min(int(seq), MAX_INTEGER)), float(certainty)
    except ValueError as error:
        raise Refused("bad_request", f"`cursor` {cursor!r} is not from an earlier page.") from error


def _format_verdict_placeholders(request: Search) -> str:
    return ", ".join(f":verdict{n}" for n in range(len(request.verdicts)))


def _choose_plan(database: Connection, request: Search, parameters: Parameters) -> _Plan:
    """Choose the most selective index. SQLite has no statistics, and may scan every row."""
    if request.order == "doubtful":
        after_cursor = "d.certainty >= :certainty AND (d.certainty > :certainty OR d.seq < :seq)"
        return _Plan("images", "INDEXED BY by_doubt", after_cursor)
    plans = []
    if request.kept:
        plans.append(_Plan("images", "INDEXED BY by_shelf", "d.shelf = 'kept'"))
    if request.with_image:
        plans.append(_Plan("images", "NOT INDEXED", "1"))
    if request.trigger_id is not None:
        plans.append(_Plan("entries", "INDEXED BY by_trigger", "d.trigger_id = :trigger_id"))
    if request.label is not None:
        plans.append(_Plan("entries", "INDEXED BY by_label", "d.label = :label"))
    if request.verdicts:
        has_verdict = f"d.verdict IN ({_format_verdict_placeholders(request)})"
        plans.append(_Plan("entries", "INDEXED BY by_verdict", has_verdict))
    for n in range(len(request.context)):
        plans.append(_Plan("contexts", "", f"d.key = :key{n} AND d.value = :value{n}"))

    def count_rows(plan: _Plan) -> int:
        rows = (
            f"SELECT 1 FROM {plan.table} d {plan.access} WHERE {plan.condition} AND {IN_SEQ_RANGE}"
        )
        query = f"SELECT count(*) FROM ({rows} LIMIT {MAX_PROBE_ROWS})"
        return int(database.execute(query, parameters).fetchone()[0])

    return min(plans, key=count_rows, default=_Plan("entries", "NOT INDEXED", "1"))


def _build_conditions(request: Search, plan: _Plan) -> list[str]:
    category = (
        "d.shelf" if plan.table == "images" else "(SELECT shelf FROM images WHERE seq = d.seq)"
    )
    entry = f"+{plan.entry}"  # The plus keeps SQLite from changing the plan for a condition.
    optional = {
        f"{entry}.at >= :since": request.since is not None,
        f"{entry}.at < :until": request.until is not None,
        f"{entry}.verdict IN ({_format_verdict_placeholders(request)})": bool(request.verdicts),
        f"{entry}.label = :label": request.label is not None,
        f"{entry}.trigger_id = :trigger_id": request.trigger_id is not None,
        f"{entry}.verdict IS NOT NULL": plan.table == "images",
        f"+{category} IS NOT NULL": request.with_image,
        f"+{category} IS 'kept'": request.kept is True,
        f"+{category} IS NOT 'kept'": request.kept is False,
    }
    contexts = [
        f"EXISTS (SELECT 1 FROM contexts WHERE key = :key{n} AND value = :value{n} AND seq = d.seq)"
        for n in range(len(request.context))
    ]
    return [
        plan.condition,
        IN_SEQ_RANGE,
        *(text for text, is_used in optional.items() if is_used),
        *contexts,
    ]


def count_results(database: Connection, request: GetCounts) -> Counts:
    first, end = _get_minute_range(request)
    starts = range(first, end, request.bucket_minutes)
    verdicts: list[Counter[Verdict]] = [Counter() for _ in starts]
    labels: list[Counter[str]] = [Counter() for _ in starts]
    for bucket, verdict, label, result_count in database.execute(
        "SELECT (minute - :first) / :width, verdict, label, sum(n) FROM counts "
        "WHERE minute >= :first AND minute < :end GROUP BY 1, 2, 3",
        {"first": first, "end": end, "width": request.bucket_minutes},
    ):
        verdicts[bucket][verdict] += result_count
        if label and verdict != "fault":
            labels[bucket][label] += result_count
    return Counts(
        buckets=[
            Bucket(start=datetime.fromtimestamp(60 * minute, timezone.utc), verdicts=v, labels=n)
            for minute, v, n in zip(starts, verdicts, labels, strict=True)
        ]
    )


def count_lots(database: Connection, request: GetLots) -> Lots:
    """Count by lot, latest first. Lots beyond MAX_LOTS are counted with the results without one."""
    lots: dict[str | None, LotCounts] = {}
    for lot, verdict, label, result_count in database.execute(
        "SELECT lot, verdict, label, sum(n) FROM counts WHERE minute >= ? AND minute < ? "
        "GROUP BY 1, 2, 3 ORDER BY max(minute) DESC, lot DESC",
        _get_minute_range(request),
    ):
        name = lot if lot and (lot in lots or len(lots) < MAX_LOTS) else None
        counts = lots.setdefault(name, LotCounts(lot=name, verdicts={}, rejects={}))
        counts.verdicts[verdict] = counts.verdicts.get(verdict, 0) + result_count
        if verdict == "reject":
            counts.rejects[label] = counts.rejects.get(label, 0) + result_count
    return Lots(lots=list(lots.values()))


def _get_minute_range(request: GetCounts | GetLots) -> tuple[int, int]:
    first_minute = max(0, math.floor(request.since.timestamp() / 60))
    return first_minute, math.ceil(request.until.timestamp() / 60)
