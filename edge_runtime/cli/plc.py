"""The `edge-ctl` commands that run a bridge to a PLC or a broker."""

import re
import shlex
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Context, Option

from edge_runtime.cli import command_context, create_app
from edge_runtime.cli.options import (
    ControlOption,
    EncryptedOption,
    KeysOption,
    PublishOption,
    add_shared_options,
    get_result_keys,
)
from edge_runtime.errors import UserError, explain_import_error
from edge_runtime.protocol.messages import DEFAULT_CONTROL, DEFAULT_PUBLISH

if TYPE_CHECKING:
    from edge_runtime.plc.signals import PlcTransport

MAX_UINT16 = 0xFFFF
CHECK_ONLY = "check only"
"""As the context's object, makes a command return its setup check instead of running."""
TAG_PATTERN = r"(Program:\w+\.)?[A-Za-z_]\w{0,39}"

StationOption = Annotated[str | None, Option(help="Work only with a station of this name.")]
PlcOption = Annotated[str, Option(metavar="HOST[:PORT]", help="The PLC's address.")]
PollOption = Annotated[int, Option(min=1, max=1000, help="The interval between reads of the PLC.")]


def _parse_ip_address(text: str, option: str) -> IPv4Address | IPv6Address:
    try:
        return ip_address(text.strip("[]"))
    except ValueError:
        raise BadParameter(f"{option} needs an IP address such as 192.168.0.10: {text!r}") from None


