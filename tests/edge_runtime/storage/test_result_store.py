"""The journal, its index and the archive, without a station process."""

import random
import sqlite3
import threading
from collections import Counter
from contextlib import closing
from datetime import datetime, timedelta, timezone
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_runtime import Result, UserError
from edge_runtime.common.images import encode_image
from edge_runtime.inspection.heatmap import Inspection
from edge_runtime.protocol.messages import CameraResult
from edge_runtime.protocol.replies import Refused
from edge_runtime.protocol.requests import GetCounts, GetLots, Search
from edge_runtime.storage import archive as archive_module
from edge_runtime.storage import index as index_module
from edge_runtime.storage import result_store as store_module
from edge_runtime.storage.database import open_database
from edge_runtime.storage.error_latch import ErrorLatch
from edge_runtime.storage.image_store import EncodedImage, ImageStore
from edge_runtime.storage.journal import CHECKPOINT_WRITES, Journal, find_gaps
from edge_runtime.storage.result_store import ResultStore
from tests.support.processes import wait_until

START = datetime(2027, 1, 1, tzinfo=timezone.utc)
VERDICTS = ["pass", "reject", "review", "fault"]
LABELS = ["good", "rust", "o'%_"]
LARGE_QUOTA = 10**9
IMAGE = EncodedImage(b"png", b"jpg")


def create_result(seq, verdict="pass", **fields):
    fields = {
        "captured_at": START,
        "processing_ms": 1,
        "latency_ms": 1,
        "skipped_before": 0,
    } | fields
    return Result(seq=seq, verdict=verdict, station="s", model="m", source="x", frame=0, **fields)


def append_results(store, *results, image=False):
    for result in results:
        assert store.append(result.seq, msgspec.json.encode(result))
        if image:
            store.image_store.write(result.verdict, result.seq, {None: IMAGE})
            store.add_image(result.seq)


def drain_retention(store):
    while store.enforce_retention():
        pass


def search_seqs(store, **conditions):
    """Return the seq of every hit, from all pages."""
    seqs, cursor = [], None
    while True:
        page = store.search(Search(**conditions, cursor=cursor))
        seqs += [hit.result.seq for hit in page.hits]
        if (cursor := page.cursor) is None:
            return seqs


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """A journal whose clock is stepped back, in which every third result has an image."""
    rng = random.Random(0)
    results = [
        create_result(
            seq,
            rng.choice(VERDICTS),
            label=rng.choice([*LABELS, None]),
            reason=rng.choice([None, None, "unfamiliar"]),
            confidence=rng.choice([None, 0.5, 0.7, 0.123457]),
            trigger_id=rng.choice([None, 0, 1]),
            context=rng.choice([None, {"lot": "a"}, {"lot": "b", "coil": 7}]),
            captured_at=START + timedelta(seconds=7 * (seq % 100)),
        )
        for seq in range(1, 151)
    ]
    with closing(
        ResultStore(tmp_path_factory.mktemp("records"), LARGE_QUOTA, LARGE_QUOTA)
    ) as store:
        for result in results:
            append_results(store, result, image=result.seq % 3 == 0)
            if result.seq % 9 == 0:
                store.keep(result.seq, True)
        yield store, results


TIMESTAMPS = st.integers(-10, 750).map(lambda seconds: START + timedelta(seconds=seconds))
CONDITIONS = {
    "since": (TIMESTAMPS, lambda r, at: r.captured_at >= at),
    "until": (TIMESTAMPS, lambda r, at: r.captured_at < at),
    "verdicts": (
        st.lists(st.sampled_from(VERDICTS), min_size=1, max_size=4),
        lambda r, verdicts: r.verdict in verdicts,
    ),
    "label": (st.sampled_from([*LABELS, "%"]), lambda r, label: r.label == label),
    "trigger_id": (st.integers(0, 2), lambda r, number: r.trigger_id == number),
    "context": (
        st.sampled_from([{"lot": "a"}, {"coil": 7, "lot": "b"}, {"coil": 7, "lot": "a"}]),
        lambda r, context: context.items() <= (r.context or {}).items(),
    ),
    "with_image": (st.just(True), lambda r, _: r.seq % 3 == 0),
    "kept": (st.booleans(), lambda r, kept: (r.seq % 9 == 0) == kept),
    "order": (st.just("doubtful"), lambda r, _: r.seq % 3 == 0),
}


