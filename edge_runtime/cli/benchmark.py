"""`edge-ctl benchmark`: checks and times a model on each backend of this device."""

from typing import Annotated

from typer import Exit, Option, echo

from edge_runtime.cli import command_context, print_json
from edge_runtime.cli.options import DEFAULT_MODEL, ModelOption

ROW = "{:20} {:9} {:>7} {:>9} {:>9} {:>9} {:>6} {:>9}  {}"
HEADER = (
    "File",
    "Backend",
    "Load s",
    "Stall ms",
    "Tile ms",
    "Max ms",
    "Batch",
    "Batch ms",
    "Outputs",
)


def run_benchmark(
    model: ModelOption = DEFAULT_MODEL,
    seconds: Annotated[float, Option(min=0, max=600, help="How long to time each batch size.")] = 1,
    jsonl: Annotated[bool, Option("--jsonl", help="Print JSON lines instead of a table.")] = False,
) -> None:
    """Build, verify and time each model file on each installed backend. Exit 1 if one fails."""
    with command_context(extra="cpu"):
        from msgspec.structs import astuple

        from edge_runtime.diagnostics.device_benchmark import benchmark_device

        has_failed = False
        for index, timing in enumerate(benchmark_device(model, seconds)):
            has_failed |= timing.error is not None
            if jsonl:
                print_json(timing)
                continue
            if index == 0:
                echo(ROW.format(*HEADER))
            cells = ("-" if value is None else value for value in astuple(timing)[:-1])
            echo(ROW.format(*cells, timing.error or "match the references"))
    raise Exit(int(has_failed))


COMMANDS = {"benchmark": run_benchmark}
