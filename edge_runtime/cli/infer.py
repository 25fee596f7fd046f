"""`edge-infer`: runs a station."""

import logging
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
from typer import BadParameter, Context, Option

from edge_runtime.cli import command_context, create_app, print_json
from edge_runtime.cli.options import (
    BackendOption,
    CameraFileOption,
    CameraOption,
    ControlOption,
    ModelOption,
    PublishOption,
    SourceOption,
)
from edge_runtime.station.settings import (
    DEFAULTS,
    Settings,
    convert_settings,
    find_conflict,
    load_settings,
)

log = logging.getLogger(__name__)
app = create_app()

TIMING, RECORDS, NETWORK = "Triggers and timing", "Records and alarms", "Other machines"


def _create_option(panel: str | None, text: str, *names: str, **options: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=panel, **options)


@app.command("infer")
def run_inspection(
    context: Context,
    camera: CameraOption = None,
    source: SourceOption = None,
    camera_file: CameraFileOption = None,
    model: ModelOption = DEFAULTS.model,
    rules: Annotated[
        Path | None, Option(help="Defect rules in TOML: limits of size and count, by zone.")
    ] = None,
    read_code: Annotated[
        bool, Option("--read-code", help="Read the serial from a Data Matrix or QR code.")
    ] = False,
    collect: Annotated[
        bool, Option("--collect", help="Start without a model: archive images, pass nothing.")
    ] = False,
    config: Annotated[
        Path | None, Option(help="A station.toml; options given here override it.")
    ] = None,
    publish: PublishOption = DEFAULTS.publish,
    control: ControlOption = DEFAULTS.control,
    station: Annotated[str, Option(help="The name in topics and results.")] = DEFAULTS.station,
    backend: BackendOption = DEFAULTS.backend,
    threads: Annotated[int, Option(help="CPU threads; 0 is one for each core.")] = 0,
    jsonl: Annotated[bool, Option("--jsonl", help="Also print results on stdout.")] = False,
    wait_for_subscribers: Annotated[int, Option(help="Start once this many listen.")] = 0,
    loop: Annotated[bool, Option("--loop", help="Repeat a directory or video file.")] = False,
    fps: Annotated[
        float | None, _create_option(TIMING, "At most this many results a second.")
    ] = None,
    triggered: Annotated[
        bool, _create_option(TIMING, "Inspect one frame for each trigger.", "--triggered")
    ] = False,
    trigger_delay_ms: Annotated[
        int | None,
        _create_option(
            TIMING, "Take a frame exposed this long after the trigger; add a stream's delay."
        ),
    ] = None,
    trigger_window_ms: Annotated[
        int | None,
        _create_option(
            TIMING,
            "A frame later than this after the trigger and its delay gives a fault.",
            show_default="3 to 4 frame intervals + 60",
        ),
    ] = None,
    trigger_queue: Annotated[
        int, _create_option(TIMING, "More waiting triggers than this get a fault.")
    ] = DEFAULTS.trigger_queue,
    ignore_timestamps: Annotated[
        bool,
        _create_option(
            TIMING, "For triggers on a stream with synthetic ones.", "--ignore-timestamps"
        ),
    ] = False,
    continuous: Annotated[
        bool, _create_option(TIMING, "For a strip: a skipped frame gives a fault.", "--continuous")
    ] = False,
    deadline_ms: Annotated[
        int | None,
        _create_option(
            TIMING, "A later verdict is a fault.", show_default="a trigger's delay + 1000"
        ),
    ] = None,
    camera_timeout_ms: Annotated[
        int, _create_option(TIMING, "A live source silent for this long gives a fault.")
    ] = DEFAULTS.camera_timeout_ms,
    hang_timeout_ms: Annotated[
        int, _create_option(TIMING, "Restart if one frame takes this long.")
    ] = DEFAULTS.hang_timeout_ms,
    state: Annotated[
        Path | None,
        _create_option(
            RECORDS, "The station's own directory.", show_default="a per-user directory"
        ),
    ] = None,
    journal_mb: Annotated[
        int, _create_option(RECORDS, "The journal's size.")
    ] = DEFAULTS.journal_mb,
    archive_mb: Annotated[
        int, _create_option(RECORDS, "The image archive's size.")
    ] = DEFAULTS.archive_mb,
    archive_passes: Annotated[
        int, _create_option(RECORDS, "Archive one pass in this many; 0 for none.")
    ] = DEFAULTS.archive_passes,
    reject_run: Annotated[
        int, _create_option(RECORDS, "This many rejects in a row raise an alarm.")
    ] = DEFAULTS.reject_run,
    relearn: Annotated[
        bool, _create_option(RECORDS, "Fit a new drift baseline.", "--relearn")
    ] = False,
    keys: Annotated[
        Path | None, _create_option(NETWORK, "The station directory from `edge-ctl keys`.")
    ] = None,
    encrypt_results: Annotated[
        bool, _create_option(NETWORK, "Publish only to clients with keys.", "--encrypt-results")
    ] = False,
    metrics: Annotated[
        str | None,
        _create_option(NETWORK, "Serve Prometheus metrics here.", metavar="PORT|HOST:PORT"),
    ] = None,
) -> None:
    """Inspect frames and publish a verdict for each over ZeroMQ."""
    with command_context(extra="cpu"):
        settings = _parse_settings(context, config)
        from edge_runtime.station.app import run_station

        counts = run_station(settings, print_json if settings.jsonl else None)
        log.info("Stopped: %s.", ", ".join(f"{n} {v}" for v, n in counts.items()) or "no results")


def _parse_settings(context: Context, config: Path | None) -> Settings:
    def get_values(origin: str) -> dict[str, Any]:
        sources = {name: context.get_parameter_source(name) for name in context.params}
        names = [name for name, source in sources.items() if source and source.name == origin]
        return convert_settings({name: context.params[name] for name in names if name != "config"})

    try:
        command_line, environment = get_values("COMMANDLINE"), get_values("ENVIRONMENT")
    except msgspec.ValidationError as error:
        message = re.sub(r"`\$\.(\w+)`", lambda key: f"--{key[1].replace('_', '-')}", str(error))
        raise BadParameter(f"{message}.") from error
    settings = load_settings(config, command_line, environment)
    if problem := find_conflict(settings):
        raise BadParameter(problem)
    return settings
