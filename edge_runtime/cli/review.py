"""The `edge-ctl` commands for the operator's screen and what is decided on it."""

from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from edge_runtime.cli import command_context
from edge_runtime.cli.options import EncryptedOption, KeysOption, PublishersOption, get_result_keys
from edge_runtime.protocol.messages import DEFAULT_CONTROL, DEFAULT_PUBLISH
from edge_runtime.screen.settings import MAX_STATIONS, Settings, parse_shifts

StateOption = Annotated[
    Path | None,
    Option(
        help="The screen's state directory, with the decisions.",
        show_default="a per-user directory",
    ),
]
NETWORK = "Other machines"


def run_screen(
    publish: PublishersOption = None,
    control: Annotated[
        list[str] | None,
        Option(
            envvar="EDGE_INSPECT_CONTROL",
            help="Its --control address; one for each --publish.",
            show_default=DEFAULT_CONTROL,
        ),
    ] = None,
    port: Annotated[int, Option(min=1, max=65535, help="The page's port.")] = Settings.port,
    shifts: Annotated[str, Option(help="When shifts begin, in local time.")] = "06:00,14:00,22:00",
    state: StateOption = None,
    host: Annotated[
        str, Option(help="The IP address to serve on; 0.0.0.0 for all.", rich_help_panel=NETWORK)
    ] = Settings.host,
    password_file: Annotated[
        Path | None, Option(help="A file that holds the password.", rich_help_panel=NETWORK)
    ] = None,
    allow_name: Annotated[
        list[str] | None,
        Option(help="A DNS name that browsers use; repeatable.", rich_help_panel=NETWORK),
    ] = None,
    keys: KeysOption = None,
    encrypted: EncryptedOption = False,
) -> None:
    """Serve the operator's page: verdicts, results and the review queue."""
    get_result_keys(keys, encrypted)
    publish, control = publish or [DEFAULT_PUBLISH], control or [DEFAULT_CONTROL]
    if not len(publish) == len(control) <= MAX_STATIONS:
        raise BadParameter(
            f"Give one --control for each --publish, in the same order, for up to {MAX_STATIONS} "
            "stations."
        )
    with command_context(extra="screen"):
        settings = Settings(
            shifts=parse_shifts(shifts),
            host=host,
            port=port,
            password_file=password_file,
            allowed_names=tuple(allow_name or ()),
        )
        from edge_runtime.client import Link
        from edge_runtime.review.decisions import get_screen_directory
        from edge_runtime.screen.server import serve_screen

        links = [Link(*pair, keys, encrypted) for pair in zip(publish, control, strict=True)]
        serve_screen(links, get_screen_directory(state), settings)


def export_labels(
    out: Annotated[Path, Option(help="For labels.csv, its images and masks.")] = Path("reviewed"),
    station: Annotated[
        list[str] | None, Option(help="Only this station's images; repeatable.")
    ] = None,
    product: Annotated[str | None, Option(help="Only this product's images.")] = None,
    group_by: Annotated[
        str | None, Option(metavar="KEY", help="The context key that names a physical part.")
    ] = None,
    camera: Annotated[str | None, Option(help="Only this camera's images.")] = None,
    state: StateOption = None,
) -> None:
    """Write the images reviewed on the screen as a table for `trainer fit --corrections`."""
    with command_context(extra="cpu"):
        from edge_runtime.review.decisions import get_screen_directory
        from edge_runtime.review.labels import write_labels

        write_labels(get_screen_directory(state), out, station or (), product, group_by, camera)


COMMANDS = {"screen": run_screen, "labels": export_labels}
