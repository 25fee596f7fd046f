"""The line's commands, and what every command of the toolkit shares."""

import io
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec
import typer

from edge_runtime.common.credentials import mask_command_line
from edge_runtime.common.limits import MAX_PIXELS
from edge_runtime.errors import UserError, explain_import_error

LIBRARY_SETTINGS = {
    "OPENCV_IO_MAX_IMAGE_PIXELS": str(MAX_PIXELS),
    "OPENCV_LOG_LEVEL": "SILENT",
}
"""The libraries read these as they load, so commands import them inside `command_context`."""


def create_app(**options: Any) -> typer.Typer:
    return typer.Typer(add_completion=False, pretty_exceptions_enable=False, **options)


class _StderrHandler(logging.Handler):
    """Looks stderr up for each line, so that a progress bar can put lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.capitalize()}: " if record.levelno > logging.INFO else ""
        with suppress(OSError):  # A log on a full disk must not stop a station.
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)


@contextmanager
def command_context(extra: str) -> Iterator[None]:
    """Log to stderr, and exit with a message instead of a traceback on a user error."""
    mask_command_line()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    for variable, value in LIBRARY_SETTINGS.items():
        os.environ.setdefault(variable, value)
    for package in ("edge_runtime", "calibration", "export", "trainer"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_StderrHandler()], False
        logger.setLevel(logging.INFO)
    try:
        yield
    except BrokenPipeError:
        raise  # Typer exits silently when stdout is closed.
    except ImportError as error:
        typer.echo(f"Error: {explain_import_error(error, extra)}", err=True)
        raise typer.Exit(1) from error
    except MemoryError as error:
        typer.echo("Error: Out of memory. Check the size of the input, or free memory.", err=True)
        raise typer.Exit(1) from error
    except (UserError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from error


def print_line(line: bytes) -> None:
    sys.stdout.buffer.write(line + b"\n")
    sys.stdout.buffer.flush()


def print_json(value: object) -> None:
    print_line(msgspec.json.encode(value))
