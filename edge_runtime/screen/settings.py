"""The settings of `edge-ctl screen`, and their validation."""

from dataclasses import dataclass
from datetime import datetime, time
from ipaddress import ip_address
from pathlib import Path

from edge_runtime.errors import UserError

MAX_STATIONS = 16
MIN_PASSWORD_LENGTH = 8


@dataclass(frozen=True, kw_only=True)
class Settings:
    shifts: tuple[time, ...]
    host: str = "127.0.0.1"
    port: int = 8080
    password_file: Path | None = None
    allowed_names: tuple[str, ...] = ()
    """The DNS names that the page answers to, beside `localhost` and IP addresses."""

    def __post_init__(self) -> None:
        try:
            is_loopback = ip_address(self.host).is_loopback
        except ValueError as error:
            raise UserError(
                f"--host {self.host} is not an IP address such as 127.0.0.1 or 0.0.0.0."
            ) from error
        if self.password_file is None and (self.allowed_names or not is_loopback):
            raise UserError(
                "Other machines could open this screen, so it needs a password. "
                "Put one in a file, and give that as --password-file."
            )
        if self.password_file:
            read_password(self.password_file)

    @property
    def url(self) -> str:
        address = ip_address(self.host)
        host = f"[{address}]" if address.version == 6 else address
        return f"http://{'localhost' if address.is_unspecified else host}:{self.port}/"


def parse_shifts(text: str) -> tuple[time, ...]:
    try:
        return tuple(datetime.strptime(part.strip(), "%H:%M").time() for part in text.split(","))
    except ValueError as error:
        raise UserError(f"--shifts {text} is not a list of times like 06:00,18:00.") from error


def read_password(path: Path) -> str:
    try:
        password = path.read_text(encoding="utf-8-sig").strip().partition("\n")[0].strip()
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read the password in {path} as UTF-8 text: {error}.") from error
    if len(password) < MIN_PASSWORD_LENGTH:
        raise UserError(f"The password in {path} has fewer than {MIN_PASSWORD_LENGTH} characters.")
    return password