@given(st.data(), st.sets(st.sampled_from(list(CONDITIONS)), max_size=3), st.integers(5, 60))
def test_search_equals_a_plain_filter(history, data, names, limit):
    store, results = history
    conditions = {name: data.draw(CONDITIONS[name][0]) for name in sorted(names)}
    expected = [
        r for r in results[::-1] if all(CONDITIONS[n][1](r, v) for n, v in conditions.items())
    ]
    if "order" in conditions:
        expected.sort(key=lambda r: 0 if r.reason else r.confidence or 2)
    assert search_seqs(store, **conditions, limit=limit) == [r.seq for r in expected]


def test_counts_are_grouped_by_bucket(history):
    store, results = history
    span = timedelta(minutes=5)
    request = GetCounts(since=START - span, until=START + 3 * span, bucket_minutes=5)
    buckets = store.count(request).buckets
    assert [bucket.start for bucket in buckets] == [START + n * span for n in range(-1, 3)]
    for bucket in buckets:
        members = [r for r in results if bucket.start <= r.captured_at < bucket.start + span]
        assert bucket.verdicts == Counter(r.verdict for r in members)
        assert bucket.labels == Counter(
            r.label for r in members if r.label and r.verdict != "fault"
        )


@given(st.sets(st.integers(11, 30)))
def test_find_gaps_returns_exactly_the_absent_seqs(present):
    missing = [
        n for first, last in find_gaps(sorted(present), 10, 30) for n in range(first, last + 1)
    ]
    assert missing == sorted(set(range(11, 31)) - present)


def test_retention_evicts_only_the_verdict_over_quota_and_bounds_file_size(tmp_path):
    with closing(ResultStore(tmp_path, 10**6, LARGE_QUOTA)) as store:
        append_results(
            store, create_result(1, "reject"), create_result(2), create_result(3), image=True
        )
        store.keep(2, True)
        sizes, last = [], 3
        for _ in range(3):
            append_results(
                store,
                *map(create_result, range(last + 1, (last := last + 4 * CHECKPOINT_WRITES) + 1)),
            )
            drain_retention(store)
            sizes.append(sum(path.stat().st_size for path in tmp_path.glob("journal.db*")))
        assert sizes[2] < 1.1 * sizes[1]
        remaining = [result.seq for result in store.read(0, last, 1000)[0]]
        assert remaining == [1, 2, *range(remaining[2], last + 1)]
        assert (
            150_000 < len(remaining) * len(msgspec.json.encode(create_result(last))) * 1.5 < 250_000
        )
        [bucket] = store.count(GetCounts(since=START, until=START + timedelta(minutes=1))).buckets
        assert bucket.verdicts == {"reject": 1, "pass": last - 1}


def test_retention_applies_a_quota_per_category_and_spares_kept_images(tmp_path):
    with closing(ResultStore(tmp_path, LARGE_QUOTA, 5 * 3 * 8192)) as store:
        append_results(
            store,
            create_result(1, "review"),
            *(create_result(n, "reject") for n in range(2, 11)),
            image=True,
        )
        for seq in (2, 3, 4):
            store.keep(seq, True)
        with pytest.raises(Refused, match="Release some"):
            store.keep(5, True)
        drain_retention(store)
        assert search_seqs(store, with_image=True) == [10, 9, 8, 4, 3, 2, 1]
        store.keep(2, False)
        drain_retention(store)
        assert {int(path.stem) for path in tmp_path.glob("archive/*/*")} == {10, 9, 8, 4, 3, 1}


def corrupt_file(path: Path, start: int):
    with path.open("r+b") as file:
        file.seek(start)
        file.write((path.stat().st_size - start) * b"\xff")


@pytest.mark.parametrize("start", [0, 3 * 4096], ids=["header", "pages"])
@pytest.mark.parametrize("name", ["index.db", "journal.db"])
def test_corrupt_database_is_replaced(tmp_path, name, start):
    with closing(ResultStore(tmp_path, LARGE_QUOTA, LARGE_QUOTA)) as store:
        append_results(store, *map(create_result, range(1, 100)))
        append_results(store, create_result(100, "reject"), image=True)
        store.keep(100, True)
        drain_retention(store)
    corrupt_file(tmp_path / name, start)
    with closing(ResultStore(tmp_path, LARGE_QUOTA, LARGE_QUOTA)) as store:
        for _ in range(2):
            drain_retention(store)
        append_results(store, create_result(101))
        assert search_seqs(store) == ([101] if name == "journal.db" else list(range(101, 0, -1)))
        assert search_seqs(store, kept=True) == ([] if name == "journal.db" else [100])
        assert store.read_image(100, ".png") == b"png"


