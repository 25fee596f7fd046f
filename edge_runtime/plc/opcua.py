"""The OPC UA transport: a server with a node for each signal, and a trigger method.

Names follow OPC 40100-1 (Machine Vision) where a signal has a counterpart there.
"""

import asyncio
import gc
import logging
import socket
from dataclasses import dataclass
from datetime import timezone
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from asyncua import ua
from asyncua.server.internal_session import InternalSession
from asyncua.server.server import Server
from asyncua.ua.attribute_ids import AttributeIds
from asyncua.ua.status_codes import StatusCodes

from edge_runtime.common import systemd
from edge_runtime.common.log_filter import RepeatFilter
from edge_runtime.errors import UserError
from edge_runtime.plc.network import check_listen_address
from edge_runtime.plc.opcua_security import Certificates, load_certificates
from edge_runtime.plc.signals import (
    ApplyInputs,
    GetOutputs,
    MasterConflictError,
    PlcInputs,
    PlcOutputs,
    encode_fault,
    wait_for_result,
)

log = logging.getLogger(__name__)
log.addFilter(RepeatFilter())
logging.getLogger("asyncua").addHandler(logging.NullHandler())

NAMESPACE_URI, NAMESPACE_INDEX = "urn:edge-inspect", 2
REFRESH_INTERVAL_S = 0.02
MAX_MESSAGE_BYTES = 2**20
ENCRYPTED_POLICIES = [
    ua.SecurityPolicyType.Basic256Sha256_SignAndEncrypt,
    ua.SecurityPolicyType.Aes128Sha256RsaOaep_SignAndEncrypt,
    ua.SecurityPolicyType.Aes256Sha256RsaPss_SignAndEncrypt,
]
BOOLEAN, STRING = ua.VariantType.Boolean, ua.VariantType.String
UINT16, UINT32 = ua.VariantType.UInt16, ua.VariantType.UInt32
NODES = {
    "Inputs.MeasId": ("trigger_id", UINT16),
    "Inputs.ProductId": ("product", UINT16),
    "Inputs.PartId": ("serial", STRING),
    "Inputs.Trigger": ("trigger", BOOLEAN),
    "Inputs.ResultAck": ("result_ack", BOOLEAN),
    "Status.Ready": ("ready", BOOLEAN),
    "Status.Heartbeat": ("heartbeat", UINT16),
    "Status.ProductId": ("running_product", UINT16),
    "Status.Alarm": ("alarm", BOOLEAN),
    "Status.TriggerAck": ("trigger_ack", BOOLEAN),
    "Result.Verdict": ("verdict", UINT16),
    "Result.Reason": ("reason", UINT16),
    "Result.MeasId": ("result_id", UINT16),
    "Result.PartId": ("result_serial", STRING),
    "Result.ResultId": ("seq", UINT32),
    "Result.ClassCode": ("class_code", UINT16),
    "Result.Confidence": ("confidence", UINT16),
    "Result.DefectCount": ("defect_count", UINT16),
    "Result.MaxLengthPx": ("max_length_px", UINT16),
    "Result.MaxLength10um": ("max_length_10um", UINT16),
    "Result.Overrun": ("overrun", BOOLEAN),
    "Result.Valid": ("result_valid", BOOLEAN),
}
"""The signal and type of each node, by its string identifier."""
METHOD = "VisionSystem.StartSingleJob"
METHOD_INPUTS = ["Inputs.MeasId", "Inputs.PartId", "Inputs.ProductId"]
METHOD_OUTPUTS = [name for name in NODES if name.startswith("Result.")][:-2]


class _RequestError(Exception):
    """Rejects a write or a call with the status code that is its argument."""


def _make_node_id(name: str) -> ua.NodeId:
    return ua.NodeId(ua.String(name), ua.Int16(NAMESPACE_INDEX))


INPUT_NODES = {_make_node_id(name): name for name in NODES if name.startswith("Inputs.")}


def _encode_values(outputs: PlcOutputs) -> dict[str, Any]:
    """Return the value of each node, in the order of `NODES`."""
    signals = outputs.inputs._asdict() | outputs.status._asdict() | outputs.result._asdict()
    signals["seq"] = outputs.result.seq_high << 16 | outputs.result.seq_low
    converters: dict[ua.VariantType, Any] = {BOOLEAN: bool, STRING: bytes.decode}
    return {name: converters.get(type_, int)(signals[key]) for name, (key, type_) in NODES.items()}


def _decode_inputs(variants: dict[str, ua.Variant]) -> PlcInputs:
    """Raises _RequestError unless each variant is a scalar of its node's type."""
    signals: dict[str, Any] = {}
    for name, variant in variants.items():
        signal, variant_type = NODES[name]
        if variant.VariantType != variant_type or variant.is_array:
            raise _RequestError(StatusCodes.BadTypeMismatch)
        value = variant.Value
        signals[signal] = (
            (value or "").encode(errors="replace") if signal == "serial" else int(value)
        )
    return PlcInputs(**signals)


