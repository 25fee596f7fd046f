"""One connection to an MQTT broker. It never reconnects, so it never resends an old message."""

import os
import ssl
import threading
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import paho.mqtt.client as mqtt
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from edge_runtime.errors import UserError

DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
KEEPALIVE_S = 5
CONNECT_TIMEOUT_S = 10
CREDENTIALS_HELP = (
    "Give --credentials a file with USERNAME:PASSWORD, or set EDGE_INSPECT_MQTT_USERNAME and "
    "EDGE_INSPECT_MQTT_PASSWORD."
)


class BrokerLinkError(UserError):
    """The broker cannot be reached, or the connection has ended."""


class BrokerRefusedError(UserError):
    """The broker's certificate is not trusted, or it has rejected the client or a message."""


@dataclass(frozen=True, repr=False)
class BrokerSettings:
    url: str
    host: str
    port: int
    username: str | None
    password: str | None
    tls_context: ssl.SSLContext | None


def load_broker_settings(
    url: str, credentials: Path | None, ca_file: Path | None, client_certificate: Path | None
) -> BrokerSettings:
    if "@" in url:
        raise UserError(f"--broker must not hold credentials, which `ps` shows. {CREDENTIALS_HELP}")
    try:
        parts = urlsplit(url)
        port = parts.port or DEFAULT_PORTS[parts.scheme]
        if parts.scheme not in DEFAULT_PORTS or not parts.hostname or parts.path.strip("/"):
            raise ValueError(url)
        parts.hostname.encode("idna")
    except (ValueError, KeyError):
        raise UserError(f"--broker {url} is not mqtt://HOST:PORT or mqtts://HOST:PORT.") from None
    username = os.environ.get("EDGE_INSPECT_MQTT_USERNAME")
    password = os.environ.get("EDGE_INSPECT_MQTT_PASSWORD")
    if credentials:
        text = credentials.read_text("utf-8-sig", errors="replace").rstrip("\n")
        username, colon, password = text.partition(":")
        if not colon or "\n" in text:
            raise UserError(f"--credentials {credentials} must hold one line, USERNAME:PASSWORD.")
    context = None
    if parts.scheme == "mqtts":
        option = f"--ca-file {ca_file}"
        try:
            context = ssl.create_default_context(cafile=ca_file)
            if client_certificate:
                option = f"--client-certificate {client_certificate}"
                context.load_cert_chain(client_certificate, password="")
        except OSError as error:
            raise UserError(f"Cannot read {option} as PEM: {error}.") from error
    elif ca_file or client_certificate:
        raise UserError(f"--ca-file and --client-certificate need mqtts://; --broker is {url}.")
    return BrokerSettings(url, parts.hostname, port, username, password, context)


class BrokerConnection:
    """Publishes at QoS 1. `will` is the topic and payload of the retained last will."""

    def __init__(
        self, settings: BrokerSettings, client_id: str, will: tuple[str, bytes] | None = None
    ) -> None:
        self._url = settings.url
        self._error: UserError | None = None
        self._acknowledged: set[int] = set()
        self.activity = threading.Event()
        """Set at each acknowledgement, and when the connection opens or fails."""
        self._client = client = mqtt.Client(
            CallbackAPIVersion.VERSION2, client_id, protocol=mqtt.MQTTv5, reconnect_on_failure=False
        )
        client.on_connect = lambda _c, _u, _flags, code, _p: self._handle_connect(code)
        client.on_publish = lambda _c, _u, mid, code, _p: self._handle_acknowledgement(mid, code)
        client.on_disconnect = lambda _c, _u, _flags, code, _p: self._set_error(
            BrokerLinkError(f"Lost the MQTT broker {self._url}: {code}.")
        )
        client.username_pw_set(settings.username, settings.password)
        if settings.tls_context:
            client.tls_set_context(settings.tls_context)
        if will:
            client.will_set(*will, qos=1, retain=True)
        try:
            client.connect(settings.host, settings.port, KEEPALIVE_S)
        except ssl.SSLCertVerificationError as error:
            message = f"The certificate of {self._url} is not trusted: {error.verify_message}."
            raise BrokerRefusedError(f"{message} Check --ca-file and the host name.") from error
        except OSError as error:
            message = f"Cannot connect to the MQTT broker {self._url}: {error}. Check --broker."
            raise BrokerLinkError(message) from error
        client.loop_start()
        if not self.activity.wait(CONNECT_TIMEOUT_S):
            self._set_error(BrokerLinkError(f"{self._url} does not reply as an MQTT 5 broker."))
        if self._error:
            self.close()
            raise self._error

    def publish_message(self, topic: str, payload: bytes, retain: bool = False) -> int:
        """Queue a message, and return its id for `pop_acknowledgement`."""
        return self._client.publish(topic, payload, qos=1, retain=retain).mid

    def pop_acknowledgement(self, message_id: int) -> bool:
        """Return True, once, if the broker has accepted the message."""
        is_acknowledged = message_id in self._acknowledged
        if is_acknowledged:
            self._acknowledged.remove(message_id)
        return is_acknowledged

    def check_link(self) -> None:
        if self._error:
            raise self._error

    def close(self) -> None:
        """Disconnect, and ask the broker to publish the last will."""
        will_reason = ReasonCode(mqtt.DISCONNECT >> 4, "Disconnect with will message")
        self._client.disconnect(will_reason)
        self._client.loop_stop()

    def _handle_connect(self, code: ReasonCode) -> None:
        if code.is_failure:
            message = f"The MQTT broker {self._url} rejected the connection: {code}."
            if str(code) in ("Not authorized", "Bad user name or password"):
                self._set_error(BrokerRefusedError(f"{message} {CREDENTIALS_HELP}"))
            self._set_error(BrokerLinkError(message))
        self.activity.set()

    def _handle_acknowledgement(self, message_id: int, code: ReasonCode) -> None:
        if code.is_failure:
            message = f"The MQTT broker {self._url} rejected a message: {code}."
            self._set_error(BrokerRefusedError(f"{message} Allow writes to the station's topics."))
        else:
            self._acknowledged.add(message_id)
        self.activity.set()

    def _set_error(self, error: UserError) -> None:
        self._error = self._error or error
        self.activity.set()