def test_corrupt_row_is_omitted(tmp_path):
    with closing(ResultStore(tmp_path, LARGE_QUOTA, LARGE_QUOTA)) as store:
        append_results(store, create_result(1), create_result(3))
        store.append(2, b'{"verdict": "pa\xff')
        assert store.read(0, 3, 10) == ([create_result(1), create_result(3)], 3)
        assert search_seqs(store) == [3, 1]


def test_newer_format_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "journal.db")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(UserError, match=r"format 99.*Upgrade"):
        ResultStore(tmp_path, LARGE_QUOTA, LARGE_QUOTA)


def test_archive_samples_passes_and_rate_limits_faults(tmp_path, monkeypatch):
    monkeypatch.setattr(archive_module, "BURST_IMAGES", 5)
    monkeypatch.setattr(archive_module, "IMAGES_PER_SECOND", 0)
    written, image = [], np.zeros((4, 4), np.uint16)
    with closing(archive_module.Archive(ImageStore(tmp_path), 10, written.append)) as archive:
        for seq, verdict in enumerate(20 * ["pass"] + 20 * ["fault"] + ["reject"], 1):
            archive.offer_views(
                result := create_result(seq, verdict), {None: Inspection(result, image)}
            )
    assert written == [1, 11, 21, 22, 23, 24, 25, 41]
    assert archive.dropped == 15
    assert "fault image of result 40 was dropped" in archive.error_latch.detail


def test_archive_has_no_rate_limit_for_rejects_and_alarms_on_overflow(tmp_path, monkeypatch):
    monkeypatch.setattr(archive_module, "BURST_IMAGES", 1)
    monkeypatch.setattr(
        archive_module, "PRIORITY_BACKLOG_BYTES", 9 * archive_module.MIN_IMAGE_BYTES
    )
    written, unblocked = [], threading.Event()

    def record_written(seq):
        unblocked.wait()
        written.append(seq)

    with closing(archive_module.Archive(ImageStore(tmp_path), 1, record_written)) as archive:
        details = []
        for seq in range(1, 12):
            result = create_result(seq, "reject")
            archive.offer_views(result, {None: Inspection(result, np.zeros((4, 4), np.uint8))})
            details.append(archive.error_latch.detail)
        unblocked.set()
    assert written == list(range(1, 11))
    assert details[:10] == [None] * 10
    assert "reject image of result 11 was dropped" in details[10]


def test_archive_retries_an_image_until_the_disk_recovers(tmp_path):
    (tmp_path / "reject").touch()
    written = []
    with closing(archive_module.Archive(ImageStore(tmp_path), 1, written.append)) as archive:
        archive.offer_views(
            result := create_result(1, "reject"),
            {None: Inspection(result, np.zeros((4, 4), np.uint8))},
        )
        wait_until(lambda: archive.error_latch.detail, "the alarm is raised")
        (tmp_path / "reject").unlink()
        wait_until(lambda: written == [1], "the image is written")


def test_journal_alarm_persists_until_the_backlog_is_written(tmp_path):
    with closing(ResultStore(tmp_path, LARGE_QUOTA, LARGE_QUOTA)) as store:
        store._journal._writer.execute("PRAGMA query_only = ON")
        assert not store.append(1, msgspec.json.encode(create_result(1)))
        store.error_latch = ErrorLatch()
        drain_retention(store)
        assert "cannot be used" in store.error_latch.detail

        store._journal._writer.execute("PRAGMA query_only = OFF")
        assert not store.append(2, msgspec.json.encode(create_result(2)))
        store.error_latch = ErrorLatch()
        drain_retention(store)
        assert store.error_latch.detail is None
        assert search_seqs(store) == [2, 1]


def test_queries_are_refused_while_the_index_is_incomplete(tmp_path, monkeypatch):
    monkeypatch.setattr(index_module, "BATCH_SIZE", 10)
    monkeypatch.setattr(store_module, "INDEX_WAIT_S", 0)
    with closing(ResultStore(tmp_path, LARGE_QUOTA, LARGE_QUOTA)) as store:
        append_results(store, *map(create_result, range(1, 26)))
        store.image_store.write("pass", 25, {None: IMAGE})
        with pytest.raises(Refused, match="reached result 10 of 25"):
            store.search(Search())
        with pytest.raises(Refused, match="reached result 20 of 25"):
            store.count(GetCounts(since=START, until=START + timedelta(minutes=1)))
        assert search_seqs(store, with_image=True) == [25]