@dataclass(frozen=True)
class OpcUaTransport:
    listen: tuple[str, int]
    certificate_directory: Path | None

    def check_setup(self) -> str:
        certificates = self._load_certificates()
        clients = (
            f"{len(certificates.trusted)} trusted client(s)" if certificates else "unencrypted"
        )
        return f"{check_listen_address(*self.listen)}; {clients}"

    async def serve_signals(
        self, apply_inputs: ApplyInputs, get_outputs: GetOutputs, result_event: asyncio.Event
    ) -> None:
        certificates, (host, port) = self._load_certificates(), self.listen
        check_listen_address(host, port)
        url = f"opc.tcp://[{host}]:{port}/" if ":" in host else f"opc.tcp://{host}:{port}/"
        gc.disable()  # Collections that visit the large standard address space stall the loop.
        server = await _create_server(url, certificates)
        gc.freeze()
        gc.enable()
        nodes = _SignalNodes(server, apply_inputs, get_outputs)
        await nodes.create_nodes()
        server.iserver.create_session = lambda name, **_: _Session(nodes, name)  # type: ignore
        async with server:
            log.info("Serving OPC UA on %s (%s).", url, "encrypted" if certificates else "local")
            systemd.send_notification("READY=1")
            while True:
                await nodes.refresh_nodes()
                await wait_for_result(result_event, REFRESH_INTERVAL_S)

    def _load_certificates(self) -> Certificates | None:
        host = self.listen[0]
        if self.certificate_directory:
            return load_certificates(self.certificate_directory, host)
        if not ip_address(host).is_loopback:
            raise UserError(
                f"--listen {host} is not a loopback address, so it needs encryption. "
                "Give --certificates DIRECTORY; the server's own certificate is created there."
            )
        return None


async def _create_server(url: str, certificates: Certificates | None) -> Server:
    server = Server(user_manager=certificates)
    await server.init()
    server.set_endpoint(url)
    server.set_server_name("edge-inspect")
    server.limits.max_message_size = MAX_MESSAGE_BYTES
    # With user names enabled, asyncua admits `admin` with any password.
    server.set_identity_tokens([ua.AnonymousIdentityToken])
    # Session tokens are sequential, and asyncua attaches a channel before it authenticates it.
    server.iserver.lookup_external_session = lambda _: None  # type: ignore
    if certificates:
        server.iserver.certificate = certificates.certificate
        server.iserver.private_key = certificates.private_key
        await server.set_application_uri(certificates.application_uri)
    else:
        await server.set_application_uri(f"urn:{socket.gethostname()}:edge-inspect")
    server.set_security_policy(
        ENCRYPTED_POLICIES if certificates else [ua.SecurityPolicyType.NoSecurity]
    )
    await server.register_namespace(NAMESPACE_URI)
    return server


