"""Subscribes to stations, replays every gap in seq, and detects heartbeat timeouts."""

import math
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from itertools import islice
from pathlib import Path

import msgspec
import zmq

from edge_runtime.client.control import Client, Missing, NoReply
from edge_runtime.protocol.messages import (
    DEFAULT_CONTROL,
    DEFAULT_PUBLISH,
    MESSAGE_TYPES,
    Heartbeat,
    Message,
    Result,
)
from edge_runtime.protocol.replies import Refused
from edge_runtime.protocol.sockets import Socket, connect

REPLAY_BATCH_SIZE = 1000


class Link(msgspec.Struct, frozen=True):
    """How to reach one station. Without `control`, a gap is reported and not replayed."""

    publish: str = DEFAULT_PUBLISH
    control: str | None = DEFAULT_CONTROL
    keys: Path | None = None
    encrypted: bool = False
    """Whether the station runs with --encrypt-results."""


class Replayed(msgspec.Struct, frozen=True, tag="replayed", tag_field="event"):
    """A result from the journal. Its part has gone by, so it must not move anything."""

    result: Result


class Silence(msgspec.Struct, frozen=True, tag="silence", tag_field="event"):
    """A station cannot be followed. It is reported once; its next heartbeat ends the silence."""

    publish: str
    station: str | None
    detail: str


Event = Message | Replayed | Missing | Silence


class Subscriber(AbstractContextManager["Subscriber"]):
    """Gives each seq of each station once and in order: as `Result`, `Replayed` or in `Missing`.

    `after` is the last seq that the caller has, for all stations or by station's name. A station
    that it does not cover is followed from now on. Use a subscriber from one thread only.
    """

    def __init__(
        self, *links: Link, after: int | Mapping[str, int] | None = None, silence_s: float = 1.5
    ) -> None:
        self._subscriptions = [
            _StationSubscription(link, after, silence_s) for link in links or [Link()]
        ]
        self._events: deque[Event] = deque()

    def receive(self, timeout_s: float | None = None) -> Event | None:
        """Return the next event, or None after `timeout_s`. A replay can add to the wait."""
        deadline = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        while not self._events:
            for subscription in self._subscriptions:
                self._events.extend(subscription.poll_events())
            if self._events or any(each.pending_message for each in self._subscriptions):
                continue
            if (remaining_s := deadline - time.monotonic()) <= 0:
                return None
            sockets = [subscription.socket for subscription in self._subscriptions]
            zmq.select(sockets, [], [], min(remaining_s, 0.05))
        return self._events.popleft()

    def __iter__(self) -> Iterator[Event]:
        return iter(self.receive, None)

    def close(self) -> None:
        for subscription in self._subscriptions:
            subscription.close()

    def __exit__(self, *_: object) -> None:
        self.close()


class _StationSubscription:
    def __init__(self, link: Link, after: int | Mapping[str, int] | None, silence_s: float) -> None:
        self._link, self._after, self._silence_s = link, after, silence_s
        self._client = Client(link.control, link.keys, timeout_s=3) if link.control else None
        self.socket = self._open_socket()
        self.pending_message: Message | None = None
        """The live message that waits until the gap before it is filled."""
        self._station: str | None = None
        self._last_seq = 0
        self._heartbeat_time, self._is_silent = time.monotonic(), False

    def poll_events(self) -> list[Event]:
        """Return what there is now: a live message, or the next part of a gap."""
        if (message := self.pending_message or self._read_message()) is None:
            if time.monotonic() - self._heartbeat_time > self._silence_s:
                return self._report_silence(f"no heartbeat for {self._silence_s:g} s")
            return []
        self.pending_message = None
        if not isinstance(message, Result | Heartbeat):
            return [message]
        previous_seq = message.seq - isinstance(message, Result)
        if message.station != self._station:
            self._station, after = message.station, self._after
            start = after.get(message.station) if isinstance(after, Mapping) else after
            self._last_seq = previous_seq if start is None else start
        if previous_seq < self._last_seq:  # A new state directory restarts seq at 1.
            self._last_seq = 0
        if previous_seq > self._last_seq:
            return self._replay_gap(message, previous_seq)
        self._last_seq = message.seq
        if isinstance(message, Heartbeat):
            self._heartbeat_time, self._is_silent = time.monotonic(), False
        return [message]

    def close(self) -> None:
        self.socket.close()
        if self._client:
            self._client.close()

    def _replay_gap(self, message: Message, through: int) -> list[Event]:
        items: list[Result | Missing] = [Missing(message.station, self._last_seq + 1, through)]
        try:
            if self._client:
                items = [*islice(self._client.replay(self._last_seq, through), REPLAY_BATCH_SIZE)]
            names = {item.station for item in items}
            if names != {message.station}:
                raise Refused("failed", f"{self._link.control} belongs to another station.")
        except (NoReply, Refused) as error:
            # What has queued up meanwhile is stale. The next live message starts a new attempt.
            self.socket.close()
            self.socket = self._open_socket()
            return self._report_silence(f"cannot replay: {error}")
        self.pending_message = message
        self._last_seq = items[-1].last if isinstance(items[-1], Missing) else items[-1].seq
        return [Replayed(item) if isinstance(item, Result) else item for item in items]

    def _report_silence(self, detail: str) -> list[Event]:
        was_silent, self._is_silent = self._is_silent, True
        return [] if was_silent else [Silence(self._link.publish, self._station, detail)]

    def _open_socket(self) -> Socket:
        keys = self._link.keys if self._link.encrypted else None
        socket = connect(zmq.SUB, self._link.publish, keys)
        socket.subscribe(b"")
        return socket

    def _read_message(self) -> Message | None:
        while self.socket.poll(0):
            frames = self.socket.recv_multipart()
            type_name = frames[0].partition(b"/")[0].decode(errors="replace")
            if message_type := MESSAGE_TYPES.get(type_name):
                try:
                    return msgspec.json.decode(frames[-1], type=message_type)
                except msgspec.DecodeError as error:
                    message = f"{self._link.publish} is not a station of this release: {error}."
                    raise Refused("failed", message) from error
        return None
