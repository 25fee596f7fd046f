"""A mosquitto broker on loopback, and subscribers whose sessions outlive its restarts."""

import getpass
import json
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack

from tests.support.processes import RunningProcess, find_free_port, wait_until


class MqttSubscriber(RunningProcess):
    def get_payloads(self, topic):
        messages = [line.split(" ", 1) for line in self.lines]
        return [json.loads(payload) for name, payload in messages if name == topic]


class Broker(ExitStack):
    PROGRAM = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")

    def __init__(self, directory, *settings):
        super().__init__()
        self._directory, self._port = directory, find_free_port()
        self.url = f"mqtt://127.0.0.1:{self._port}"
        lines = [f"user {getpass.getuser()}", "persistence true", "max_queued_messages 0"]
        lines += ["set_tcp_nodelay true", f"listener {self._port} 127.0.0.1"]
        lines += ["allow_anonymous true", *settings]
        (directory / "mosquitto.conf").write_text("\n".join(lines) + "\n")
        self.start()
        self.callback(self.stop)

    def start(self):
        arguments, log_path = [self.PROGRAM, "-c", "mosquitto.conf"], self._directory / "broker.log"
        self._running = RunningProcess(arguments, log_path, cwd=self._directory)

        def is_listening():
            assert self._running.process.poll() is None, self._running.log
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self._port)) == 0

        wait_until(is_listening, "mosquitto listens")

    def stop(self):
        self._running.process.terminate()
        self._running.process.wait()

    def subscribe(self, client_id="mes"):
        arguments = ["mosquitto_sub", "-h", "127.0.0.1", "-p", str(self._port), "-i", client_id]
        arguments += ["-c", "-q", "1", "-v", "-t", "edge-inspect/#"]
        # -E exits once subscribed. The session then queues whatever precedes the next connection.
        subprocess.run([*arguments, "-E"], check=True, capture_output=True)
        subscriber = MqttSubscriber(arguments, self._directory / f"{client_id}.log")
        self.callback(subscriber.end)
        return subscriber
