"""The operating system's user, for the audit trail."""

import getpass


def get_user_name() -> str | None:
    """Return None in a container whose user ID has no name."""
    try:
        return getpass.getuser()[:64]
    except (KeyError, OSError):
        return None
