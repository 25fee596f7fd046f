"""Checks a station from outside, by its heartbeat."""

from pathlib import Path

import msgspec

from edge_runtime.errors import UserError
from edge_runtime.protocol.bus import subscribe
from edge_runtime.protocol.messages import Heartbeat


def require_healthy_heartbeat(
    address: str, timeout_s: float, keys: Path | None = None
) -> Heartbeat:
    """Return the station's next heartbeat, or raise UserError if it is not inspecting."""
    line = next(subscribe([address], [b"heartbeat/"], timeout_s, keys), None)
    if line is None:
        raise UserError(
            f"No heartbeat from {address} in {timeout_s:g} s. Check the address and the "
            "station's log."
        )
    try:
        heartbeat = msgspec.json.decode(line, type=Heartbeat)
    except msgspec.DecodeError as error:
        raise UserError(f"{address} is not a station of this release: {error}.") from error
    if heartbeat.state != "running" and heartbeat.reason != "no_part":  # An empty belt is healthy.
        condition = (
            f"{heartbeat.state} ({heartbeat.reason})" if heartbeat.reason else heartbeat.state
        )
        raise UserError(f"The state of {heartbeat.station} is {condition}. See the station's log.")
    return heartbeat
