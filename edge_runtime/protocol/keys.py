"""CURVE keys. A keys directory holds one side's secret, and the public keys of the other side."""

from pathlib import Path

import zmq
import zmq.auth
from zmq.utils import z85

from edge_runtime.errors import UserError

KEYS_HELP = "Create keys with `edge-ctl keys DIRECTORY`, and give --keys DIRECTORY/{side}."


def create_keys(directory: Path) -> tuple[Path, Path]:
    """Write a directory for stations and one for their clients, and return both."""
    station, client = directory / "station", directory / "client"
    if station.exists() or client.exists():
        raise UserError(f"{directory} already holds keys. Name another directory, or delete them.")
    for side in (station, client):
        side.mkdir(mode=0o700, parents=True)
    for side, other in ((station, client), (client, station)):
        public, secret = map(Path, zmq.auth.create_certificates(side, side.name))
        secret.chmod(0o600)
        public.rename(other / public.name)
    return station, client


def start_authenticator(
    context: zmq.Context[zmq.Socket[bytes]], directory: Path
) -> "zmq.auth.Authenticator":
    """Let only the holders of the directory's public keys into the context's CURVE sockets."""
    from zmq.auth.thread import ThreadAuthenticator

    _read_key_pair(directory / "station.key_secret", "station")
    for path in list(directory.glob("*.key")) or [directory / "client.key"]:
        _read_key_pair(path, "station")
    authenticator = ThreadAuthenticator(context)
    authenticator.start()
    authenticator.configure_curve(location=directory)
    return authenticator


def configure_server_keys(socket: zmq.Socket[bytes], directory: Path) -> None:
    socket.curve_publickey, socket.curve_secretkey = _read_key_pair(
        directory / "station.key_secret", "station"
    )
    socket.curve_server = True


def configure_client_keys(socket: zmq.Socket[bytes], directory: Path) -> None:
    socket.curve_publickey, socket.curve_secretkey = _read_key_pair(
        directory / "client.key_secret", "client"
    )
    socket.curve_serverkey = _read_key_pair(directory / "station.key", "client")[0]


def _read_key_pair(path: Path, side: str) -> tuple[bytes, bytes]:
    try:
        public, secret = zmq.auth.load_certificate(path)
        keys = public, (secret or b"") if path.suffix == ".key_secret" else public
        if any(len(z85.decode(key)) != 32 for key in keys):
            raise ValueError("a key has 32 bytes")
    except Exception as error:  # Decoding a corrupt key can raise any exception.
        raise UserError(f"Cannot read the key {path}. {KEYS_HELP.format(side=side)}") from error
    return keys
