"""The `edge-ctl` commands that prepare a device, and need no running station."""

import math
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
from typer import Argument, Exit, Option, echo

from edge_runtime.cli import command_context, print_json, print_line
from edge_runtime.cli.options import (
    DEFAULT_MODEL,
    BackendOption,
    CameraFileOption,
    CameraOption,
    ControlOption,
    ModelOption,
    PublishOption,
)
from edge_runtime.cli.plc import check_bridge
from edge_runtime.protocol.messages import DEFAULT_CONTROL, DEFAULT_PUBLISH


def build_model_engine(model: ModelOption = DEFAULT_MODEL) -> None:
    """Build the model's TensorRT engine ahead of time, and replay the references on it."""
    with command_context(extra="tensorrt"):
        from edge_runtime.backends.tensorrt import build_engine
        from edge_runtime.inspection.inspector import open_inspector

        loaded_model = open_inspector(model, "tensorrt").model
        print_json({"model": loaded_model.digest, "engine": str(build_engine(loaded_model))})


def run_doctor(
    model: ModelOption = DEFAULT_MODEL,
    camera: CameraOption = None,
    camera_file: CameraFileOption = None,
    backend: BackendOption = "auto",
    publish: PublishOption = DEFAULT_PUBLISH,
    control: ControlOption = DEFAULT_CONTROL,
    fps: Annotated[float | None, Option(min=0.001, help="The rate the line needs.")] = None,
    bridge: Annotated[
        list[str] | None,
        Option(metavar="COMMAND", help='A bridge to test, as in "s7 --plc 10.0.0.9 --db 100".'),
    ] = None,
    jsonl: Annotated[bool, Option("--jsonl", help="Print JSON lines instead of text.")] = False,
) -> None:
    """Try everything that a station needs on this device. Exit 1 if a check fails."""
    with command_context(extra="cpu"):
        from edge_runtime.diagnostics.doctor import Doctor

        doctor = Doctor(model, backend, camera, camera_file, publish, control, fps)
        has_failed = False
        for check in doctor.run_checks([partial(check_bridge, line) for line in bridge or []]):
            has_failed |= check.verdict == "fail"
            text = f"{check.verdict:5} {check.name:11} {check.detail}"
            echo(msgspec.json.encode(check) if jsonl else text)
    raise Exit(int(has_failed))


def measure_delay(
    source: Annotated[
        str, Option(envvar="EDGE_INSPECT_SOURCE", help="A stream URL or a GStreamer pipeline.")
    ],
    max_delay_ms: Annotated[
        int, Option(min=100, max=60_000, help="The longest delay to look for.")
    ] = 1500,
) -> None:
    """Measure a stream's delay for --trigger-delay-ms. Point the camera at this terminal."""

    def set_display(is_white: bool) -> None:
        echo(f"\x1b[{107 if is_white else 40}m\x1b[2J", nl=False, err=True, color=True)

    with command_context(extra="cpu"):
        from edge_runtime.sources import open_camera
        from edge_runtime.sources.stream_delay import measure_stream_delay

        with closing(open_camera(source, timeout_s=5)) as frames:
            next(filter(None, frames))  # Report a wrong address before the terminal flashes.
            try:
                delay = measure_stream_delay(frames, set_display, max_delay_ms / 1000)
            finally:
                echo("\x1b[0m\x1b[2J\x1b[H", nl=False, err=True, color=True)
        min_ms, median_ms, max_ms = (math.ceil(1000 * seconds) for seconds in delay)
        print_json({"trigger_delay_ms": median_ms, "min_ms": min_ms, "max_ms": max_ms})


def write_keys(directory: Annotated[Path, Argument(help="Where to write them.")]) -> None:
    """Make the keys that a control socket needs on any address but loopback."""
    with command_context(extra="cpu"):
        from edge_runtime.protocol.keys import create_keys

        station, client = create_keys(directory)
        print_json({"station": str(station), "client": str(client)})


def print_schema() -> None:
    """Print the JSON Schema of every message, request and reply."""
    from edge_runtime.protocol.schema import generate_json_schema

    print_line(generate_json_schema())


COMMANDS = {
    "keys": write_keys,
    "schema": print_schema,
    "build": build_model_engine,
    "doctor": run_doctor,
    "delay": measure_delay,
}
