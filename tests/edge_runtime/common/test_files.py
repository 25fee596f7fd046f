import os
import threading
from concurrent.futures import ThreadPoolExecutor

from edge_runtime.common.files import write_atomically


def test_two_threads_can_write_one_file_at_once(tmp_path, monkeypatch):
    both_writing, path = threading.Barrier(2), tmp_path / "image.png"
    monkeypatch.setattr(os, "fsync", lambda _: both_writing.wait(5))
    contents = [b"a" * 10, b"b" * 5]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(write_atomically, [path, path], contents))
    assert path.read_bytes() in contents
    assert list(tmp_path.iterdir()) == [path]
