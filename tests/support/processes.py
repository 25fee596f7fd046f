"""Running the line's commands as real processes."""

import itertools
import json
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.tiny_model import TIMEOUT_S

BIN = Path(sys.executable).parent


_PORTS = itertools.cycle(range(10_000 + os.getpid() % 40 * 500, 10_500 + os.getpid() % 40 * 500))
"""Outside the ephemeral range and that of other test processes, so that no other takes one."""


def find_free_port() -> int:
    for port in itertools.islice(_PORTS, 500):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("all 500 ports of this test process are in use")


def wait_until(condition, description: str) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting until {description}"
        time.sleep(0.02)


def has_ended(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class RunningProcess:
    """A process whose stdout can be awaited line by line."""

    def __init__(self, arguments, log: Path, **options) -> None:
        self._log = log
        with log.open("wb") as file:
            self.process = subprocess.Popen(
                [*map(str, arguments)], stdout=subprocess.PIPE, stderr=file, text=True, **options
            )
        self.lines: list[str] = []
        self._pending: queue.Queue[str | None] = queue.Queue()
        self._reader = threading.Thread(target=self._read_lines, daemon=True)
        self._reader.start()

    def _read_lines(self) -> None:
        with self.process.stdout as stdout:
            for line in stdout:
                self.lines.append(line)
                self._pending.put(line)
        self._pending.put(None)

    @property
    def log(self) -> str:
        return self._log.read_text()

    @property
    def messages(self) -> list[dict]:
        return [json.loads(line) for line in self.lines]

    def wait_for_message(self, **fields) -> dict:
        """Read up to the next message that has these values."""
        deadline = time.monotonic() + TIMEOUT_S
        while line := self._pending.get(timeout=max(0, deadline - time.monotonic())):
            if fields.items() <= (message := json.loads(line)).items():
                return message
            assert time.monotonic() < deadline, f"no {fields} in {self.lines[-5:]}"
        raise AssertionError(f"ended before {fields}: {self.log}")

    def finish(self, status: int | None = 0) -> "RunningProcess":
        """Wait for the exit, which must have `status` and no traceback."""
        self.process.wait(TIMEOUT_S)
        self._reader.join(TIMEOUT_S)
        assert status in (None, self.process.returncode), self.log
        assert "Traceback" not in self.log
        return self

    def end(self) -> None:
        """Stop the process, by SIGTERM if possible: a killed station leaves its counter file."""
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        self.process.kill()
        self.process.wait()

    def children(self) -> list[psutil.Process]:
        return psutil.Process(self.process.pid).children(recursive=True)


def hide_module(name: str, command: str) -> list[str]:
    """The arguments that run a command as if a library were not installed."""
    hide = f"import sys; sys.modules[{name!r}] = None"
    return [sys.executable, "-c", f"{hide}; from edge_runtime.cli.{command} import app; app()"]
