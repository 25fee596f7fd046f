"""`edge-calibrate verify`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, echo

from calibration.cli.thresholds import (
    CameraFilePath,
    MaxEscape,
    ModelPath,
    RulesPath,
    parse_fraction,
)
from edge_runtime.cli import command_context, print_json
from edge_runtime.cli.options import BackendOption


def verify_model(
    model: ModelPath,
    data: Annotated[Path, Argument(help="Images with checked labels, new to the model.")],
    report: Annotated[Path | None, Option(help="Write the report to this HTML file.")] = None,
    max_escape: MaxEscape = None,
    max_false_reject: Annotated[
        float | None,
        Option(parser=parse_fraction, metavar="FRACTION", help="Good parts that may be stopped."),
    ] = None,
    camera_file: CameraFilePath = None,
    rules: RulesPath = None,
    backend: BackendOption = "auto",
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Run an acceptance test, which changes no model file. Exits 1 if a limit is not met."""
    with command_context(extra="cpu"):
        from calibration.verification.acceptance import verify

        result = verify(
            model,
            data,
            report,
            max_escape=max_escape,
            max_false_reject=max_false_reject,
            camera_file=camera_file,
            rules=rules,
            backend=backend,
        )
        if as_json:
            print_json(result)
        else:
            echo("\n".join(result.format_lines()))
    raise Exit(int(result.accepted is False))
