"""What every view can reach, and the URL converters that the routes share."""

from collections.abc import Sequence

from flask import current_app
from werkzeug.routing import BaseConverter, ValidationError

from edge_runtime.client import Link
from edge_runtime.review.decisions import Decisions
from edge_runtime.screen.review_queue import ReviewQueue
from edge_runtime.screen.settings import Settings
from edge_runtime.screen.station_proxy import StationProxy

STATION = "/<station:station>"
SEQ = "<seq:seq>"


class ScreenContext:
    def __init__(self, links: Sequence[Link], decisions: Decisions, settings: Settings) -> None:
        self.decisions, self.settings = decisions, settings
        self.stations = [
            StationProxy(number, link, settings.shifts, decisions)
            for number, link in enumerate(links, 1)
        ]
        self.queues = {station: ReviewQueue(station, decisions) for station in self.stations}


def get_context() -> ScreenContext:
    context: ScreenContext = current_app.extensions["context"]
    return context


class StationConverter(BaseConverter):
    """A station is addressed by its position on the command line, so no name enters a path."""

    regex = "[1-9][0-9]?"

    def to_python(self, value: str) -> StationProxy:
        if int(value) > len(get_context().stations):
            raise ValidationError
        return get_context().stations[int(value) - 1]

    def to_url(self, value: StationProxy) -> str:
        return str(value.number)


class SeqConverter(BaseConverter):
    """At most 15 digits, which is below the protocol's MAX_INTEGER."""

    regex = "[1-9][0-9]{0,14}"

    def to_python(self, value: str) -> int:
        return int(value)
