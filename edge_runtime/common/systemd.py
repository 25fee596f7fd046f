"""Telling systemd that the station is ready, alive or stopping, as sd_notify(3) describes."""

import os
import socket
from contextlib import suppress


def send_notification(state: str) -> None:
    """Does nothing outside a unit of Type=notify."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            socket_path = "\0" + address[1:] if address.startswith("@") else address
            channel.sendto(state.encode(), socket.MSG_DONTWAIT, socket_path)
