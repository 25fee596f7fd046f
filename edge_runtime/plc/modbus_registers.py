"""The Modbus register map. PLC programs depend on every address, so none may change."""

import struct
from collections.abc import Sequence

from edge_runtime.plc.signals import MAX_SERIAL_BYTES, NUMERIC_OUTPUTS, PlcInputs, PlcOutputs

INPUT_NAMES = PlcInputs._fields[:-1]
OUTPUT_START = 10
ADDRESSES = {name: address for address, name in enumerate(INPUT_NAMES)} | {
    name: address for address, name in enumerate(NUMERIC_OUTPUTS, OUTPUT_START)
}
SERIAL_REGISTERS = struct.Struct(f">{MAX_SERIAL_BYTES // 2}H")
RESULT_SERIAL_START = 40
REGISTER_COUNT = RESULT_SERIAL_START + MAX_SERIAL_BYTES // 2
SERIAL_INPUT_START = 100
"""The inputs again, followed by the serial number, so that one request writes them all."""


def encode_registers(outputs: PlcOutputs) -> list[int]:
    """Return every readable register, from address 0."""
    registers = [0] * RESULT_SERIAL_START
    values = [*outputs.inputs[:-1], *outputs.get_numbers()]
    for address, value in zip(ADDRESSES.values(), values, strict=True):
        registers[address] = value
    serial = outputs.result.result_serial.ljust(MAX_SERIAL_BYTES, b"\0")
    return [*registers, *SERIAL_REGISTERS.unpack(serial)]


def decode_registers(address: int, values: Sequence[int]) -> PlcInputs:
    """Return the inputs that one write sets. Raises IndexError if it covers any other address."""
    count = len(INPUT_NAMES)
    if address == SERIAL_INPUT_START and 0 < len(values) - count <= MAX_SERIAL_BYTES // 2:
        text = b"".join(value.to_bytes(2, "big") for value in values[count:])
        return PlcInputs._make([*values[:count], text.partition(b"\0")[0]])
    if address + len(values) > count:
        raise IndexError(address)
    # Any other write clears the serial number, so that a later part cannot inherit it.
    return PlcInputs._make(
        [*[None] * address, *values, *[None] * (count - address - len(values)), b""]
    )