class _SignalNodes:
    """Mirrors the handshake in the address space, and applies clients' writes and calls to it."""

    def __init__(self, server: Server, apply_inputs: ApplyInputs, get_outputs: GetOutputs) -> None:
        self.server, self._apply_inputs, self._get_outputs = server, apply_inputs, get_outputs
        self._outputs = get_outputs("")
        self._values = _encode_values(self._outputs)
        self._refresh_event = asyncio.Event()
        self._is_call_active = False
        self.last_writer: _Session | None = None

    async def create_nodes(self) -> None:
        def get_names(name: str) -> tuple[ua.NodeId, ua.QualifiedName]:
            return _make_node_id(name), ua.QualifiedName(name.rpartition(".")[2], NAMESPACE_INDEX)

        def describe_argument(name: str) -> ua.Argument:
            data_type = ua.NodeId(ua.Int32(NODES[name][1].value))
            return ua.Argument(ua.String(name.rpartition(".")[2]), data_type, ua.Int32(-1))

        root = await self.server.nodes.objects.add_object(*get_names("VisionSystem"))
        groups = {
            group: await root.add_object(*get_names(group))
            for group in ("Inputs", "Status", "Result")
        }
        for name, (_, variant_type) in NODES.items():
            parent = groups[name.partition(".")[0]]
            node = await parent.add_variable(*get_names(name), self._values[name], variant_type)
            await node.set_writable(node.nodeid in INPUT_NODES)
        arguments = [[*map(describe_argument, names)] for names in (METHOD_INPUTS, METHOD_OUTPUTS)]
        await root.add_method(*get_names(METHOD), None, *arguments)

    async def refresh_nodes(self, peer: str = "") -> None:
        """Update the nodes that have changed. `Result.Valid` is false while a result changes."""
        previous, self._outputs = self._outputs, self._get_outputs(peer)
        if self._outputs != previous:
            updates = list(_encode_values(self._outputs).items())
            if self._outputs.result != previous.result:
                updates.insert(0, ("Result.Valid", False))
            now = ua.DateTime.now(timezone.utc)
            for name, value in updates:
                if self._values[name] != value:
                    self._values[name] = value
                    variant = ua.Variant(value, NODES[name][1])
                    data_value = ua.DataValue(variant, SourceTimestamp=now, ServerTimestamp=now)
                    await self.server.write_attribute_value(_make_node_id(name), data_value)
        self._refresh_event.set()

    def write_inputs(self, session: "_Session", variants: dict[str, ua.Variant]) -> None:
        """Apply one request atomically, or raise _RequestError."""
        if self._is_call_active:
            raise _RequestError(StatusCodes.BadResourceUnavailable)
        try:
            self._apply_inputs(peer := session.resolve_peer(), _decode_inputs(variants))
            self.last_writer = session
        except MasterConflictError as master:
            log.warning("Rejected %s, as %s is the master.", peer, master, extra={"subject": peer})
            raise _RequestError(StatusCodes.BadResourceUnavailable) from None

    async def run_job(self, session: "_Session", arguments: list[ua.Variant]) -> list[ua.Variant]:
        """Run one whole handshake for the caller, and return the values of `METHOD_OUTPUTS`."""
        if len(arguments) != len(METHOD_INPUTS):
            raise _RequestError(StatusCodes.BadInvalidArgument)
        outputs = self._get_outputs("")
        if outputs.status.trigger_ack or outputs.result.result_valid:
            raise _RequestError(StatusCodes.BadResourceUnavailable)
        self.write_inputs(session, dict(zip(METHOD_INPUTS, arguments, strict=True)))
        peer = session.peer
        # The acknowledgement shows that the edge is new, whatever the time since the last call.
        for trigger, result_ack in ((0, 1), (0, 0), (1, 0)):
            self._apply_inputs(peer, PlcInputs(trigger=trigger, result_ack=result_ack))
        self._is_call_active = True
        try:
            while not (outputs := self._get_outputs(peer)).result.result_valid:
                if not outputs.status.trigger_ack:  # A restart or a timeout reset the handshake.
                    outputs = outputs._replace(result=encode_fault(arguments[0].Value, "no_reply"))
                    break
                self._refresh_event.clear()
                await self._refresh_event.wait()
        finally:  # Also when the caller disconnects, so that no later caller gets this result.
            self._is_call_active = False
            self._apply_inputs(peer, PlcInputs(trigger=0, result_ack=1, serial=b""))
            self._apply_inputs(peer, PlcInputs(result_ack=0))
        values = _encode_values(outputs)
        return [ua.Variant(values[name], NODES[name][1]) for name in METHOD_OUTPUTS]


class _Session(InternalSession):
    """A client's session. Its writes and calls reach the handshake, never the address space."""

    def __init__(self, nodes: _SignalNodes, address: Any) -> None:
        server = nodes.server.iserver
        super().__init__(server, server.aspace, server.subscription_service, address, external=True)
        self._nodes, self.host, self.peer = nodes, address[0], f"{address[0]} port {address[1]}"

    def resolve_peer(self) -> str:
        """Each session is a peer, but a client that reconnects succeeds its own closed one."""
        last = self._nodes.last_writer
        if last and (last.host, last.user) == (self.host, self.user):
            transports = self.iserver.asyncio_transports
            if last.name not in [each.get_extra_info("peername") for each in transports]:
                self.peer = last.peer
        return self.peer

    async def read(self, params: ua.ReadParameters) -> list[ua.DataValue]:
        await self._nodes.refresh_nodes(self.peer)
        return await super().read(params)

    async def write(self, params: ua.WriteParameters) -> list[ua.StatusCode]:
        status, variants = ua.StatusCode(), {}
        try:
            for item in params.NodesToWrite:
                if item.NodeId not in INPUT_NODES or item.AttributeId != AttributeIds.Value:
                    raise _RequestError(StatusCodes.BadNotWritable)
                variants[INPUT_NODES[item.NodeId]] = item.Value.Value or ua.Variant()
            self._nodes.write_inputs(self, variants)
        except _RequestError as error:
            status = ua.StatusCode(error.args[0])
        await self._nodes.refresh_nodes()
        return [status] * len(params.NodesToWrite)

    async def call(self, params: list[ua.CallMethodRequest]) -> list[ua.CallMethodResult]:
        results = [ua.CallMethodResult() for _ in params]
        for request, result in zip(params, results, strict=True):
            try:
                if request.MethodId != _make_node_id(METHOD):
                    raise _RequestError(StatusCodes.BadMethodInvalid)
                arguments = request.InputArguments or []
                result.OutputArguments = await self._nodes.run_job(self, arguments)
            except _RequestError as error:
                result.StatusCode = ua.StatusCode(error.args[0])
        await self._nodes.refresh_nodes()
        return results
