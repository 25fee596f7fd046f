"""A network camera above a conveyor, whose test knows which part is under it."""

import itertools
import socket
import threading
import time
from contextlib import suppress

import cv2
import numpy as np

from tests.support.tiny_model import BGR, draw_part


class Conveyor:
    """Streams uncompressed video over HTTP. A frame shows the part that is there when it is due.

    `state` is `running`; `stopped`, which closes every connection; `dropout`, which discards
    frames; or `frozen`, which buffers frames and later sends them all.
    """

    def __init__(self, fps: int = 50, height: int = 48, width: int = 64) -> None:
        self.label, self.state = "good", "running"
        self.connections = 0
        self._fps, self._size = fps, f"W{width} H{height}"
        self._images = {
            label: cv2.cvtColor(draw_part(label, height, width), cv2.COLOR_BGR2YUV_I420)
            for label in BGR
        }
        self._server = socket.create_server(("127.0.0.1", 0))
        self._client: socket.socket | None = None
        self.url = f"http://127.0.0.1:{self._server.getsockname()[1]}/live.y4m"
        self.options = ["--source", self.url, "--trigger-delay-ms", 0]
        threading.Thread(target=self._accept_clients, daemon=True).start()

    def close_connection(self) -> None:
        """Close the current connection, and accept the next."""
        if self._client:
            with suppress(OSError):
                self._client.shutdown(socket.SHUT_RDWR)

    def _accept_clients(self) -> None:
        with suppress(OSError), self._server:
            while True:
                self._client = client = self._server.accept()[0]
                self.connections += 1
                arguments = client, np.random.default_rng(self.connections)
                threading.Thread(target=self._send_frames, args=arguments, daemon=True).start()

    def _send_frames(self, client: socket.socket, rng: np.random.Generator) -> None:
        with suppress(OSError), client:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            client.recv(4096)
            header = f"HTTP/1.0 200 OK\r\n\r\nYUV4MPEG2 {self._size} F{self._fps}:1 Ip C420jpeg\n"
            buffer, start_time = bytearray(header.encode()), time.monotonic()
            for index in itertools.count():
                time.sleep(max(0, start_time + index / self._fps - time.monotonic()))
                if self.state == "stopped":
                    return
                if self.state == "dropout":
                    continue
                image = self._images[self.label]
                noisy = image + rng.integers(4, size=image.shape, dtype=np.uint8)
                buffer += b"FRAME\n" + noisy.tobytes()
                if self.state == "running":
                    client.sendall(buffer)
                    buffer.clear()

    def __enter__(self) -> "Conveyor":
        return self

    def __exit__(self, *_: object) -> None:
        self.state = "stopped"
        self._server.shutdown(socket.SHUT_RDWR)
