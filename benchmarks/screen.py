"""What the operator's screen costs a station, and how quickly it searches a large journal.

    python -m benchmarks.screen [frames] [search] [--results N] [--seconds S] [--rounds R]

It trains a small model on synthetic surfaces unless --model and --source are given, and needs
Playwright and `chromium` on PATH.
"""

import argparse
import http.client
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import Path
from urllib.parse import urlencode

import msgspec
import numpy as np
from playwright.sync_api import sync_playwright

from benchmarks.commands import measure
from benchmarks.datasets import NEU_SHAPE
from benchmarks.figures import markdown
from edge_runtime.client import Client
from edge_runtime.common.images import encode_image
from edge_runtime.protocol.messages import Result, Verdict
from edge_runtime.storage.image_store import EncodedImage
from edge_runtime.storage.result_store import ResultStore
from examples.synthetic import CLASSES, draw_surface, write_dataset

VIEWER_COUNT, SIDE = 3, 200
POLLS = {"/1/now": 0.2, "/1/preview": 0.25, "/1/figures": 2.0}
"""The paths that the live page polls, with their periods in seconds."""
IMAGE_COUNT, REPEAT_COUNT, PART_S = 5000, 20, 0.1
TIMEOUT_S = 300


@dataclass(frozen=True)
class Setup:
    """The addresses of one station and its screen."""

    directory: Path
    port: int

    @property
    def control(self) -> str:
        return f"ipc://{self.directory}/control"

    def run_command(self, *arguments: object, state: str) -> AbstractContextManager[None]:
        sockets = "--publish", f"ipc://{self.directory}/results", "--control", self.control
        return _run_process(*arguments, *sockets, "--state", self.directory / state)

    def fetch_page(self, path: str) -> bytes | None:
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            with suppress(ConnectionError):
                connection.request("GET", path)
                response = connection.getresponse()
                return response.read() if response.status == 200 else None
            return None

    @contextmanager
    def run_screen(self) -> Iterator[None]:
        with self.run_command("edge-ctl", "screen", "--port", self.port, state="screen"):
            deadline = time.monotonic() + TIMEOUT_S
            while not self.fetch_page("/1/results"):
                if time.monotonic() > deadline:
                    sys.exit("The screen does not reach the station.")
                time.sleep(0.2)
            yield


@contextmanager
def _run_process(command: object, *arguments: object) -> Iterator[None]:
    program = Path(sys.executable).with_name(str(command))
    with subprocess.Popen([program, *map(str, arguments)]) as process:
        try:
            yield
        finally:
            process.terminate()


@contextmanager
def create_setup() -> Iterator[Setup]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory:
        yield Setup(Path(directory), port)


@contextmanager
def run_browsers(setup: Setup) -> Iterator[None]:
    with setup.run_screen(), sync_playwright() as playwright:
        for _ in range(VIEWER_COUNT):
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1024, "height": 600})
            page.goto(f"http://127.0.0.1:{setup.port}/")
            page.wait_for_selector(".picture img")
        yield


@contextmanager
def simulate_panels(setup: Setup) -> Iterator[None]:
    """The browsers' requests without their drawing, as when each panel is a computer."""
    done, rng = threading.Event(), np.random.default_rng(0)

    def poll_path(path: str, period_s: float) -> None:
        # A fixed period would fall on every other frame or on none, for the whole run.
        while not done.wait(period_s * rng.uniform(0.5, 1.5)):
            setup.fetch_page(path)

    with setup.run_screen():
        for job in [*POLLS.items()] * VIEWER_COUNT:
            threading.Thread(target=poll_path, args=job, daemon=True).start()
        yield
        done.set()


def measure_frame_time(model: Path, source: Path, fps: float, seconds: float, rounds: int) -> None:
    """The conditions are interleaved, so that a change in machine speed affects all equally."""
    conditions: dict[str, Callable[[Setup], AbstractContextManager[None]]] = {
        "No screen": lambda _: nullcontext(),
        "Three panels' requests, drawn elsewhere": simulate_panels,
        "Three browsers on the station's machine": run_browsers,
    }
    times: dict[str, list[list[float]]] = defaultdict(list)
    options = "--model", model, "--source", source, "--loop", "--fps", fps, "--backend", "cpu"
    with (
        create_setup() as setup,
        setup.run_command("edge-infer", *options, state="station"),
        Client(setup.control, timeout_s=TIMEOUT_S) as client,
    ):
        client.status()
        for name, condition in [*conditions.items()] * rounds:
            with condition(setup):
                time.sleep(seconds / 5)
                first = client.status().heartbeat.seq
                time.sleep(seconds)
                results = client.replay(first, client.status().heartbeat.seq)
                times[name].append([r.processing_ms for r in results if isinstance(r, Result)])
    baseline_ms, rows = np.median(np.concatenate(times["No screen"])), []
    for name, runs in times.items():
        all_ms, medians = np.concatenate(runs), [np.median(run) for run in runs]
        median, p99 = np.percentile(all_ms, [50, 99])
        median_text = f"{median:.2f} ({min(medians):.2f} to {max(medians):.2f})"
        rows.append(
            [name, len(all_ms), median_text, f"{median / baseline_ms - 1:+.1%}", f"{p99:.1f}"]
        )
    print(markdown(["Condition", "Frames", "Median ms (rounds)", "Change", "99% ms"], rows))


