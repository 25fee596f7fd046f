import shutil
from contextlib import closing

import pytest

from edge_runtime import UserError
from edge_runtime.storage import state_directory as storage
from edge_runtime.storage.state_directory import StateDirectory, get_default_directory


def commit_seqs(directory, count, monkeypatch):
    """Commit `count` seqs, and return the state as a killed process leaves it."""
    monkeypatch.setattr(storage, "SHARED_MEMORY", directory / "memory")
    monkeypatch.setattr(storage, "RESERVED_COUNT", 100)
    (directory / "memory").mkdir()
    state = StateDirectory(directory / "live")
    for expected in range(1, count + 1):
        state.commit_seq(state.next_seq())
        assert state.seq == expected
    (directory / "seq.json").write_bytes((directory / "live/seq.json").read_bytes())
    state._lock.release()
    return state


@pytest.mark.parametrize("count", [1, 100, 101])
def test_seq_has_no_gap_after_kill(tmp_path, monkeypatch, count):
    commit_seqs(tmp_path, count, monkeypatch)
    with closing(StateDirectory(tmp_path)) as restarted:
        assert restarted.next_seq() == count + 1
    assert not list((tmp_path / "memory").iterdir())


@pytest.mark.parametrize("count", [1, 100, 101])
def test_seq_is_not_reused_after_power_cut(tmp_path, monkeypatch, count):
    commit_seqs(tmp_path, count, monkeypatch)
    shutil.rmtree(tmp_path / "memory")
    with closing(StateDirectory(tmp_path)) as restarted:
        assert restarted.next_seq() > count


def test_seq_stops_at_the_reservation_after_disk_failure(tmp_path, monkeypatch):
    state = commit_seqs(tmp_path, 99, monkeypatch)
    shutil.rmtree(tmp_path / "live")
    state.commit_seq(state.next_seq())
    with pytest.raises(FileNotFoundError):
        state.next_seq()


@pytest.mark.parametrize("content", ["", "{}", '{"format": 1, "reserved": -5}'])
def test_corrupt_seq_file_is_refused(tmp_path, content):
    (tmp_path / "seq.json").write_text(content)
    with pytest.raises(UserError, match="above every seq published"):
        StateDirectory(tmp_path)


def test_default_directory_is_unique_per_station_name():
    directories = {get_default_directory(name).resolve() for name in ["a", ".", "..", "%2E"]}
    assert len(directories) == 4
    assert len({directory.parent for directory in directories}) == 1
