"""Running the product's commands as a user would, and measuring them from outside."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil
import zmq


@dataclass(frozen=True)
class Measured:
    output: str
    seconds: float
    peak_mb: float
    """The most resident memory seen, child processes included."""


def measure(command: str, *arguments: object) -> Measured:
    command_line = [str(Path(sys.executable).with_name(command)), *map(str, arguments)]
    start_time, peak_bytes = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(command_line, stdout=output)
        while process.poll() is None:
            try:
                processes = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in processes))
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.1)
        seconds = time.perf_counter() - start_time
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command_line)
        output.seek(0)
        return Measured(output.read(), seconds, peak_bytes / 1e6)


def follow_station(
    model: Path, source: Path | str, *options: object
) -> tuple[list[dict[str, Any]], Measured]:
    """Run `edge-infer` to the end of a recording, and return what a subscriber receives.

    Each result gains `heard_s`, from the command's start, and `published_ms`, from its frame.
    """
    with (
        tempfile.TemporaryDirectory() as directory,
        zmq.Context() as context,
        context.socket(zmq.SUB) as subscriber,
        ThreadPoolExecutor(1) as pool,
    ):
        subscriber.set(zmq.RECONNECT_IVL, 2)
        subscriber.connect(publish := f"ipc://{directory}/results")
        subscriber.subscribe(b"result/")
        start_time, messages = time.time(), []
        station = pool.submit(
            measure,
            "edge-infer",
            *("--model", model, "--source", source, "--backend", "cpu", *options),
            *(
                "--state",
                directory,
                "--publish",
                publish,
                "--control",
                f"ipc://{directory}/control",
            ),
            *("--wait-for-subscribers", 1),
        )
        while (has_message := subscriber.poll(200)) or not station.done():
            if has_message:
                messages.append((time.time(), subscriber.recv_multipart()[1]))
    results = []
    for receive_time, body in messages:
        captured = datetime.fromisoformat((result := json.loads(body))["captured_at"]).timestamp()
        results.append(
            result
            | {
                "heard_s": receive_time - start_time,
                "published_ms": 1000 * (receive_time - captured),
            }
        )
    return results, station.result()


def run_station(
    model: Path, images: Sequence[Path], *options: object
) -> tuple[list[dict[str, Any]], Measured]:
    """Return the results of `edge-infer` for the images, in their order."""
    with tempfile.TemporaryDirectory() as directory:
        for index, image in enumerate(images):
            Path(directory, f"{index}{image.suffix}").symlink_to(image)
        return follow_station(model, directory, *options)
