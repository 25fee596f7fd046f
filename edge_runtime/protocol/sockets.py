"""Binding and connecting, with errors that say what to do."""

import errno
import ipaddress
import os
import re
import socket as stdlib_socket
from contextlib import ExitStack
from pathlib import Path

import zmq

from edge_runtime.errors import UserError
from edge_runtime.protocol.keys import configure_client_keys, configure_server_keys

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]


def _resolve_loopback_name(address: str) -> str:
    """Replace `localhost` and `lo` with 127.0.0.1, so that no resolver decides what is bound."""
    return re.sub(r"^tcp://(?i:localhost|lo):", "tcp://127.0.0.1:", address)


def is_local(address: str) -> bool:
    """Whether only this machine can reach a socket that is bound to the address."""
    scheme, _, endpoint = _resolve_loopback_name(address).partition("://")
    try:
        host = endpoint.rpartition(":")[0].strip("[]")
        return scheme == "ipc" or (scheme == "tcp" and ipaddress.ip_address(host).is_loopback)
    except ValueError:
        return False


def bind(socket: Socket, address: str, option: str, keys: Path | None = None) -> None:
    """`option` is the command line's name for the address: publish or control."""
    try:
        if keys:
            configure_server_keys(socket, keys)
        socket.ipv6 = "[" in address
        if re.match(r"ipc://[^@*]", address):  # Abstract and wildcard names have no such file.
            _bind_ipc_path(socket, Path(address.removeprefix("ipc://")))
        else:
            socket.bind(_resolve_loopback_name(address))
    except (zmq.ZMQError, OSError) as error:
        socket.close(linger=0)
        action, port = ("publish", 5565) if option == "publish" else ("take requests", 5566)
        raise UserError(
            f"Cannot {action} on {address}: {zmq.strerror(error.errno or 0)}. "
            f"Give --{option} a free address such as tcp://127.0.0.1:{port}."
        ) from error


def _bind_ipc_path(socket: Socket, path: Path) -> None:
    """Bind unless `path` is in use. ZeroMQ itself unlinks it, even under a running listener."""
    import fcntl  # Clients also run on Windows, which lacks it.

    with ExitStack() as stack:
        directory_fd = os.open(path.parent, os.O_RDONLY)
        stack.callback(os.close, directory_fd)
        fcntl.flock(directory_fd, fcntl.LOCK_EX)  # Two stations may start at the same time.
        if path.exists():
            probe = stack.enter_context(stdlib_socket.socket(stdlib_socket.AF_UNIX))
            probe.setblocking(False)
            if not path.is_socket() or probe.connect_ex(str(path)) != errno.ECONNREFUSED:
                raise zmq.ZMQError(errno.EADDRINUSE)
        socket.bind(f"ipc://{path}")


def connect(socket_type: int, address: str, keys: Path | None = None) -> Socket:
    socket: Socket = zmq.Context.instance().socket(socket_type)
    socket.linger, socket.ipv6 = 0, "[" in address
    # A request must not wait for a station that is down: its part would be gone by then.
    socket.immediate = socket_type != zmq.SUB
    # A peer that loses power closes nothing, and the connection would never be made again.
    socket.tcp_keepalive, socket.tcp_keepalive_cnt = 1, 3
    socket.tcp_keepalive_idle = socket.tcp_keepalive_intvl = 2
    try:
        if keys:
            configure_client_keys(socket, keys)
        socket.connect(address)
    except (zmq.ZMQError, UserError) as error:
        socket.close()
        if isinstance(error, UserError):
            raise
        raise UserError(f"{address} is not an address like tcp://HOST:PORT.") from error
    return socket
