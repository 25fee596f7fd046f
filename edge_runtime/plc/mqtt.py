"""Forwards a station's results, alarms and state to an MQTT broker. It never gates a part.

The station's journal is the only queue. The bridge stores the last seq that the broker has
acknowledged, and each connection starts by replaying the journal from there.
"""

import logging
import re
import signal
import threading
import time
from collections import deque
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import msgspec
import platformdirs

from edge_runtime.client import Client, Link, Missing, NoReply, Replayed, Silence, Subscriber
from edge_runtime.common import systemd
from edge_runtime.common.files import compute_digest, decode_versioned, write_atomically
from edge_runtime.common.log_filter import RepeatFilter
from edge_runtime.errors import UserError
from edge_runtime.plc.mqtt_broker import (
    BrokerConnection,
    BrokerLinkError,
    BrokerRefusedError,
    BrokerSettings,
)
from edge_runtime.protocol.messages import Alarm, Heartbeat, Result

log = logging.getLogger(__name__)
log.addFilter(RepeatFilter())

MAX_UNACKNOWLEDGED = 100
RECONNECT_INTERVAL_S = 0.5
RECEIVE_TIMEOUT_S = 0.05
SAVE_INTERVAL_S = 1.0
DRAIN_TIMEOUT_S = 2.0
CURSOR_FORMAT = 1


class StationState(msgspec.Struct, kw_only=True):
    """The retained payload. `state` is a heartbeat's, `unreachable`, or the will's `offline`."""

    station: str
    state: str
    ready: bool = False
    reason: str | None = None
    model: str | None = None
    product: str | None = None
    alarms: list[str] = []


class _StoredCursor(msgspec.Struct):
    format: int
    seq: int


class Cursor:
    """The last seq up to which the broker has acknowledged every result."""

    def __init__(self, path: Path, initial_seq: int) -> None:
        self._path, self._save_time, self.seq = path, 0.0, initial_seq
        try:
            content = path.read_bytes()
            self.seq = decode_versioned(content, _StoredCursor, CURSOR_FORMAT, f"{path} has").seq
        except FileNotFoundError:
            path.parent.mkdir(parents=True, exist_ok=True)
        except msgspec.DecodeError:
            log.warning("%s is corrupt; resending from seq %d.", path, initial_seq + 1)
        self._saved_seq = self.seq

    def save_seq(self, min_interval_s: float = 0) -> None:
        if self.seq != self._saved_seq and time.monotonic() >= self._save_time + min_interval_s:
            self._save_time = time.monotonic()
            try:
                content = msgspec.json.encode(_StoredCursor(CURSOR_FORMAT, self.seq))
                write_atomically(self._path, content)
                self._saved_seq = self.seq
            except OSError as error:  # A restart then repeats results, and loses none.
                extra = {"subject": "cursor"}
                log.warning("Cannot write %s: %s.", self._path, error.strerror, extra=extra)


def escape_topic_level(name: str) -> str:
    """Percent-encode the wildcards, which a published topic must not contain."""
    return re.sub(r"[%+#]", lambda match: f"%{ord(match[0]):02X}", name)


@dataclass(frozen=True)
class MqttBridge:
    broker: BrokerSettings
    link: Link
    station: str | None
    state_directory: Path | None
    initial_seq: int

    def check_setup(self) -> str:
        BrokerConnection(self.broker, client_id="").close()
        return f"{self.broker.url} accepts the connection"

    def run_bridge(self) -> None:
        """Forward until SIGINT or SIGTERM. Neither the station nor the broker need be running."""
        stop_event, has_connected = threading.Event(), False
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: stop_event.set())
        systemd.send_notification("READY=1")
        directory = self.state_directory or platformdirs.user_state_path("edge-inspect-mqtt")
        cursors: dict[str, Cursor] = {}
        while not stop_event.is_set():
            try:
                if (station := self._get_station_name()) not in cursors:
                    digest = compute_digest(f"{self.broker.url} {station}".encode())
                    cursors[station] = Cursor(directory / f"{digest}.json", self.initial_seq)
                with closing(_Forwarder(self.broker, station, cursors[station])) as forwarder:
                    has_connected = True
                    forwarder.forward_events(self.link, stop_event)
            except (NoReply, BrokerLinkError, BrokerRefusedError) as error:
                if isinstance(error, BrokerRefusedError) and not has_connected:
                    raise
                log.warning("%s", error, extra={"subject": "link"})
            time.sleep(0 if stop_event.is_set() else RECONNECT_INTERVAL_S)

    def _get_station_name(self) -> str:
        if self.station:
            return self.station
        assert self.link.control
        with Client(self.link.control, self.link.keys, timeout_s=1) as client:
            return client.status().heartbeat.station


