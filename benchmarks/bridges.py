"""Each bridge's added latency, and a long run that checks every verdict.

    python -m benchmarks.bridges [--parts 200] [--poll-ms 10] [TRANSPORT...]

Added latency is the mean time from the trigger in the PLC's memory, at a random phase of the poll,
to the result there, less the round trip of a direct trigger. It includes the simulated PLC's own
time, which dominates with cpppo; `ethernet-ip:instant` replaces that with a minimal responder.
For MQTT it is the time from the direct reply to mosquitto_sub's output.

The OPC UA client, o6, ends its process after ten minutes, so a longer run of `opcua` times out.
"""

import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import numpy as np
import psutil
import typer

from benchmarks.figures import markdown
from edge_runtime.plc.signals import MAX_UINT16
from tests.support.mosquitto import Broker
from tests.support.plcs import TRANSPORTS, SimulatedPlc
from tests.support.processes import BIN, RunningProcess, wait_until
from tests.support.stations import DIRECTORY_SOURCE, LONG_DEADLINE, Station

EXPECTED = [(100, 1), (200, 2), (200, 3)]
"""The verdict and class code of each image that the station's source repeats."""
BASELINE_COUNT = 30 * len(EXPECTED)
PART_TIMEOUT_S = 30
TIMEOUT_OPTIONS = "--master-timeout-ms", 30_000, "--station-timeout-ms", 30_000


def measure_wait(condition: Callable[[], object], interval_s: float = 0.0002) -> float:
    """Return the seconds until `condition` holds, testing it every `interval_s`."""
    start_time = time.perf_counter()
    while not condition():
        if time.perf_counter() - start_time > PART_TIMEOUT_S:
            raise TimeoutError("A verdict is missing.")
        time.sleep(interval_s)
    return time.perf_counter() - start_time


def measure_direct_trigger(station: Station, pause_s: float) -> float:
    time.sleep(pause_s)
    start_time = time.perf_counter()
    station.client.trigger(0)
    return time.perf_counter() - start_time


def run_plc(
    station: Station, transport: str, part_count: int, poll_ms: int
) -> tuple[list[float], int]:
    """Return each part's added latency in seconds, and the number of wrong results."""
    latencies, error_count, phases = [], 0, random.Random(0)
    with SimulatedPlc(
        transport, station, *TIMEOUT_OPTIONS, poll_ms=poll_ms, use_proxy=False
    ) as plc:
        plc.wait_for_outputs(ready=1)
        direct = [measure_direct_trigger(station, poll_ms / 1000) for _ in range(BASELINE_COUNT)]
        for index in range(part_count):
            trigger_id, serial = index % MAX_UINT16 + 1, f"{index:08}"
            measure_wait(lambda: plc.read_outputs()["ready"], 0.002)
            time.sleep(phases.uniform(0, poll_ms / 1000))
            plc.write_inputs(trigger_id, trigger=1, serial=serial)
            latencies.append(measure_wait(lambda: plc.read_outputs()["result_valid"]))
            outputs = plc.read_outputs()
            actual = [outputs[name] for name in ("verdict", "class_code", "result_id", "serial")]
            error_count += actual != [*EXPECTED[index % len(EXPECTED)], trigger_id, serial]
            plc.write_inputs(trigger_id, result_ack=1)
            measure_wait(lambda: not plc.read_outputs()["result_valid"], 0.002)
            plc.write_inputs(trigger_id)
    return [latency - float(np.mean(direct)) for latency in latencies], error_count


def run_mqtt(station: Station, part_count: int) -> tuple[list[float], int]:
    """Time `part_count` parts, then inspect as many during an outage of the broker."""
    with Broker(station.directory) as broker:
        subscriber, link = broker.subscribe(), station.link
        arguments = [BIN / "edge-ctl", "mqtt", "--broker", broker.url, "--state", station.directory]
        arguments += ["--publish", link.publish, "--control", link.control]
        bridge = RunningProcess(arguments, station.directory / "mqtt.log")
        broker.callback(bridge.end)
        wait_until(lambda: subscriber.lines, "the bridge is connected")
        latencies = []
        expected: dict[int, tuple[str, str | None]] = {}

        def inspect_part() -> None:
            result = station.client.trigger(0, serial=f"part {len(expected):08}")
            expected[result.seq] = result.verdict, result.serial

        def has_last_part() -> bool:
            return f"part {len(expected) - 1:08}" in "".join(subscriber.lines[-3:])

        for _ in range(part_count):
            inspect_part()
            latencies.append(measure_wait(has_last_part))
        process = psutil.Process(bridge.process.pid)
        rss_mb = process.memory_info().rss / 1e6
        broker.stop()
        for _ in range(part_count):
            inspect_part()
        broker.start()
        wait_until(has_last_part, "the bridge has caught up")
        print(f"MQTT outage: RSS from {rss_mb:.0f} to {process.memory_info().rss / 1e6:.0f} MB.")
        payloads = subscriber.get_payloads("edge-inspect/line1/result")
    actual = {payload["seq"]: (payload["verdict"], payload["serial"]) for payload in payloads}
    return latencies, sum(actual.get(seq) != values for seq, values in expected.items())


def main(
    transports: Annotated[list[str] | None, typer.Argument()] = None,
    parts: Annotated[int, typer.Option(min=1)] = 200,
    poll_ms: Annotated[int, typer.Option(min=1)] = 10,
) -> None:
    rows = []
    for transport in transports or [*TRANSPORTS, "ethernet-ip:instant", "mqtt"]:
        with (
            tempfile.TemporaryDirectory() as directory,
            Station(Path(directory), *DIRECTORY_SOURCE, *LONG_DEADLINE) as station,
        ):
            station.start()
            if transport == "mqtt":
                latencies, error_count = run_mqtt(station, parts)
            else:
                latencies, error_count = run_plc(station, transport, parts, poll_ms)
        figures = np.mean(latencies), np.percentile(latencies, 99)
        rows.append([transport, parts, error_count, *[f"{1000 * each:.1f}" for each in figures]])
    print(markdown(["Bridge", "Parts", "Wrong", "Mean added ms", "99th percentile ms"], rows))
    raise typer.Exit(any(row[2] for row in rows))


if __name__ == "__main__":
    typer.run(main)