def fill_journal(state: Path, count: int, start: datetime) -> None:
    """Ten parts a second in lots of 5,000; 3% are rejected and 0.5% go to review."""
    state.mkdir()
    rng, store = np.random.default_rng(0), ResultStore(state, 2**40, 2**40)
    pixels, archived = draw_surface("pits", rng, 32), []
    for seq, sample in enumerate(rng.random(count).tolist(), 1):
        verdict: Verdict = "review" if sample < 0.005 else "reject" if sample < 0.035 else "pass"
        label, confidence = CLASSES[0 if verdict == "pass" else 1 + seq % 3], 0.6 + sample / 3
        result = Result(
            verdict=verdict,
            label=label,
            confidence=confidence,
            probabilities=dict.fromkeys(CLASSES, (1 - confidence) / 3) | {label: confidence},
            station="station",
            model="0" * 16,
            seq=seq,
            source="0",
            frame=seq,
            trigger_id=seq % 65_536,
            skipped_before=0,
            context={"lot": f"L{seq // 5000}"},
            captured_at=start + timedelta(seconds=PART_S * seq),
            processing_ms=10,
            latency_ms=12,
        )
        store.append(seq, msgspec.json.encode(result))
        if verdict != "pass":
            archived.append((verdict, seq))
        if seq % 5000 == 0:
            store.enforce_retention()
    while store.enforce_retention():
        pass
    for verdict, seq in archived[-IMAGE_COUNT:]:
        image = EncodedImage(encode_image(pixels, ".png"), encode_image(pixels, ".jpg"))
        store.image_store.write(verdict, seq, {None: image})
        store.add_image(seq)
    store.close()


def measure_search(model: Path, source: Path, count: int) -> None:
    """From the browser's request to the whole page, through the screen and a real station."""
    start = datetime.now(timezone.utc) - timedelta(seconds=PART_S * count)
    early = (start + timedelta(seconds=PART_S * count / 10)).isoformat()
    searches = {
        "Latest rejects and reviews": {},
        "By time, long ago": {"until": early},
        "By class": {"label": "scratch"},
        "By trigger id": {"verdict": "all", "trigger_id": "17"},
        "By lot, the oldest": {"context": "lot=L0"},
        "By time, class and lot": {"until": early, "label": "pits", "context": "lot=L0"},
        "No match: a rejected class among passes": {"verdict": "pass", "label": "stain"},
    }
    paths = {name: f"/1/results?{urlencode(fields)}" for name, fields in searches.items()}
    paths["The review queue"] = "/1/review/review"
    options, rows = ("--model", model, "--source", source, "--triggered", "--backend", "cpu"), []
    with create_setup() as setup:
        fill_journal(setup.directory / "station", count, start)
        with setup.run_command("edge-infer", *options, state="station"), setup.run_screen():
            for name, path in paths.items():
                times = []
                for _ in range(REPEAT_COUNT):
                    start_time, page = time.perf_counter(), setup.fetch_page(path)
                    times.append(1000 * (time.perf_counter() - start_time))
                    if page is None or (b"No result matches" in page) != name.startswith("No "):
                        sys.exit(f"{path} did not give the page that was expected.")
                rows.append([name, f"{np.median(times):.0f}", f"{max(times):.0f}"])
    print(markdown([f"Search of {count:,} results", "Median ms", "Longest ms"], rows))


def train_model(directory: Path) -> tuple[Path, Path]:
    model, data = directory / "model", directory / "data"
    write_dataset(data, count=20, wrong=0, seed=0, side=SIDE)
    measure("trainer", "fit", data, "--out", model, *NEU_SHAPE, "--steps", 12)
    return model, data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help="frames, search, or by default both")
    parser.add_argument("--results", type=int, default=1_000_000)
    parser.add_argument("--seconds", type=float, default=15, help="of each condition in a round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--fps", type=float, default=10)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--source", type=Path, help="a directory of images for --model")
    arguments = parser.parse_args()
    jobs = set(arguments.jobs or ["frames", "search"])
    if jobs - {"frames", "search"} or bool(arguments.model) != bool(arguments.source):
        parser.error("the jobs are frames and search, and --model and --source go together")
    with tempfile.TemporaryDirectory() as directory:
        model, source = (
            (arguments.model, arguments.source) if arguments.model else train_model(Path(directory))
        )
        if "frames" in jobs:
            measure_frame_time(model, source, arguments.fps, arguments.seconds, arguments.rounds)
        if "search" in jobs:
            measure_search(model, source, arguments.results)


if __name__ == "__main__":
    main()
