"""A real `edge-ctl screen`, and waiting for what its pages show."""

from datetime import datetime, timezone
from pathlib import Path

from playwright.sync_api import Page, expect

from edge_runtime.client import Link, Search
from edge_runtime.protocol.messages import Result
from tests.support.processes import BIN, RunningProcess, find_free_port, wait_until
from tests.support.stations import Station

NOON = datetime(2030, 5, 17, 12, tzinfo=timezone.utc)


def create_result(seq: int, **changes) -> Result:
    fields = {"verdict": "pass", "station": "s", "captured_at": NOON} | changes
    times = {"processing_ms": 1, "latency_ms": 1}
    return Result(seq=seq, model="m", source="0", frame=0, skipped_before=0, **times, **fields)


class Screen:
    def __init__(self, directory: Path, links: list[Link], *options) -> None:
        self.state, self.port = directory / "screen", find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        sockets = [text for n in links for text in ("--publish", n.publish, "--control", n.control)]
        self._arguments = ["--port", self.port, "--state", self.state, *sockets, *options]
        self._log = directory / "screen.log"

    def __enter__(self) -> "Screen":
        self.running = RunningProcess([BIN / "edge-ctl", "screen", *self._arguments], self._log)
        wait_until(lambda: self.running.log or self.running.process.poll(), "the screen serves")
        assert self.url in self.running.log, self.running.log
        return self

    def __exit__(self, *_) -> None:
        self.running.end()
        assert "Exception" not in self.running.log

    def restart(self) -> None:
        self.__exit__()
        self.__enter__()


def wait_for_word(page: Page, text: str, slot: str = "#verdict") -> None:
    expect(page.locator(f"{slot} .word")).to_have_text(text)


def wait_for_images(station: Station, count: int) -> None:
    search = Search(with_image=True, limit=1000)
    wait_until(lambda: len(station.client.search(search).hits) >= count, "images are archived")


def press_decision_key(page: Page, key: str) -> None:
    """Press a key once its button is enabled, and wait for the next page."""
    expect(page.locator(f"[data-key~='{key.lower()}']")).to_be_enabled()
    with page.expect_navigation():
        page.keyboard.press(key)


def add_class(page: Page, name: str) -> None:
    page.get_by_label("New class").fill(name)
    with page.expect_navigation():
        page.keyboard.press("Enter")
