"""Options that several commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Option

from edge_runtime.backends.base import BackendName
from edge_runtime.cli import command_context
from edge_runtime.protocol.messages import DEFAULT_CONTROL, DEFAULT_PUBLISH

DEFAULT_MODEL = Path("model")

ModelOption = Annotated[
    Path, Option(envvar="EDGE_INSPECT_MODEL", help="A model directory, or one file from it.")
]
BackendOption = Annotated[BackendName, Option(help="What runs the network.")]
CameraOption = Annotated[
    str | None, Option(help="A camera's index, such as 0, its device path, or csi:0 on a Jetson.")
]
SourceOption = Annotated[
    str | None,
    Option(
        envvar="EDGE_INSPECT_SOURCE",
        help="A directory, a video file, a stream URL or a GStreamer pipeline.",
    ),
]
CameraFileOption = Annotated[
    Path | None,
    Option(envvar="EDGE_INSPECT_CAMERA_FILE", help="A file from `edge-calibrate camera` to apply."),
]
PublishOption = Annotated[
    str, Option(envvar="EDGE_INSPECT_PUBLISH", help="The ZeroMQ address for results.")
]
PublishersOption = Annotated[
    list[str] | None,
    Option(
        envvar="EDGE_INSPECT_PUBLISH",
        help="A station's --publish address; repeatable.",
        show_default=DEFAULT_PUBLISH,
    ),
]
ControlOption = Annotated[
    str, Option(envvar="EDGE_INSPECT_CONTROL", help="The ZeroMQ address for requests.")
]
TimeoutOption = Annotated[int, Option(min=1, max=10**9, help="How long to wait for the station.")]
KeysOption = Annotated[
    Path | None,
    Option(envvar="EDGE_INSPECT_CLIENT_KEYS", help="The client directory from `edge-ctl keys`."),
]
EncryptedOption = Annotated[
    bool,
    Option(
        "--encrypted",
        envvar="EDGE_INSPECT_ENCRYPTED",
        help="The station runs with --encrypt-results; needs --keys.",
    ),
]


def add_shared_options(
    wrapper: Callable[..., Any], function: Callable[..., Any], supplied_count: int = 0
) -> Callable[..., Any]:
    """Return `wrapper` as a command with its own options and those of `function`.

    `wrapper` takes the latter as `**arguments`, and supplies the first `supplied_count` itself.
    """
    own = list(inspect.signature(function).parameters.values())[supplied_count:]
    shared = list(inspect.signature(wrapper).parameters.values())[:-1]
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in own + shared]
    wraps(function)(wrapper)
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper


def pass_client(function: Callable[..., None]) -> Callable[..., None]:
    """Add --control, --keys and --timeout-ms to a command, and pass it a `Client` first."""

    def run_with_client(
        control: ControlOption = DEFAULT_CONTROL,
        keys: KeysOption = None,
        timeout_ms: TimeoutOption = 5000,
        **arguments: Any,
    ) -> None:
        with command_context(extra="cpu"):
            from edge_runtime.client import Client

            with Client(control, keys, timeout_ms / 1000) as client:
                function(client, **arguments)

    return add_shared_options(run_with_client, function, supplied_count=1)


def get_result_keys(keys: Path | None, encrypted: bool) -> Path | None:
    if encrypted and not keys:
        raise BadParameter("--encrypted needs --keys DIRECTORY/client.")
    return keys if encrypted else None
