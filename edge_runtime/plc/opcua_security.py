"""The certificates of the OPC UA server: its own, and those of the clients that it admits."""

import socket
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from asyncua.crypto import cert_gen
from asyncua.crypto.permission_rules import User, UserRole
from asyncua.server.user_managers import UserManager
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.x509.oid import ExtendedKeyUsageOID

from edge_runtime.errors import UserError

VALIDITY_DAYS = 20 * 365
DER = serialization.Encoding.DER


@dataclass(frozen=True)
class Certificates(UserManager):
    """Admits only a client whose secure channel uses one of the `trusted` certificates."""

    certificate: x509.Certificate
    private_key: Any
    application_uri: str
    trusted: dict[bytes, str]
    """The file name of each client certificate, by its DER encoding."""

    def get_user(
        self,
        iserver: Any,
        username: str | None = None,
        password: str | None = None,
        certificate: Any = None,
    ) -> User | None:
        name = self.trusted.get(certificate)
        return User(UserRole.User, name) if name else None


def create_certificate(directory: Path, host: str) -> None:
    """Write a self-signed `server.der` for the address `host`, and its key `server.pem`."""
    hostname, key = socket.gethostname(), cert_gen.generate_private_key()
    names = [
        x509.UniformResourceIdentifier(f"urn:{hostname}:edge-inspect"),
        x509.DNSName(hostname),
        x509.IPAddress(ip_address(host)),
    ]
    usages = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    certificate = cert_gen.generate_self_signed_app_certificate(
        key, "edge-inspect", {}, names, usages, VALIDITY_DAYS
    )
    (directory / "trusted").mkdir(parents=True, exist_ok=True)
    (directory / "server.pem").touch(0o600)
    (directory / "server.pem").write_bytes(cert_gen.dump_private_key_as_pem(key))
    (directory / "server.der").write_bytes(certificate.public_bytes(DER))


def load_certificates(directory: Path, host: str) -> Certificates:
    """Read `directory`, after creating the server's certificate if it has none."""
    if not any(directory.glob("server.*")):
        create_certificate(directory, host)
    certificate = _read_certificate(directory / "server.der")
    try:
        key = serialization.load_pem_private_key((directory / "server.pem").read_bytes(), None)
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        [uri] = names.get_values_for_type(x509.UniformResourceIdentifier)
        if key.public_key() != certificate.public_key():
            raise ValueError("the key belongs to another certificate")
    except (ValueError, TypeError, x509.ExtensionNotFound) as error:
        raise UserError(
            f"{directory} needs server.der with one application URI, and its unencrypted key in "
            f"server.pem ({error}). Delete both files to get new ones."
        ) from error
    paths = sorted(directory.glob("trusted/[!.]*"))
    if not paths:
        raise UserError(
            f"No client is trusted. Copy each client's certificate into {directory / 'trusted'}, "
            f"and import {directory / 'server.der'} into the client."
        )
    trusted = {_read_certificate(path).public_bytes(DER): path.name for path in paths}
    return Certificates(certificate, key, uri, trusted)


def _read_certificate(path: Path) -> x509.Certificate:
    content = path.read_bytes()
    is_pem = b"-----BEGIN" in content
    try:
        return (x509.load_pem_x509_certificate if is_pem else x509.load_der_x509_certificate)(
            content
        )
    except ValueError as error:
        raise UserError(f"{path} is not an X.509 certificate in DER or PEM format.") from error
