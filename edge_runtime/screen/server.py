"""`edge-ctl screen`: running the web server."""

import logging
import os
import signal
from collections.abc import Sequence
from pathlib import Path

from waitress.server import create_server

from edge_runtime.client import Link
from edge_runtime.errors import UserError
from edge_runtime.review.decisions import Decisions
from edge_runtime.screen.app import MAX_REQUEST_BYTES, create_app
from edge_runtime.screen.context import ScreenContext
from edge_runtime.screen.settings import Settings

log = logging.getLogger(__name__)

THREAD_COUNT, MAX_CONNECTIONS = 16, 200
NICENESS = 5


def serve_screen(links: Sequence[Link], state_directory: Path, settings: Settings) -> None:
    """Serve until interrupted or terminated."""
    if hasattr(os, "nice"):
        os.nice(NICENESS)  # A station on the same machine has priority.
    server_log = logging.getLogger("waitress")
    server_log.handlers = logging.getLogger("edge_runtime").handlers
    server_log.setLevel(logging.ERROR)
    with Decisions(state_directory) as decisions:
        app = create_app(ScreenContext(links, decisions, settings), state_directory)
        try:
            server = create_server(
                app,
                host=settings.host,
                port=settings.port,
                threads=THREAD_COUNT,
                connection_limit=MAX_CONNECTIONS,
                asyncore_use_poll=True,
                max_request_body_size=MAX_REQUEST_BYTES,
            )
        except (OSError, ValueError) as error:
            raise UserError(
                f"Cannot serve on {settings.host}, port {settings.port}: {error}. "
                "Give a free --port, and as --host an address of this machine."
            ) from error
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        log.info("The screen is at %s, and keeps decisions in %s.", settings.url, state_directory)
        server.run()
