"""The address check that the server transports share."""

import socket

from edge_runtime.errors import UserError


def check_listen_address(host: str, port: int) -> str:
    """Return a summary if a server can bind the address, or raise UserError with the cause."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise UserError(
            f"Cannot listen on {host} port {port}: {str(error.strerror).partition(' (while')[0]}. "
            "Give --listen an address of this machine and a free port; one below 1024 needs "
            "CAP_NET_BIND_SERVICE."
        ) from error
    return f"{host} port {port} is free"
