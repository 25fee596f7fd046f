"""Removes credentials from this process's command line, which `ps` shows to every user."""

import ctypes
import re
import sys
from pathlib import Path

CREDENTIALS = re.compile(r"://.*[@?=]|appsink", re.DOTALL)
"""Matches a URL with user information or parameters, and any GStreamer pipeline."""
ARG_START_FIELD = 45
"""Index of `arg_start` among the fields of /proc/PID/stat after the command name; see proc(5)."""


def may_contain_credentials(text: str) -> bool:
    return bool(CREDENTIALS.search(text))


def mask_command_line() -> None:
    """Overwrite each argument that may contain credentials. `sys.argv` keeps its own copy."""
    if sys.platform != "linux" or not any(map(may_contain_credentials, sys.orig_argv)):
        return
    address = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[ARG_START_FIELD])
    for argument in Path("/proc/self/cmdline").read_bytes().split(b"\0"):
        if may_contain_credentials(argument.decode(errors="replace")):
            ctypes.memset(address, ord("*"), len(argument))
        address += len(argument) + 1
