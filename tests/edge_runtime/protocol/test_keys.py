"""Access control of the sockets: keys, loopback addresses and ipc paths."""

import shutil
import socket as stdlib_socket

import msgspec
import pytest
import zmq

from edge_runtime import UserError
from edge_runtime.client import Client, NoReply, Silence, Subscriber
from edge_runtime.protocol.keys import create_keys
from edge_runtime.protocol.messages import Heartbeat
from edge_runtime.protocol.sockets import bind, connect, is_local
from tests.support.processes import BIN
from tests.support.stations import DIRECTORY_SOURCE, LONG_DEADLINE, Station, collect_events_until


def test_only_loopback_counts_as_local():
    assert all(map(is_local, ["tcp://127.0.0.1:1", "tcp://127.8.0.1:*", "ipc:///run/a"]))
    others = [
        "tcp://*:1",
        "tcp://0.0.0.0:1",
        "tcp://eth0:1",
        "tcp://127.0.0.1.example:1",
        "tcp://lo.example:1",
    ]
    assert not any(map(is_local, others))


def test_non_loopback_control_socket_needs_keys(infer, parts):
    station = infer("--source", parts, "--control", "tcp://0.0.0.0:*").finish(1)
    assert "it needs keys. Run `edge-ctl keys" in station.log


def test_only_client_with_keys_is_served(tmp_path, start, control):
    start(BIN / "edge-ctl", "keys", "keys").finish()
    keys, wrong_keys = tmp_path / "keys/client", create_keys(tmp_path / "others")[1]
    assert (keys / "client.key_secret").stat().st_mode & 0o077 == 0
    with pytest.raises(UserError, match="already holds keys"):
        create_keys(tmp_path / "keys")
    with pytest.raises(UserError, match="give --keys DIRECTORY/client"):
        Client(control, tmp_path / "keys/station")
    shutil.copy(keys / "station.key", wrong_keys)

    options = [*DIRECTORY_SOURCE, *LONG_DEADLINE, "--keys", "keys/station", "--encrypt-results"]
    with Station(tmp_path, *options, keys=keys) as station:
        station.start()
        with (
            Subscriber(msgspec.structs.replace(station.link, encrypted=True)) as authorized,
            Subscriber(station.link) as unauthorized,
        ):
            for wrong in (None, wrong_keys):
                with Client(station.link.control, wrong, 0.5) as client, pytest.raises(NoReply):
                    client.trigger(1, retries=0)
            assert station.client.trigger(2).seq == 1
            collect_events_until(authorized, lambda event: isinstance(event, Heartbeat))
            assert isinstance(unauthorized.receive(), Silence)


@pytest.mark.parametrize("host", ["localhost", "LocalHost", "lo"])
def test_loopback_name_binds_to_loopback(host):
    with zmq.Context() as context, context.socket(zmq.PUB) as socket:
        assert is_local(f"tcp://{host}:*")
        bind(socket, f"tcp://{host}:*", "control")
        assert socket.last_endpoint.startswith(b"tcp://127.0.0.1:")


def test_ipc_path_in_use_is_not_taken_over(tmp_path):
    address, user_file = f"ipc://{tmp_path}/control", tmp_path / "notes.txt"
    user_file.write_text("kept")
    with zmq.Context() as context, context.socket(zmq.PULL) as first:
        bind(first, address, "control")
        for taken in (address, f"ipc://{user_file}"):
            with pytest.raises(UserError, match="Address already in use"):
                bind(context.socket(zmq.PULL), taken, "control")
        with connect(zmq.PUSH, address) as client:
            client.send(b"trigger")
            assert first.poll(30_000)
    assert user_file.read_text() == "kept"


def test_stale_ipc_path_is_reused(tmp_path):
    with stdlib_socket.socket(stdlib_socket.AF_UNIX) as killed_station:
        killed_station.bind(str(tmp_path / "control"))
    with zmq.Context() as context, context.socket(zmq.PULL) as socket:
        bind(socket, f"ipc://{tmp_path}/control", "control")
        assert socket.last_endpoint.endswith(b"/control")
