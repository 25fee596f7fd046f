"""A connection to one data block of a Siemens S7 PLC. docs/s7.md gives the block."""

import logging
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import snap7
from snap7.error import S7Error, S7ProtocolError

from edge_runtime.plc.polling import (
    PAYLOAD_FIELDS,
    PlcLayoutError,
    PlcLinkError,
    check_signature,
)
from edge_runtime.plc.signals import MAX_SERIAL_BYTES, PlcInputs

logging.getLogger("snap7").addHandler(logging.NullHandler())

# An S7 String is its capacity, its length and its characters.
INPUTS = struct.Struct(f">5H2B{MAX_SERIAL_BYTES}s")
RESULT_VALID = struct.Struct(">H")
PAYLOAD = struct.Struct(f">{len(PAYLOAD_FIELDS)}H2B{MAX_SERIAL_BYTES}s")
BLOCK_SIZE = INPUTS.size + RESULT_VALID.size + PAYLOAD.size
"""Fits in the smallest PDU, of 240 bytes, so no request is split."""


class S7Connection:
    def __init__(self, host: str, port: int, rack: int, slot: int, db_number: int) -> None:
        self._name, self._db_number = f"{host} port {port}", db_number
        self._client = snap7.Client()
        try:
            self._client.connect(host, rack, slot, tcp_port=port)
        except (S7Error, OSError) as error:
            raise PlcLinkError(
                f"Cannot connect to the S7 PLC at {self._name}, rack {rack}, slot {slot}: {error}. "
                "Check --plc, --rack and --slot."
            ) from error

    def read_inputs(self) -> PlcInputs:
        with self._translate_errors():  # The whole block, which verifies its size.
            data = self._client.db_read(self._db_number, 0, BLOCK_SIZE)
        signature, *numbers, _, length, serial = INPUTS.unpack_from(data)
        check_signature(signature, f"DB{self._db_number}.DBW0 of {self._name}")
        # Padding keeps an invalid length visible to the handshake, which faults the part.
        return PlcInputs._make([*numbers, serial[:length].ljust(length, b"\0")])

    def write_result_valid(self, value: int) -> None:
        self._write_bytes(INPUTS.size, RESULT_VALID.pack(value))

    def write_payload(self, values: Sequence[int], serial: bytes) -> None:
        data = PAYLOAD.pack(*values, MAX_SERIAL_BYTES, len(serial), serial)
        self._write_bytes(INPUTS.size + RESULT_VALID.size, data)

    def close(self) -> None:
        self._client.disconnect()

    def _write_bytes(self, offset: int, data: bytes) -> None:
        with self._translate_errors():
            self._client.db_write(self._db_number, offset, bytearray(data))

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except S7ProtocolError as error:
            raise PlcLayoutError(
                f"Cannot access {BLOCK_SIZE} bytes of DB{self._db_number} at {self._name}: check "
                "--db, that the block is not optimised, and that the PLC permits PUT/GET. "
                f"({error})"
            ) from error
        except (S7Error, OSError) as error:
            raise PlcLinkError(f"Lost the S7 PLC at {self._name}: {error}.") from error
