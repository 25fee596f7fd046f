"""Whether a station's memory and descriptors stay flat over a long run with reconnects.

    python -m benchmarks.soak [--frames 1000000] [--reconnects 100]

A tiny model inspects a stream as fast as it can. At each reconnect the stream is cut, and a new
client and subscriber replace the old. The journal and the archive are small enough to
fill early, so that their clean-up runs too.
"""

import tempfile
import time
from pathlib import Path
from typing import Annotated

import psutil
import typer

from benchmarks.figures import markdown
from edge_runtime.client import Client, Missing, Subscriber
from tests.support.conveyor import Conveyor
from tests.support.stations import Station

STREAM_FPS = 1500
LIMITS = ["--journal-mb", 60, "--archive-mb", 10]
ROWS = 10
STALL_S = 30
HEADER = ["Frames", "Reconnects", "Seconds", "Station MB", "Reader MB", "Descriptors", "Threads"]


def count_inspected(client: Client) -> int:
    return sum(n for verdict, n in client.status().verdicts.items() if verdict != "fault")


def consume_results(client: Client, subscriber: Subscriber, conveyor: Conveyor, frames: int) -> int:
    """Take results until the station has inspected this many frames, and return how many."""
    count, progress_time = count_inspected(client), time.monotonic()
    while count < frames:
        conveyor.label = "rust" if conveyor.label == "good" else "good"
        time.sleep(0.1)
        while event := subscriber.receive(0):
            if isinstance(event, Missing):
                raise RuntimeError(f"Results were lost: {event}")
        before, count = count, count_inspected(client)
        if count > before:
            progress_time = time.monotonic()
        elif time.monotonic() - progress_time > STALL_S:
            raise RuntimeError(f"The station has not recovered: {client.status()}")
    return count


def measure_usage(station: psutil.Process) -> list[float]:
    station_mb, capture_mb = (
        round(sum(process.memory_info().rss for process in group) / 1e6, 1)
        for group in ([station], station.children(recursive=True))
    )
    return [station_mb, capture_mb, station.num_fds(), station.num_threads()]


def main(
    frames: Annotated[int, typer.Option(min=1)] = 1_000_000,
    reconnects: Annotated[int, typer.Option(min=1)] = 100,
) -> None:
    rows: list[list[float]] = []
    with (
        tempfile.TemporaryDirectory() as directory,
        Conveyor(STREAM_FPS) as conveyor,
        Station(Path(directory), *conveyor.options, *LIMITS) as station,
    ):
        station.client.close()
        process = psutil.Process(station.launch().process.pid)
        station.wait_for_heartbeat(ready=True)
        start_time, count = time.monotonic(), 0
        for reconnect_index in range(1, reconnects + 1):
            conveyor.close_connection()
            target_count = max(frames * reconnect_index // reconnects, count + 100)
            with (
                Client(str(station.link.control)) as client,
                Subscriber(station.link) as subscriber,
            ):
                count = consume_results(client, subscriber, conveyor, target_count)
                verdicts = client.status().verdicts
                if (
                    reconnect_index * ROWS // reconnects
                    > (reconnect_index - 1) * ROWS // reconnects
                ):
                    seconds = round(time.monotonic() - start_time)
                    rows.append([count, conveyor.connections - 1, seconds, *measure_usage(process)])
                    typer.echo(rows[-1], err=True)
        size = sum(path.stat().st_size for path in station.state.rglob("*") if path.is_file())
        station.stop()
    print(markdown(HEADER, rows))
    print(f"\nVerdicts: {verdicts}. The state directory holds {size / 1e6:.0f} MB.")


if __name__ == "__main__":
    typer.run(main)
