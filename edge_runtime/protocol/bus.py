"""Both ends of the ZeroMQ result bus."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import zmq

from edge_runtime.protocol.messages import MESSAGE_TYPES, Message, Result, format_topic
from edge_runtime.protocol.sockets import Context, bind, connect

QUEUE_LIMIT = 10_000
"""Messages held for a slow subscriber before ZeroMQ drops them, and it has to replay."""
LINGER_MS = 5000


class Publisher:
    def __init__(
        self, context: Context, address: str, station: str, keys: Path | None = None
    ) -> None:
        self._topics = {type_: format_topic(name, station) for name, type_ in MESSAGE_TYPES.items()}
        self._subscriber_count = 0
        self._socket = context.socket(zmq.XPUB)
        self._socket.sndhwm, self._socket.linger = QUEUE_LIMIT, LINGER_MS
        self._socket.maxmsgsize = 4096  # All that a peer may send is a subscription.
        self._socket.xpub_verboser = True
        bind(self._socket, address, "publish", keys)

    def send(self, message_type: type[Message], body: bytes) -> None:
        self._socket.send(self._topics[message_type], zmq.SNDMORE)
        self._socket.send(body)

    def count_subscribers(self) -> int:
        """Return how many subscriptions match this station's results."""
        while self._socket.poll(0):
            event = self._socket.recv()
            if self._topics[Result].startswith(event[1:]):
                self._subscriber_count += {b"\x01": 1, b"\x00": -1}.get(event[:1], 0)
        return self._subscriber_count

    def close(self) -> None:
        self._socket.close()


def subscribe(
    addresses: Sequence[str],
    prefixes: Sequence[bytes],
    timeout_s: float | None = None,
    keys: Path | None = None,
) -> Iterator[bytes]:
    """Yield the JSON of each message that matches a prefix, until none comes for `timeout_s`."""
    with ExitStack() as stack:
        sockets = [stack.enter_context(connect(zmq.SUB, address, keys)) for address in addresses]
        for socket in sockets:
            for prefix in prefixes:
                socket.subscribe(prefix)
        while readable := zmq.select(sockets, [], [], timeout_s)[0]:
            for socket in readable:
                yield socket.recv_multipart()[-1]
