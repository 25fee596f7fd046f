"""Software triggers on Basler's emulator: frame assignment with four cameras, and latency with one.

    python -m benchmarks.cameras [--triggers 10000] [--timed-triggers 500]

The run fails unless every result comes from its own trigger's exposure on every camera. The latency
is from the client's call to its reply, less the inspection and less a capture in one process.
"""

import os
import tempfile
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from benchmarks.figures import markdown
from benchmarks.triggers import HEIGHT, WIDTH, measure_call_ms, measure_overhead_ms, sample_times_ms
from edge_runtime.sources.driver import DriverConfig, open_driver
from edge_runtime.sources.target import parse_target
from tests.support.camera_line import create_emulated_station, find_mismatch
from tests.support.emulator import create_emulator_controls
from tests.support.stations import LONG_DEADLINE

CAMERA_COUNT = 4
TARGET_MS = 2


def check_assignment(directory: Path, trigger_count: int) -> str:
    with create_emulated_station(directory, CAMERA_COUNT, *LONG_DEADLINE) as station:
        client, start_time = station.start().client, time.monotonic()
        for index in range(trigger_count):
            if mismatch := find_mismatch(client.trigger(index), index):
                raise RuntimeError(mismatch)
        rate = trigger_count / (time.monotonic() - start_time)
        trigger_ids = [result.trigger_id for result in station.read_journal()]
        if trigger_ids != list(range(trigger_count)):
            raise RuntimeError(f"The journal has {len(trigger_ids)} of {trigger_count} results.")
        verdicts = client.status().verdicts
    return f"{trigger_count:,} triggers on {CAMERA_COUNT} cameras, {rate:.0f} a second: {verdicts}."


def measure_latency(directory: Path, count: int) -> str:
    with create_emulated_station(directory, 1, *LONG_DEADLINE, size=(HEIGHT, WIDTH)) as station:
        client = station.start().client
        station_ms = sample_times_ms(lambda: measure_overhead_ms(client, live=False), count)
    os.environ["PYLON_CAMEMU"] = "1"
    controls = create_emulator_controls(directory / "camera0", WIDTH, HEIGHT)
    driver = open_driver(DriverConfig(parse_target("genicam:0815-0000", controls), "timestamps", 1))
    capture_ms = sample_times_ms(lambda: measure_call_ms(driver.read_frame), count)
    driver.close()
    rows = [
        [name, *(f"{ms:.2f}" for ms in np.percentile(times, [50, 99]))]
        for name, times in [
            ("Floor: software trigger to frame, in one process", capture_ms),
            ("Station: trigger to reply, less processing", station_ms),
        ]
    ]
    table = markdown(["", "Median ms", "99th percentile ms"], rows)
    added_ms = np.median(station_ms) - np.median(capture_ms)
    return f"{table}\n\nThe station adds {added_ms:.2f} ms; the target is under {TARGET_MS} ms."


def main(
    triggers: Annotated[int, typer.Option(min=0, help="On four cameras.")] = 10_000,
    timed_triggers: Annotated[int, typer.Option(min=0, help="For the latency.")] = 500,
) -> None:
    with tempfile.TemporaryDirectory() as directory:
        if triggers:
            print(check_assignment(Path(directory, "assignment"), triggers), flush=True)
        if timed_triggers:
            print(measure_latency(Path(directory, "latency"), timed_triggers))


if __name__ == "__main__":
    typer.run(main)
