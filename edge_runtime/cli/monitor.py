"""The `edge-ctl` commands that subscribe to stations."""

from itertools import islice
from typing import Annotated

from typer import Option

from edge_runtime.cli import command_context, print_json, print_line
from edge_runtime.cli.options import (
    EncryptedOption,
    KeysOption,
    PublishersOption,
    PublishOption,
    TimeoutOption,
    get_result_keys,
)
from edge_runtime.protocol.messages import DEFAULT_PUBLISH, MESSAGE_TYPES, format_topic


def print_messages(
    publish: PublishersOption = None,
    station: Annotated[str | None, Option(help="Only this station.")] = None,
    heartbeats: Annotated[bool, Option("--heartbeats", help="Print heartbeats too.")] = False,
    count: Annotated[int | None, Option(min=1, help="Exit after this many messages.")] = None,
    keys: KeysOption = None,
    encrypted: EncryptedOption = False,
) -> None:
    """Print results, alarms and a shadow's disagreements as they are published."""
    keys = get_result_keys(keys, encrypted)
    with command_context(extra="cpu"):
        from edge_runtime.protocol.bus import subscribe

        type_names = [name for name in MESSAGE_TYPES if heartbeats or name != "heartbeat"]
        prefixes = [
            format_topic(name, station) if station else f"{name}/".encode() for name in type_names
        ]
        for line in islice(subscribe(publish or [DEFAULT_PUBLISH], prefixes, keys=keys), count):
            print_line(line)


def check_health(
    publish: PublishOption = DEFAULT_PUBLISH,
    timeout_ms: TimeoutOption = 3000,
    keys: KeysOption = None,
    encrypted: EncryptedOption = False,
) -> None:
    """Exit 0 if the station's next heartbeat says that it is inspecting."""
    keys = get_result_keys(keys, encrypted)
    with command_context(extra="cpu"):
        from edge_runtime.diagnostics.health import require_healthy_heartbeat

        print_json(require_healthy_heartbeat(publish, timeout_ms / 1000, keys))


COMMANDS = {"watch": print_messages, "health": check_health}