def test_only_the_writer_connection_checkpoints_the_journal(tmp_path):
    with closing(Journal(tmp_path / "journal.db")) as journal:
        for seq in range(CHECKPOINT_WRITES):
            journal.append(seq, b"{}")
        reader_statements, size_before = [], (tmp_path / "journal.db").stat().st_size
        journal._reader.set_trace_callback(reader_statements.append)
        journal.sync()
        assert (tmp_path / "journal.db").stat().st_size > size_before
        assert reader_statements == []


def test_archive_stores_keeps_and_evicts_every_camera_of_a_part(tmp_path):
    cameras = {
        name: CameraResult(verdict=verdict, model="m", source=name, frame=0)
        for name, verdict in [("../side", "reject"), ("top", "pass"), ("blind", "reject")]
    }
    views = {"top": np.full((4, 4), 1, np.uint8), "../side": np.full((4, 4), 2, np.uint8)}
    results = [create_result(seq, "reject", camera="blind", cameras=cameras) for seq in (1, 2, 3)]
    with closing(ResultStore(tmp_path, LARGE_QUOTA, 5 * 4 * 4096)) as store:
        append_results(store, *results)
        with closing(archive_module.Archive(store.image_store, 1, lambda _: None)) as archive:
            for result in results:
                archive.offer_views(result, {n: Inspection(result, views.get(n)) for n in cameras})
        store.keep(1, True)
        drain_retention(store)
        assert search_seqs(store, with_image=True) == [3, 1]
        assert store.read_image(1, ".png", "top") == encode_image(views["top"], ".png")
        assert store.read_image(3, ".png") == encode_image(views["../side"], ".png")
        with pytest.raises(Refused, match="result 3 from the camera 'blind'"):
            store.read_image(3, ".png", "blind")
    assert len(list(tmp_path.glob("archive/*/*"))) == 2


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({"serial": "007"}, [1]),
        ({"serial": "7"}, []),
        ({"serial": "SN-ä"}, []),
        ({"serial": "SN-ä", "ignore_case": True}, [2]),
        ({"serial": "SN-", "ignore_case": True}, []),
        ({"context": {"LOT": "a7"}, "ignore_case": True}, [2, 1]),
        ({"context": {"lot": "b8"}, "ignore_case": True}, [4]),
        ({"context": {"lot": "A7"}, "serial": "007", "with_image": True}, [1]),
    ],
)
def test_search_matches_serials_and_letter_case(tmp_path, conditions, expected):
    with closing(ResultStore(tmp_path, LARGE_QUOTA, LARGE_QUOTA)) as store:
        parts = [("007", "A7"), ("sn-Ä", "A7"), (None, "B8"), (None, "b8")]
        for seq, (serial, lot) in enumerate(parts, 1):
            append_results(
                store, create_result(seq, serial=serial, context={"lot": lot}), image=True
            )
        assert search_seqs(store, **conditions) == expected


def test_lot_counts_equal_a_plain_count(history):
    store, results = history
    lots = store.count_lots(GetLots(since=START, until=START + timedelta(hours=1))).lots
    assert {counts.lot for counts in lots} == {"a", "b", None}
    for counts in lots:
        members = [r for r in results if (r.context or {}).get("lot") == counts.lot]
        assert counts.verdicts == Counter(r.verdict for r in members)
        assert counts.rejects == Counter(r.label or "" for r in members if r.verdict == "reject")


def test_index_of_format_1_keeps_its_counts(tmp_path):
    with closing(open_database(tmp_path / "index.db", [index_module.SCHEMA])) as database:
        row = int(START.timestamp() // 60), "reject", "rust", 5
        database.execute("INSERT INTO counts VALUES (?, ?, ?, ?)", row)
    with closing(ResultStore(tmp_path, LARGE_QUOTA, LARGE_QUOTA)) as store:
        append_results(store, create_result(6, context={"Lot": 7}))
        lots = store.count_lots(GetLots(since=START, until=START + timedelta(hours=1))).lots
    assert [(c.lot, c.verdicts) for c in lots] == [("7", {"pass": 1}), (None, {"reject": 5})]


def test_result_is_not_indexed_before_it_is_published(tmp_path):
    published = []
    with closing(ResultStore(tmp_path, LARGE_QUOTA, LARGE_QUOTA, lambda: len(published))) as store:
        append_results(store, create_result(1))
        drain_retention(store)
        append_results(store, create_result(1, "fault"))
        published.append(1)
        assert (search_seqs(store, verdicts=["pass"]), search_seqs(store, verdicts=["fault"])) == (
            [],
            [1],
        )
