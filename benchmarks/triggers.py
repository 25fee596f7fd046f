"""What a trigger and a replay cost, each beside its floor.

    python -m benchmarks.triggers [--triggers 2000] [--results 100000]

The journal and the archive are on, and two parts in three are rejects, whose images are archived.
Triggers come with pauses between them, as on a line, so each has to wake the station up.
"""

import multiprocessing
import random
import sqlite3
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated

import cv2
import msgspec
import numpy as np
import typer
import zmq

from benchmarks.figures import markdown
from edge_runtime.client import Client
from edge_runtime.protocol.messages import Result
from tests.support.conveyor import Conveyor
from tests.support.processes import find_free_port
from tests.support.stations import DIRECTORY_SOURCE, LONG_DEADLINE, Station
from tests.support.tiny_model import BGR, add_sensor_noise, draw_part

PAUSE_S = 0.035
"""On average. The archive then takes every reject."""
WARM_UP = 20
HEIGHT, WIDTH = 480, 640
REPLY_BYTES = 600

Rows = Iterator[list[str]]


def measure_call_ms(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return 1000 * (time.perf_counter() - start_time)


def sample_times_ms(measure_ms: Callable[[], float], count: int) -> list[float]:
    rng, times = random.Random(0), []
    for _ in range(WARM_UP + count):
        time.sleep(PAUSE_S * rng.uniform(0.5, 1.5))
        times.append(measure_ms())
    return times[WARM_UP:]


def measure_row(name: str, measure_ms: Callable[[], float], count: int) -> list[str]:
    percentiles = np.percentile(sample_times_ms(measure_ms, count), [50, 99])
    return [name, *(f"{ms:.2f}" for ms in percentiles)]


def serve_echo(address: str) -> None:
    with zmq.Context() as context, context.socket(zmq.REP) as socket:
        socket.bind(address)
        while socket.recv():
            socket.send(bytes(REPLY_BYTES))


def measure_round_trip(count: int) -> Rows:
    address = f"tcp://127.0.0.1:{find_free_port()}"
    server = multiprocessing.get_context("spawn").Process(
        target=serve_echo, args=[address], daemon=True
    )
    server.start()
    with zmq.Context() as context, context.socket(zmq.REQ) as socket:

        def exchange() -> None:
            socket.send(b"trigger")
            socket.recv()

        socket.connect(address)
        yield measure_row(
            "Floor: a bare ZeroMQ round trip", partial(measure_call_ms, exchange), count
        )
    server.kill()


def measure_overhead_ms(client: Client, live: bool) -> float:
    """For a live source the request's transit time is part of the wait for the frame."""
    send_time = time.time()
    result = client.trigger(0)
    reply_time = time.time()
    if result.verdict == "fault":
        raise RuntimeError(f"A part was not inspected: {result}")
    start_time = result.captured_at.timestamp() if live else send_time
    return 1000 * (reply_time - start_time) - result.processing_ms


def measure_files(directory: Path, count: int) -> Rows:
    with Station(directory, *DIRECTORY_SOURCE, *LONG_DEADLINE) as station:
        for index, label in enumerate(BGR):
            image = add_sensor_noise(draw_part(label, HEIGHT, WIDTH), index)
            cv2.imwrite(str(directory / f"parts/{index}.bmp"), image)
            (directory / f"parts/{index}.png").unlink()
        client = station.start().client
        name = "Files: trigger to reply, less processing"
        yield measure_row(name, partial(measure_overhead_ms, client, live=False), count)


def measure_stream(directory: Path, count: int) -> Rows:
    with (
        Conveyor(50, HEIGHT, WIDTH) as conveyor,
        Station(directory, *conveyor.options, *LONG_DEADLINE) as station,
    ):
        client, rng = station.start().client, random.Random(0)

        def measure_part_ms() -> float:
            conveyor.label = rng.choice(list(BGR))
            return measure_overhead_ms(client, live=True)

        yield measure_row("Stream: frame decoded to reply, less processing", measure_part_ms, count)


def measure_replay(directory: Path, count: int) -> Rows:
    with Station(directory, *DIRECTORY_SOURCE) as station:
        client = station.start().client
        while client.status().heartbeat.seq < count:
            time.sleep(0.2)
        station.stop()
        station.start("--triggered")

        def read_directly() -> int:
            decode = msgspec.json.Decoder(Result).decode
            with closing(sqlite3.connect(station.state / "journal.db")) as journal:
                rows = journal.execute("SELECT body FROM results WHERE seq <= ?", [count])
                return sum(decode(body).seq > 0 for (body,) in rows)

        def read_through_station() -> int:
            return sum(isinstance(item, Result) for item in client.replay(0, count))

        for name, read in [
            ("Floor: SQLite and the decoder alone", read_directly),
            ("Replay through the client", read_through_station),
        ]:
            if (read_count := read()) != count:
                raise RuntimeError(f"{name} read {read_count} of {count} results.")
            yield [
                name,
                f"{1000 * count / np.median([measure_call_ms(read) for _ in range(3)]):,.0f}",
            ]


def main(
    triggers: Annotated[int, typer.Option(min=1, help="For each row of times.")] = 2000,
    results: Annotated[int, typer.Option(min=1, help="To replay.")] = 100_000,
) -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        times = [*measure_round_trip(triggers)]
        for measure in (measure_files, measure_stream):
            times += measure(directory / measure.__name__, triggers)
        print(markdown(["", "Median ms", "99th percentile ms"], times), flush=True)
        print(markdown(["", "Results a second"], [*measure_replay(directory / "replay", results)]))


if __name__ == "__main__":
    typer.run(main)
