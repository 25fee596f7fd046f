"""A real Modbus bridge in front of a station, and a master for it."""

import logging
from contextlib import suppress

from pymodbus.client import ModbusTcpClient
from pymodbus.exceptions import ModbusException

from edge_runtime.plc.modbus_registers import ADDRESSES, REGISTER_COUNT
from tests.support.processes import BIN, RunningProcess, find_free_port, wait_until
from tests.support.stations import Station

logging.getLogger("pymodbus").setLevel(logging.CRITICAL)  # Connections fail here on purpose.


def name_registers(values: list[int]) -> dict[str, int]:
    return {name: values[address] for name, address in ADDRESSES.items()}


class Master:
    """Like a PLC, it keeps the registers that it last read when the connection fails."""

    def __init__(self, port: int, address: str = "127.0.0.1", timeout_s: float = 30) -> None:
        self.client = ModbusTcpClient(
            "127.0.0.1", port=port, source_address=(address, 0), timeout=timeout_s, retries=0
        )
        self.registers = name_registers([0] * REGISTER_COUNT)

    def read_registers(self) -> dict[str, int]:
        return name_registers(self.client.read_holding_registers(0, count=REGISTER_COUNT).registers)

    def exchange_registers(self, *command: int) -> bool:
        """Write registers 0 to 3 and read all. Return whether the request succeeded."""
        with suppress(ModbusException, OSError):
            reply = self.client.readwrite_registers(read_count=REGISTER_COUNT, values=list(command))
            assert not reply.isError(), reply
            self.registers = name_registers(reply.registers)
            return True
        self.client.close()
        return False

    def wait_for_registers(self, *command: int, **expected: int) -> dict[str, int]:
        """Repeat a command until the registers have these values."""
        wait_until(
            lambda: (
                self.exchange_registers(*command) and expected.items() <= self.registers.items()
            ),
            f"the registers have {expected}",
        )
        return self.registers

    def __enter__(self) -> "Master":
        return self

    def __exit__(self, *_: object) -> None:
        self.client.close()


class Bridge:
    def __init__(self, station: Station, *options: object) -> None:
        self.port, self._directory = find_free_port(), station.directory
        self._arguments = [
            *(BIN / "edge-ctl", "modbus", "--listen", f"127.0.0.1:{self.port}"),
            *("--allow", "127.0.0.1", "--control", station.link.control, *options),
        ]
        self.start()

    def start(self) -> None:
        self.running = running = RunningProcess(self._arguments, self._directory / "bridge.log")
        wait_until(lambda: running.log or running.process.poll(), "the bridge starts")
        assert "Serving" in running.log, running.log

    def kill(self) -> None:
        self.running.process.kill()
        self.running.process.wait()

    def __enter__(self) -> "Bridge":
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
