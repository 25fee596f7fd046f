"""A connection to two DINT arrays of a Logix controller. docs/ethernet-ip.md gives the tags."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

from pylogix import PLC
from pylogix.lgx_comm import Connection

from edge_runtime.plc.polling import (
    PAYLOAD_FIELDS,
    PlcLayoutError,
    PlcLinkError,
    check_signature,
)
from edge_runtime.plc.signals import PlcInputs

DINT_TYPE = 0xC4
ENCAPSULATION_HEADER = struct.Struct("<2xH20x")
STRING = struct.Struct("<i84s")
"""A Logix STRING as COP copies it: its length, 82 characters and padding."""
STRING_AS_DINTS = struct.Struct(f"<{STRING.size // 4}i")
INPUT_LENGTH = 5 + STRING.size // 4
OUTPUT_LENGTH = 1 + len(PAYLOAD_FIELDS) + STRING.size // 4


class _FramedConnection(Connection):  # type: ignore[misc]
    def receive_data(self) -> bytes:
        """Read one packet. The base class loops forever if the peer closes in mid-packet."""
        with self.Socket.makefile("rb") as stream:
            header: bytes = stream.read(ENCAPSULATION_HEADER.size)
            if len(header) == ENCAPSULATION_HEADER.size:
                [length] = ENCAPSULATION_HEADER.unpack(header)
                if len(body := bytes(stream.read(length))) == length:
                    return header + body
        raise ConnectionResetError("the connection was closed")


class LogixConnection:
    def __init__(self, host: str, port: int, slot: int, input_tag: str, output_tag: str) -> None:
        self._name = f"{host} port {port}, slot {slot}"
        self._input_tag, self._output_tag = input_tag, output_tag
        self._plc = PLC(host, slot, port=port)
        self._plc.conn = _FramedConnection(self._plc)
        try:
            for tag, length in ((input_tag, INPUT_LENGTH), (output_tag, OUTPUT_LENGTH)):
                self._send_request(self._plc.Read, tag, 0, length)
                if self._plc.KnownTags[tag][0] != DINT_TYPE:
                    raise PlcLayoutError(f"The tag {tag} at {self._name} is not DINT[{length}].")
        except (PlcLayoutError, PlcLinkError):
            self.close()
            raise

    def read_inputs(self) -> PlcInputs:
        signature, *values = self._send_request(self._plc.Read, self._input_tag, 0, INPUT_LENGTH)
        check_signature(signature, f"{self._input_tag}[0] of {self._name}")
        length, serial = STRING.unpack(STRING_AS_DINTS.pack(*values[4:]))
        # A negative length selects too many bytes, so the handshake faults the part.
        return PlcInputs._make([*values[:4], serial[: length if length >= 0 else None]])

    def write_result_valid(self, value: int) -> None:
        self._send_request(self._plc.Write, self._output_tag, 0, value)

    def write_payload(self, values: Sequence[int], serial: bytes) -> None:
        text = STRING_AS_DINTS.unpack(STRING.pack(len(serial), serial))
        self._send_request(self._plc.Write, self._output_tag, 1, [*values, *text])

    def close(self) -> None:
        self._plc.Close()

    def _send_request(self, method: Callable[..., Any], tag: str, index: int, argument: Any) -> Any:
        try:
            response = method(f"{tag}[{index}]", argument)
            if (status := response.Status) == "Success":
                return response.Value
        except OSError as error:
            self._plc.conn.SocketConnected, status = False, error
        except (struct.error, LookupError):  # pylogix parses an error reply as if it held values.
            status = "invalid reply"
        if not self._plc.conn.SocketConnected:
            raise PlcLinkError(
                f"No connection to the Logix controller at {self._name}: {status}. "
                "Check --plc and --slot."
            )
        raise PlcLayoutError(
            f"Cannot access the tag {tag} at {self._name}: {status}. Expected {self._input_tag} as "
            f"DINT[{INPUT_LENGTH}] and {self._output_tag} as DINT[{OUTPUT_LENGTH}], with external "
            "access Read/Write. Check --input-tag and --output-tag."
        )
