"""The Modbus TCP transport: a pymodbus server that accepts only the allowed masters.

pymodbus does not tell a datastore which peer is asking, so each connection is its own datastore.
"""

import asyncio
import logging
import time
from collections.abc import Collection
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any, cast

from pymodbus.constants import ExcCodes
from pymodbus.pdu import ExceptionResponse, ModbusPDU
from pymodbus.server import ModbusTcpServer
from pymodbus.server.requesthandler import ServerRequestHandler
from pymodbus.simulator import SimData, SimDevice

from edge_runtime.common import systemd
from edge_runtime.common.log_filter import RepeatFilter
from edge_runtime.plc.modbus_registers import REGISTER_COUNT, decode_registers, encode_registers
from edge_runtime.plc.network import check_listen_address
from edge_runtime.plc.signals import ApplyInputs, GetOutputs, MasterConflictError

log = logging.getLogger(__name__)
log.addFilter(RepeatFilter())
logging.getLogger("pymodbus").addHandler(logging.NullHandler())  # It dumps each invalid frame.

FUNCTION_CODES = {3, 4, 6, 16, 23}
"""Read holding or input registers, write one or several, and write and read in one request."""
MAX_CONNECTIONS = 32


@dataclass(frozen=True)
class ModbusTransport:
    listen: tuple[str, int]
    allowed: Collection[IPv4Address | IPv6Address]

    def check_setup(self) -> str:
        return check_listen_address(*self.listen)

    async def serve_signals(
        self, apply_inputs: ApplyInputs, get_outputs: GetOutputs, result_event: asyncio.Event
    ) -> None:
        self.check_setup()  # pymodbus does not report why a bind failed.
        server = _Server(self, apply_inputs, get_outputs)
        await server.serve_forever(background=True)
        log.info("Serving Modbus TCP on %s port %d.", *self.listen)
        systemd.send_notification("READY=1")
        try:
            await asyncio.Future()
        finally:
            server.close()


class _Server(ModbusTcpServer):
    def __init__(
        self, transport: ModbusTransport, apply_inputs: ApplyInputs, get_outputs: GetOutputs
    ) -> None:
        super().__init__(SimDevice(0, SimData(0)), address=transport.listen)
        self.allowed = transport.allowed
        self.apply_inputs, self.get_outputs = apply_inputs, get_outputs

    def callback_new_connection(self) -> "_Connection":
        return _Connection(self, None, None, None)  # type: ignore[no-untyped-call]

    def evict_idle_connection(self) -> None:
        """A PLC that loses power closes nothing, so its old connections would accumulate."""
        connections = cast(list[_Connection], list(self.active_connections.values()))
        if len(accepted := [each for each in connections if each.peer]) > MAX_CONNECTIONS:
            min(accepted, key=lambda each: each.last_request_time).close()


class _Connection(ServerRequestHandler):
    server: _Server
    peer, last_request_time = "", 0.0

    def callback_connected(self) -> None:
        address = self.transport.get_extra_info("peername")
        if address and ip_address(address[0]) in self.server.allowed:
            self.peer, self.last_request_time = address[0], time.monotonic()
            self.server.evict_idle_connection()
        else:
            peer = address[0] if address else "a master"
            log.warning("Rejected %s, which --allow does not name.", peer, extra={"subject": peer})
            self.close()

    async def handle_request(self, pdu: ModbusPDU, addr: tuple[Any, ...] | None = None) -> None:
        if not self.peer:
            return
        self.last_request_time = time.monotonic()
        response: ModbusPDU
        if pdu.function_code not in FUNCTION_CODES:
            response = ExceptionResponse(pdu.function_code, ExcCodes.ILLEGAL_FUNCTION)
        elif getattr(pdu, "read_address", 0) + getattr(pdu, "read_count", 0) > REGISTER_COUNT:
            # Function 23 would apply its write before it validates the read range.
            response = ExceptionResponse(pdu.function_code, ExcCodes.ILLEGAL_ADDRESS)
        else:
            response = await pdu.datastore_update(cast(Any, self), pdu.dev_id)
        response.transaction_id, response.dev_id = pdu.transaction_id, pdu.dev_id
        self.pdu_send(response, addr)

    async def async_getValues(
        self, _unit: int, _function: int, address: int, count: int = 1
    ) -> list[int] | ExcCodes:
        if address + count > REGISTER_COUNT:
            return ExcCodes.ILLEGAL_ADDRESS
        return encode_registers(self.server.get_outputs(self.peer))[address : address + count]

    async def async_setValues(
        self, _unit: int, _function: int, address: int, values: list[int]
    ) -> ExcCodes | None:
        try:
            self.server.apply_inputs(self.peer, decode_registers(address, values))
        except IndexError:
            return ExcCodes.ILLEGAL_ADDRESS
        except ValueError:
            return ExcCodes.ILLEGAL_VALUE
        except MasterConflictError as master:
            message = f"Rejected a write from {self.peer}, as {master} is the master."
            log.warning("%s", message, extra={"subject": self.peer})
            return ExcCodes.DEVICE_BUSY
        return None
