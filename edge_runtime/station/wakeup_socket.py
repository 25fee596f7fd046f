"""Wakes a thread that blocks in select."""

import socket
from contextlib import suppress


class WakeupSocket:
    def __init__(self) -> None:
        self._read_socket, self._write_socket = socket.socketpair()
        for endpoint in (self._read_socket, self._write_socket):
            endpoint.setblocking(False)

    def notify(self) -> None:
        with suppress(OSError):  # The buffer is full, or the socket is closed.
            self._write_socket.send(b"!")

    def clear(self) -> None:
        with suppress(BlockingIOError):
            self._read_socket.recv(4096)

    def fileno(self) -> int:
        return self._read_socket.fileno()

    def close(self) -> None:
        self._read_socket.close()
        self._write_socket.close()