class _Forwarder:
    """One connection to the broker, with its own subscription, so no queue outlives it."""

    def __init__(self, broker: BrokerSettings, station: str, cursor: Cursor) -> None:
        self._url, self._station, self._cursor = broker.url, station, cursor
        self._prefix = f"edge-inspect/{escape_topic_level(station)}"
        self._state = StationState(station=station, state="offline")
        will = f"{self._prefix}/state", msgspec.json.encode(self._state)
        self._connection = BrokerConnection(broker, f"edge-inspect-{station}", will)
        self._pending: deque[tuple[int, int | None]] = deque()
        """The id of each unacknowledged message, and the seq that it completes."""

    def forward_events(self, link: Link, stop_event: threading.Event) -> None:
        with Subscriber(link, after={self._station: self._cursor.seq}) as subscriber:
            while not stop_event.is_set():
                self._connection.check_link()
                if len(self._pending) >= MAX_UNACKNOWLEDGED:
                    self._connection.activity.wait(RECEIVE_TIMEOUT_S)
                elif (event := subscriber.receive(RECEIVE_TIMEOUT_S)) is not None:
                    self._forward_event(event.result if isinstance(event, Replayed) else event)
                self._advance_cursor()
                self._cursor.save_seq(SAVE_INTERVAL_S)
        deadline = time.monotonic() + DRAIN_TIMEOUT_S
        while self._pending and self._connection.activity.wait(deadline - time.monotonic()):
            self._advance_cursor()

    def close(self) -> None:
        self._connection.close()
        self._advance_cursor()
        self._cursor.save_seq()

    def _forward_event(self, event: object) -> None:
        if isinstance(event, Silence):
            log.warning("%s: %s.", event.publish, event.detail, extra={"subject": "link"})
            self._publish_state(StationState(station=self._station, state="unreachable"))
        elif (station := getattr(event, "station", None)) != self._station:
            raise UserError(
                f"--publish is the station {station!r}; expected {self._station!r}. "
                "Check --publish, --control and --station."
            )
        elif isinstance(event, Heartbeat):
            self._publish_state(msgspec.convert(event, StationState, from_attributes=True))
        elif isinstance(event, Result):
            self._publish("result", event, event.seq)
        elif isinstance(event, Missing):
            self._publish("missing", event, event.last)
        elif isinstance(event, Alarm):
            self._publish("alarm", event)

    def _publish_state(self, state: StationState) -> None:
        if state != self._state:
            self._state = state
            self._publish("state", state)

    def _publish(self, level: str, payload: object, seq: int | None = None) -> None:
        topic, content = f"{self._prefix}/{level}", msgspec.json.encode(payload)
        message_id = self._connection.publish_message(topic, content, retain=level == "state")
        self._pending.append((message_id, seq))

    def _advance_cursor(self) -> None:
        self._connection.activity.clear()
        while self._pending and self._connection.pop_acknowledgement(self._pending[0][0]):
            if (seq := self._pending.popleft()[1]) is not None:
                self._cursor.seq = seq
            if not self._pending and self._state.state != "unreachable":
                log.info(
                    "Publishing %s/ to %s.", self._prefix, self._url, extra={"subject": "link"}
                )
