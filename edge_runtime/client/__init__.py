"""A typed client for stations. It needs only pyzmq and msgspec."""

from edge_runtime.client.control import Client, Missing, NoReply
from edge_runtime.client.subscriber import Event, Link, Replayed, Silence, Subscriber
from edge_runtime.protocol.replies import Refused
from edge_runtime.protocol.requests import Search

__all__ = [
    "Client",
    "Event",
    "Link",
    "Missing",
    "NoReply",
    "Refused",
    "Replayed",
    "Search",
    "Silence",
    "Subscriber",
]
