"""A simulated PLC and a real bridge for each transport, with a link that can fail."""

import mmap
import socket
import sys
import threading
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path

from tests.support import plc_process
from tests.support.plc_process import DB_NUMBER, OUTPUT_NAMES
from tests.support.processes import BIN, RunningProcess, find_free_port, wait_until

TRANSPORTS = ["modbus", "opcua", "s7", "ethernet-ip"]
SIGNATURE = 17737


def find_missing_counterpart(transport):
    """Return why `transport` cannot be tested in this environment, or None."""
    if transport == "s7" and not Path(sys.prefix, "snap7-c").exists():
        return "the C Snap7 server is not installed; `make test` installs it"
    module = {"opcua": "o6", "ethernet-ip": "cpppo"}.get(transport)
    return f"{module} is not installed" if module and not find_spec(module) else None


class TcpProxy:
    """Forwards a loopback port. While `is_up` is clear it holds data back, as a cut cable does."""

    def __init__(self, target_port):
        self._target, self._server = (
            ("127.0.0.1", target_port),
            socket.create_server(("127.0.0.1", 0)),
        )
        self.port, self.is_up = self._server.getsockname()[1], threading.Event()
        self.is_up.set()
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def _accept_connections(self):
        with suppress(OSError), self._server:
            while client := self._server.accept()[0]:
                threading.Thread(target=self._connect_target, args=[client], daemon=True).start()

    def _connect_target(self, client):
        with suppress(OSError), client, socket.create_connection(self._target) as target:
            upstream = threading.Thread(target=self._copy_data, args=[client, target], daemon=True)
            upstream.start()
            self._copy_data(target, client)
            upstream.join()

    def _copy_data(self, source, destination):
        with suppress(OSError):
            destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                self.is_up.wait()
                destination.sendall(data)
        with suppress(OSError):
            destination.shutdown(socket.SHUT_RDWR)

    def close(self):
        self.is_up.set()
        self._server.shutdown(socket.SHUT_RDWR)


class RestartableProcess:
    def __init__(self, arguments, log_path):
        self._arguments, self._log_path = arguments, log_path
        self.start()

    def start(self):
        self.running = RunningProcess(self._arguments, self._log_path)

    def kill(self):
        self.running.process.kill()
        self.running.process.wait()


class SimulatedPlc(ExitStack):
    """The caller is the PLC's program: it writes the inputs and reads the outputs in its memory."""

    def __init__(self, transport, station, *options, poll_ms=20, use_proxy=True):
        super().__init__()
        role, transport = transport, transport.partition(":")[0]
        self.transport, self.is_polled = transport, transport in ("s7", "ethernet-ip")
        is_logix = transport == "ethernet-ip"
        self._inputs = plc_process.LOGIX_INPUTS if is_logix else plc_process.INPUTS
        self._outputs = plc_process.LOGIX_OUTPUTS if is_logix else plc_process.OUTPUTS
        path = station.directory / f"{transport}.memory"
        path.write_bytes(bytes(512))
        with path.open("r+b") as file:
            self._memory = mmap.mmap(file.fileno(), 0)
        self.write_inputs()
        self.server_port = client_port = find_free_port()
        if use_proxy:
            self.link = TcpProxy(self.server_port)
            self.callback(self.link.close)
            client_port = self.link.port
        plc_port = self.server_port if self.is_polled else client_port
        arguments = [sys.executable, plc_process.__file__, role, path, plc_port, poll_ms]
        self.network = RestartableProcess(arguments, path.with_suffix(".plc.log"))
        self.callback(self.network.kill)
        if self.is_polled:
            options += ("--plc", f"127.0.0.1:{client_port}", "--poll-ms", poll_ms)
        else:
            options += ("--listen", f"127.0.0.1:{self.server_port}")
        options += {"modbus": ("--allow", "127.0.0.1"), "s7": ("--db", DB_NUMBER)}.get(
            transport, ()
        )
        arguments = [BIN / "edge-ctl", transport, "--control", station.link.control, *options]
        self.bridge = RestartableProcess(arguments, path.with_suffix(".bridge.log"))
        self.callback(self.bridge.kill)

    def write_inputs(self, trigger_id=0, product=0, trigger=0, result_ack=0, serial=""):
        text = serial.encode()
        for value in (0, trigger) if trigger and not self._read_trigger() else (trigger,):
            numbers = SIGNATURE, trigger_id, product, value, result_ack  # The data, then the edge.
            self._memory[: self._inputs.size] = self._inputs.pack(*numbers, len(text), text)

    def _read_trigger(self):
        return self._inputs.unpack_from(self._memory)[3]

    def read_outputs(self):
        while (snapshot := self._memory[:]) != self._memory[:]:
            pass
        *values, length, serial = self._outputs.unpack_from(snapshot, self._inputs.size)
        outputs = dict(zip(OUTPUT_NAMES, values, strict=True))
        return outputs | {"serial": serial[:length].decode(errors="replace")}

    def clear_outputs(self):
        self._memory[self._inputs.size :] = bytes(len(self._memory) - self._inputs.size)

    def wait_for_outputs(self, **expected):
        def has_outputs():
            assert self.bridge.running.process.poll() is None, self.bridge.running.log
            return expected.items() <= self.read_outputs().items()

        wait_until(has_outputs, f"{self.transport} has {expected}")
        return self.read_outputs()
