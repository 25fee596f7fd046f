"""The network side of a simulated PLC: python plc_process.py TRANSPORT MEMORY_FILE PORT POLL_MS

No role shares code or a protocol library with the bridge. The test is the PLC's program, and works
on the same memory-mapped file.
"""

import ctypes
import mmap
import socket
import struct
import sys
import time
from contextlib import suppress
from pathlib import Path

# The data block of docs/s7.md, which the Modbus and OPC UA clients use as their memory too.
INPUTS = struct.Struct(">5HxB64s")
OUTPUTS = struct.Struct(">17HxB64s")
OUTPUT_NAMES = [
    *("result_valid", "ready", "heartbeat", "running_product", "alarm", "trigger_ack", "overrun"),
    *("verdict", "reason", "result_id", "class_code", "confidence", "seq_high", "seq_low"),
    *("defect_count", "max_length_px", "max_length_10um"),
]
# The tags of docs/ethernet-ip.md.
LOGIX_INPUTS = struct.Struct("<5ii84s")
LOGIX_OUTPUTS = struct.Struct("<17ii84s")
DB_NUMBER = 100


def serve_s7(memory, port, _poll_s):
    sys.path.insert(0, str(Path(sys.prefix, "snap7-c")))  # python-snap7 2, with the C server.
    import snap7

    block = (ctypes.c_uint8 * (INPUTS.size + OUTPUTS.size)).from_buffer(memory)
    other_block = (ctypes.c_uint8 * 500)()
    server = snap7.server.Server(log=False)
    server.register_area(snap7.SrvArea.DB, DB_NUMBER, block)
    server.register_area(snap7.SrvArea.DB, 1, other_block)
    server.start_to("127.0.0.1", port)
    while True:
        time.sleep(3600)


def serve_logix(memory, port, _poll_s):
    from cpppo.server.enip import device, main

    values = memoryview(memory).cast("i")
    input_count = LOGIX_INPUTS.size // 4
    views = {
        "InspectIn": values[:input_count],
        "InspectOut": values[input_count : input_count + LOGIX_OUTPUTS.size // 4],
    }

    class MappedAttribute(device.Attribute):
        def __getitem__(self, key):
            if self.name in views:
                self.default = views[self.name].tolist()
            return super().__getitem__(key)

        def __setitem__(self, key, value):
            super().__setitem__(key, value)
            for index in range(len(self))[key]:
                views[self.name][index] = self.default[index]

    tags = [f"{name}=DINT[{len(view)}]" for name, view in views.items()]
    tags += ["Short=DINT[4]", "Reals=REAL[60]", "Other=DINT[60]"]
    main.main(["--no-config", "-U", "-a", f"127.0.0.1:{port}", *tags], MappedAttribute)


def serve_logix_instantly(memory, port, _poll_s):
    """Answer only the bridge's own requests, for timing: cpppo spends milliseconds on each."""
    with socket.create_server(("127.0.0.1", port)) as server, server.accept()[0] as connection:
        while request := connection.recv(4096):
            if request[0] != 0x70:  # RegisterSession or Forward Open: zeros mean success.
                body = bytes(46)
            else:
                service, data_start = request[46], 48 + 2 * request[47]
                index = request[data_start - 1]
                start = 4 * index + LOGIX_INPUTS.size * (b"InspectOut" in request[:data_start])
                body = bytes(26)
                if service == 0x4C:  # Read Tag; otherwise Write Tag.
                    body += b"\xc4\0" + memory[start : start + 4 * request[data_start]]
                else:
                    memory[start : start + len(request) - data_start - 4] = request[
                        data_start + 4 :
                    ]
            connection.sendall(struct.pack("<2H20x", request[0], len(body)) + body)


def poll_server(memory, poll_s, exchange_signals):
    """Exchange all signals once per interval, and at once when the program changes an input."""
    while True:
        inputs, next_poll_time = memory[: INPUTS.size], time.monotonic() + poll_s
        _, *numbers, length, serial = INPUTS.unpack(inputs)
        outputs, serial = exchange_signals(numbers, serial[:length])
        values = [outputs.get(name, 0) for name in OUTPUT_NAMES]
        memory[INPUTS.size : INPUTS.size + OUTPUTS.size] = OUTPUTS.pack(
            *values, len(serial), serial
        )
        while time.monotonic() < next_poll_time and memory[: INPUTS.size] == inputs:
            time.sleep(poll_s / 10)


def poll_modbus(memory, port, poll_s):
    names = [*OUTPUT_NAMES[1:7], "result_valid", *OUTPUT_NAMES[7:]]

    def exchange_signals(numbers, serial):
        """Function 23: write registers 100 to 135, and read 10 to 71."""
        body = struct.pack(">BB4HB4H64s", 1, 23, 10, 62, 100, 36, 72, *numbers, serial)
        connection.sendall(struct.pack(">3H", 1, 0, len(body)) + body)
        *values, serial = struct.unpack(">9x17H26x64s", connection.recv(133, socket.MSG_WAITALL))
        return dict(zip(names, values, strict=True)), serial.rstrip(b"\0")

    while True:
        with suppress(OSError, struct.error), socket.socket() as connection:
            connection.connect(("127.0.0.1", port))
            poll_server(memory, poll_s, exchange_signals)
        time.sleep(0.05)


def poll_opcua(memory, port, poll_s):
    import o6

    names = {
        "Status.Ready": "ready",
        "Status.Heartbeat": "heartbeat",
        "Status.ProductId": "running_product",
        "Status.TriggerAck": "trigger_ack",
        "Result.Valid": "result_valid",
        "Result.Overrun": "overrun",
        "Result.Verdict": "verdict",
        "Result.Reason": "reason",
        "Result.MeasId": "result_id",
        "Result.ClassCode": "class_code",
        "Result.DefectCount": "defect_count",
        "Result.MaxLengthPx": "max_length_px",
        "Result.ResultId": "seq",
        "Result.PartId": "serial",
    }
    input_names = "MeasId", "ProductId", "Trigger", "ResultAck", "PartId"
    input_nodes = [o6.NodeId(f"ns=2;s=Inputs.{name}") for name in input_names]
    output_nodes = [o6.NodeId(f"ns=2;s={name}") for name in names]

    def exchange_signals(numbers, serial):
        values = [*map(o6.UInt16, numbers[:2]), *map(bool, numbers[2:]), serial.decode()]
        client.write(input_nodes, values)
        outputs = dict(zip(names.values(), client.read(output_nodes), strict=True))
        serial = (outputs.pop("serial") or "").encode()
        outputs["seq_high"], outputs["seq_low"] = divmod(int(outputs["seq"]), 2**16)
        return {name: int(value) for name, value in outputs.items()}, serial

    while True:
        with suppress(Exception), o6.Client(f"opc.tcp://127.0.0.1:{port}/") as client:
            poll_server(memory, poll_s, exchange_signals)
        time.sleep(0.1)


if __name__ == "__main__":
    roles = {"s7": serve_s7, "ethernet-ip": serve_logix, "modbus": poll_modbus, "opcua": poll_opcua}
    roles["ethernet-ip:instant"] = serve_logix_instantly
    transport, path, port, poll_ms = sys.argv[1:]
    with Path(path).open("r+b") as file:
        roles[transport](mmap.mmap(file.fileno(), 0), int(port), float(poll_ms) / 1000)
