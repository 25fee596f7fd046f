"""The control socket, served by its own thread, independently of the inspection loop."""

import select
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import msgspec
import zmq
import zmq.auth

from edge_runtime.errors import UserError
from edge_runtime.protocol.replies import Error, Picture, Reply
from edge_runtime.protocol.requests import MAX_REQUEST_BYTES, Request
from edge_runtime.protocol.sockets import Context, bind, is_local
from edge_runtime.station.wakeup_socket import WakeupSocket

Response = Reply | tuple[Picture, bytes]
Send = Callable[[Response], None]

IO_THREAD_LAG_S = 0.008
MAX_MESSAGE_BYTES = 4 * 2**20
LINGER_MS = 1000

_decode_request = msgspec.json.Decoder(Request).decode


class Peer(NamedTuple):
    """The sender of one request."""

    send: Send
    """Sends the reply, from any thread."""
    arrived_after: float
    key_name: str | None
    """The name of the *.key file that authenticated it."""


class ArrivalClock:
    """A lower bound on the arrival time of the next request, valid across a process stall.

    After a stall the socket can look empty while ZeroMQ's I/O thread catches up, so the bound is
    not the last time at which it was empty but the time before that.
    """

    def __init__(self, bind_time: float) -> None:
        self.earliest_time = bind_time
        self._last_empty_time: float | None = None

    def record_empty_socket(self, now: float) -> None:
        if self._last_empty_time is None:  # The I/O thread has run while the models loaded.
            self.earliest_time = self._last_empty_time = now
        elif now - self._last_empty_time >= IO_THREAD_LAG_S:
            self.earliest_time, self._last_empty_time = self._last_empty_time, now


class ControlSocket:
    def __init__(self, context: Context, address: str, keys: Path | None) -> None:
        if not keys and not is_local(address):
            raise UserError(
                f"--control {address} is not a loopback address such as tcp://127.0.0.1:5556, so "
                "it needs keys. Run `edge-ctl keys DIRECTORY` and give --keys DIRECTORY/station."
            )
        self._socket = context.socket(zmq.ROUTER)
        self._socket.maxmsgsize, self._socket.rcvhwm = MAX_MESSAGE_BYTES, 16
        self._socket.linger = LINGER_MS
        if not keys:  # With a domain, ZeroMQ rejects an old framing that a web page could mimic.
            self._socket.zap_domain = b"control"
        bind(self._socket, address, "control", keys)
        self._key_names: dict[object, str] = {
            zmq.auth.load_certificate(path)[0].decode(): path.stem
            for path in (keys.glob("*.key") if keys else ())
        }
        self._arrival_clock = ArrivalClock(time.monotonic())
        self._lock = threading.RLock()
        self._wakeup_socket = WakeupSocket()
        self._is_stopping = False

    def serve_requests(
        self, handle_request: Callable[[Request, Peer], None], run_tick: Callable[[], float]
    ) -> None:
        """Serve until stopped. `run_tick` returns the latest time for its own next call."""
        # Other threads send on the socket, so the wait is on its descriptor, without the lock.
        socket_fd, wakeup_fd = cast(int, self._socket.get(zmq.FD)), self._wakeup_socket.fileno()
        while not self._is_stopping:
            next_tick, now = run_tick(), time.monotonic()
            if not self._has_request():
                self._arrival_clock.record_empty_socket(now)
                if (
                    wakeup_fd
                    in select.select([socket_fd, wakeup_fd], [], [], max(0, next_tick - now))[0]
                ):
                    self._wakeup_socket.clear()
            if self._has_request():
                self._receive_request(handle_request)

    def stop(self) -> None:
        self._is_stopping = True
        self._wakeup_socket.notify()

    def close(self) -> None:
        with self._lock:
            self._socket.close()
        self._wakeup_socket.close()

    def _has_request(self) -> bool:
        with self._lock:
            return bool(cast(int, self._socket.get(zmq.EVENTS)) & zmq.POLLIN.value)

    def _receive_request(self, handle_request: Callable[[Request, Peer], None]) -> None:
        with self._lock:
            messages = self._socket.recv_multipart(copy=False)
        frames = [message.bytes for message in messages]
        start = frames.index(b"", 1) + 1 if b"" in frames[1:] else 1
        send, body = partial(self._send_response, frames[:start]), frames[start:]
        try:
            if len(body) != 1 or len(body[0]) > MAX_REQUEST_BYTES:
                raise ValueError(
                    f"A request must be one frame of up to {MAX_REQUEST_BYTES:,} bytes"
                )
            request = _decode_request(body[0])
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            send(Error(code="bad_request", message=f"{str(error)[:500]}."))
        else:
            key_name = self._key_names[messages[-1].get("User-Id")] if self._key_names else None
            handle_request(request, Peer(send, self._arrival_clock.earliest_time, key_name))

    def _send_response(self, envelope: list[bytes], response: Response) -> None:
        """Send from the caller's thread, as waking the control thread would delay a verdict."""
        reply, *files = response if isinstance(response, tuple) else (response,)
        frames = [*envelope, msgspec.json.encode(reply), *files]
        with self._lock:
            if self._socket.closed:
                return
            self._socket.send_multipart(frames, copy=False)
            if self._has_request():  # A send can consume the edge-triggered descriptor's event.
                self._wakeup_socket.notify()
