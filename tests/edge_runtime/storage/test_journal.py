"""Nothing is lost and no seq is reused, whatever happens to the station, its disk or its clock."""

import os
import subprocess
from datetime import datetime, timedelta, timezone
from pathlib import Path

import pytest

from edge_runtime.client import Link, Missing, Replayed, Search, Silence, Subscriber
from edge_runtime.protocol import replies, requests
from edge_runtime.protocol.bus import QUEUE_LIMIT
from edge_runtime.protocol.messages import Heartbeat, Result
from tests.support.processes import wait_until
from tests.support.stations import DIRECTORY_SOURCE, LONG_DEADLINE, Station, collect_events_until


def iterate_seqs(events):
    """Yield the seqs that the events cover."""
    for event in events:
        if isinstance(event, Missing):
            yield from range(event.first, event.last + 1)
        elif isinstance(event, Result | Replayed):
            yield getattr(event, "result", event).seq


def test_journal_survives_a_kill_and_reuses_no_seq_after_corruption(tmp_path):
    with (
        Station(tmp_path, *DIRECTORY_SOURCE, *LONG_DEADLINE) as station,
        Subscriber(station.link, after=0) as subscriber,
    ):
        client = station.start().client
        results = [client.trigger(trigger_id) for trigger_id in range(30)]
        station.kill()
        events = collect_events_until(subscriber, lambda event: isinstance(event, Silence))

        station.start()
        retry = requests.Trigger(trigger_id=29, request_id=results[-1].request_id, retry=True)
        assert client.ask(retry, replies.Triggered).result == results[-1]
        results.append(client.trigger(29))
        assert station.read_journal() == results
        events += collect_events_until(
            subscriber, lambda e: isinstance(e, Heartbeat) and e.seq == 31
        )
        assert list(iterate_seqs(events)) == list(range(1, 32))
        assert not any(isinstance(event, Missing) for event in events)

        station.stop()
        (station.state / "journal.db").write_bytes(5000 * b"corrupt")
        result = station.start().wait_for_heartbeat(alarms=["journal"]).client.trigger(0)
        assert station.read_journal() == [Missing("line1", 1, 31), result]
        assert "The journal lacks seq 1 to 31" in station.ctl("replay").log
        assert (station.state / "journal.damaged.db").read_bytes() == 5000 * b"corrupt"


def test_stalled_subscriber_replays_from_two_stations(tmp_path):
    # A local socket buffers little, and collecting is quick, so the queue soon overflows.
    publish = f"ipc://@edge-inspect-test-{os.getpid()}"
    with (
        Station(tmp_path / "a", *DIRECTORY_SOURCE, "--collect", "--publish", publish) as fast,
        Station(tmp_path / "b", *DIRECTORY_SOURCE, *LONG_DEADLINE, name="line10") as slow,
        Subscriber(Link(publish, fast.link.control), slow.link, after=0) as subscriber,
    ):
        slow.launch()
        fast.start("--wait-for-subscribers", 1)
        slow.wait_for_heartbeat(ready=True).client.trigger(7)
        min_seq = QUEUE_LIMIT + 3000
        wait_until(lambda: fast.client.status().heartbeat.seq > min_seq, "the queue is full")
        events = collect_events_until(
            subscriber, lambda e: isinstance(e, Replayed) and e.result.seq >= min_seq
        )
        assert "pass" not in fast.client.status().verdicts
        assert fast.client.image(1)[0].result.reason == "no_model"
    results = [getattr(e, "result", e) for e in events if isinstance(e, Result | Replayed)]
    assert [r.seq for r in results if r.station == "line1"] == list(range(1, min_seq + 1))
    assert [r.trigger_id for r in results if r.station == "line10"] == [7]
    assert Result in map(type, events)


def test_full_disk_delays_the_journal_but_not_inspection(tmp_path):
    small_disk = [
        "unshare",
        "-Urm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=2m x state && exec "$@"',
        "-",
    ]
    (tmp_path / "state").mkdir()
    if subprocess.run([*small_disk, "true"], cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("this user cannot mount a small disk")
    with Station(tmp_path, *DIRECTORY_SOURCE, *LONG_DEADLINE, prefix=small_disk) as station:
        client = station.start().client
        first = client.trigger(0)
        filler = Path(f"/proc/{station.running.process.pid}/cwd/state/filler")
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(3 * 2**20))
        results = [client.trigger(trigger_id) for trigger_id in range(6)]
        assert [result.verdict for result in results] == 2 * ["reject", "reject", "pass"]
        assert [result.seq for result in results] == list(range(2, 8))
        assert not any(result.journalled for result in results)
        station.wait_for_heartbeat(alarms=["archive", "journal"], ready=True)
        assert station.read_journal() == [first, Missing("line1", 2, 7)]

        filler.unlink()
        station.wait_for_heartbeat(alarms=[])
        assert client.trigger(0).journalled
        assert [result.seq for result in client.replay()] == list(range(1, 9))
        hits = client.search(Search(verdicts=["reject"], with_image=True)).hits
        assert {2, 3, 5, 6} <= {hit.result.seq for hit in hits}


def test_clock_step_changes_no_deadline_or_order(tmp_path):
    if not (library := next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)):
        pytest.skip("libfaketime is not installed")
    clock = tmp_path / "clock"
    clock.write_text("+0")
    environment = {
        "LD_PRELOAD": str(library),
        "FAKETIME_TIMESTAMP_FILE": str(clock),
        "FAKETIME_NO_CACHE": "1",
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "FAKETIME_FORCE_MONOTONIC_FIX": "0",
        "NO_FAKE_STAT": "1",
    }
    with Station(tmp_path, *DIRECTORY_SOURCE, *LONG_DEADLINE, env=environment) as station:
        client, results = station.start().client, []
        for step in ["+0", "+2d", "-2d"]:
            clock.with_suffix(".new").write_text(step)
            clock.with_suffix(".new").replace(clock)
            results.append(client.trigger(0))
        now = datetime.now(timezone.utc)
        assert [round((r.captured_at - now) / timedelta(days=1)) for r in results] == [0, 2, -2]
        assert [result.verdict for result in results] == ["pass", "reject", "reject"]
        assert station.read_journal() == results
        past = client.search(Search(until=now))
        assert [hit.result for hit in past.hits] == [results[2], results[0]]
        with Subscriber(station.link) as subscriber:
            collect_events_until(subscriber, lambda event: isinstance(event, Heartbeat))