def _parse_listen(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(.+):([0-9]{1,5})", text)
    if not match or not 0 < int(match[2]) <= MAX_UINT16:
        raise BadParameter(f"--listen {text} is not ADDRESS:PORT, as in 192.168.0.20:502.")
    return str(_parse_ip_address(match[1], "--listen")), int(match[2])


def _parse_plc(text: str, default_port: int) -> tuple[str, int]:
    match = re.fullmatch(r"([\w-]{1,63}(?:\.[\w-]{1,63})*)(?::([0-9]{1,5}))?", text, re.ASCII)
    if not match or not 0 < (port := int(match[2] or default_port)) <= MAX_UINT16:
        raise BadParameter(f"--plc {text} is not HOST or HOST:PORT, as in 192.168.0.10.")
    return match[1], port


def _parse_products(pairs: list[str]) -> dict[int, str]:
    products: dict[int, str] = {}
    for pair in pairs:
        match = re.fullmatch(r"([0-9]{1,5})=(.{1,64})", pair)
        if not match or not 0 < int(match[1]) <= MAX_UINT16:
            raise BadParameter(f"--product {pair} is not NUMBER=NAME with a number of 1 to 65535.")
        if products.setdefault(int(match[1]), match[2]) != match[2]:
            raise BadParameter(f"--product gives the number {match[1]} to two products.")
    return products


def _make_bridge_command(create_transport: Callable[..., "PlcTransport"]) -> Callable[..., Any]:
    """Return a command with the options of `create_transport` and those of every PLC bridge."""

    def run_plc_bridge(
        context: Context,
        product: Annotated[
            list[str] | None,
            Option(metavar="NUMBER=NAME", help="The PLC's number for a product; repeatable."),
        ] = None,
        station: StationOption = None,
        control: ControlOption = DEFAULT_CONTROL,
        keys: KeysOption = None,
        master_timeout_ms: Annotated[
            int,
            Option(min=10, max=3_600_000, help="Reset the handshake if the PLC is idle so long."),
        ] = 2000,
        station_timeout_ms: Annotated[
            int, Option(min=300, max=3_600_000, help="Reset it if the station does not reply.")
        ] = 1500,
        **arguments: Any,
    ) -> str | None:
        products = _parse_products(product or [])
        if context.obj == CHECK_ONLY:
            return create_transport(**arguments).check_setup()
        with command_context(extra=str(context.info_name)):
            from edge_runtime.plc.bridge import BridgeSettings, run_bridge

            timeouts_s = master_timeout_ms / 1000, station_timeout_ms / 1000
            settings = BridgeSettings(products, control, keys, station, *timeouts_s)
            run_bridge(settings, create_transport(**arguments))
        return None

    return add_shared_options(run_plc_bridge, create_transport)


def create_modbus_transport(
    listen: Annotated[
        str, Option(metavar="ADDRESS:PORT", help="Where to serve, such as 192.168.0.20:502.")
    ],
    allow: Annotated[
        list[str], Option(metavar="ADDRESS", help="A master that may connect; repeatable.")
    ],
) -> "PlcTransport":
    """Let a PLC trigger a station and read its verdicts over Modbus TCP."""
    from edge_runtime.plc.modbus_server import ModbusTransport

    allowed = {_parse_ip_address(text, "--allow") for text in allow}
    return ModbusTransport(_parse_listen(listen), allowed)


def create_opcua_transport(
    listen: Annotated[
        str, Option(metavar="ADDRESS:PORT", help="Where to serve.")
    ] = "127.0.0.1:4840",
    certificates: Annotated[
        Path | None,
        Option(metavar="DIRECTORY", help="Encrypt, and admit only the clients in its trusted/."),
    ] = None,
) -> "PlcTransport":
    """Serve a station's trigger and verdicts to OPC UA clients."""
    from edge_runtime.plc.opcua import OpcUaTransport

    return OpcUaTransport(_parse_listen(listen), certificates)


def create_s7_transport(
    plc: PlcOption,
    db: Annotated[int, Option(min=1, max=MAX_UINT16, help="The data block's number.")],
    rack: Annotated[int, Option(min=0, max=7, help="The CPU's rack.")] = 0,
    slot: Annotated[int, Option(min=0, max=31, help="The CPU's slot; 2 on an S7-300.")] = 1,
    poll_ms: PollOption = 10,
) -> "PlcTransport":
    """Exchange triggers and verdicts with a data block of a Siemens S7 PLC."""
    from edge_runtime.plc.polling import PollingTransport
    from edge_runtime.plc.s7 import S7Connection

    connect = partial(S7Connection, *_parse_plc(plc, 102), rack, slot, db)
    return PollingTransport(f"DB{db} of {plc}", connect, poll_ms / 1000)


def create_ethernet_ip_transport(
    plc: PlcOption,
    input_tag: Annotated[str, Option(help="The array that the PLC writes.")] = "InspectIn",
    output_tag: Annotated[str, Option(help="The array that the bridge writes.")] = "InspectOut",
    slot: Annotated[int, Option(min=0, max=31, help="The controller's slot.")] = 0,
    poll_ms: PollOption = 10,
) -> "PlcTransport":
    """Exchange triggers and verdicts with tags of a Logix controller over EtherNet/IP."""
    from edge_runtime.plc.ethernet_ip import LogixConnection
    from edge_runtime.plc.polling import PollingTransport

    for option, tag in (("--input-tag", input_tag), ("--output-tag", output_tag)):
        if not re.fullmatch(TAG_PATTERN, tag, re.ASCII):
            raise BadParameter(f"{option} {tag} is not a tag such as Name or Program:Main.Name.")
    if input_tag.lower() == output_tag.lower():
        raise BadParameter(f"--input-tag and --output-tag are both {input_tag}.")
    connect = partial(LogixConnection, *_parse_plc(plc, 44818), slot, input_tag, output_tag)
    return PollingTransport(f"{input_tag} and {output_tag} of {plc}", connect, poll_ms / 1000)


def run_mqtt_bridge(
    context: Context,
    broker: Annotated[str, Option(metavar="URL", help="mqtt://HOST:PORT, or mqtts:// for TLS.")],
    credentials: Annotated[Path | None, Option(help="A file with USERNAME:PASSWORD.")] = None,
    ca_file: Annotated[
        Path | None, Option(help="The broker's CA, as PEM.", show_default="the system's")
    ] = None,
    client_certificate: Annotated[
        Path | None, Option(help="A PEM file with this client's certificate and key.")
    ] = None,
    state: Annotated[
        Path | None, Option(help="The directory for the last seq that the broker has.")
    ] = None,
    after: Annotated[int, Option(min=0, help="On the first start, skip up to this seq.")] = 0,
    station: StationOption = None,
    publish: PublishOption = DEFAULT_PUBLISH,
    control: ControlOption = DEFAULT_CONTROL,
    keys: KeysOption = None,
    encrypted: EncryptedOption = False,
) -> str | None:
    """Publish a station's results, alarms and state to an MQTT broker."""
    get_result_keys(keys, encrypted)
    is_check = context.obj == CHECK_ONLY
    with nullcontext() if is_check else command_context(extra="mqtt"):
        from edge_runtime.client import Link
        from edge_runtime.plc.mqtt import MqttBridge
        from edge_runtime.plc.mqtt_broker import load_broker_settings

        settings = load_broker_settings(broker, credentials, ca_file, client_certificate)
        bridge = MqttBridge(
            settings, Link(publish, control, keys, encrypted), station, state, after
        )
        if is_check:
            return bridge.check_setup()
        bridge.run_bridge()
    return None


COMMANDS = {
    "modbus": _make_bridge_command(create_modbus_transport),
    "opcua": _make_bridge_command(create_opcua_transport),
    "s7": _make_bridge_command(create_s7_transport),
    "ethernet-ip": _make_bridge_command(create_ethernet_ip_transport),
    "mqtt": run_mqtt_bridge,
}
"""Each bridge by the name of its command, which is also the name of its extra."""


def check_bridge(command_line: str) -> str:
    """Test the setup of `edge-ctl COMMAND_LINE`. Return a summary, or raise UserError."""
    app = create_app()
    for name, function in COMMANDS.items():
        app.command(name)(function)
    try:
        arguments = shlex.split(command_line)
        return str(app(arguments, standalone_mode=False, obj=CHECK_ONLY))
    except ImportError as error:
        raise UserError(explain_import_error(error, arguments[0])) from error
    except Exception as error:  # Typer does not export the base class of its usage errors.
        if not (isinstance(error, ValueError) or hasattr(error, "format_message")):
            raise
        detail = getattr(error, "format_message", error.__str__)()
        raise UserError(f"--bridge {command_line!r} is invalid: {detail}") from error
