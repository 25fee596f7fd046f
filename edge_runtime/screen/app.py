"""The web application: its views, template filters and error pages."""

import logging
from datetime import datetime, timezone
from pathlib import Path

from flask import Flask, render_template, request
from flask.typing import ResponseReturnValue
from jinja2 import StrictUndefined
from werkzeug.exceptions import HTTPException

from edge_runtime.client import NoReply
from edge_runtime.errors import UserError
from edge_runtime.screen import texts
from edge_runtime.screen.auth import require_password
from edge_runtime.screen.context import ScreenContext, SeqConverter, StationConverter
from edge_runtime.screen.reviewer import store_browser_id
from edge_runtime.screen.security import install_security_checks
from edge_runtime.screen.views import history, live, results, review, summary

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 131_072
HTTP_STATUSES = {"bad_request": 400, "not_found": 404, "refused": 409, "busy": 503}


def create_app(context: ScreenContext, state_directory: Path) -> Flask:
    app, settings = Flask(__name__), context.settings
    app.extensions["context"] = context
    app.url_map.converters.update(station=StationConverter, seq=SeqConverter)
    install_security_checks(app, settings.allowed_names)
    if settings.password_file:
        require_password(app, settings.password_file, settings.port, state_directory)
    app.after_request(store_browser_id)
    for module in (live, results, summary, history, review):
        app.register_blueprint(module.blueprint)
    app.jinja_env.undefined = StrictUndefined
    app.jinja_env.trim_blocks = app.jinja_env.lstrip_blocks = True
    app.jinja_env.globals.update(stations=context.stations, station=None, tab=None, texts=texts)
    app.jinja_env.filters.update(
        local_time=_format_local_time,
        short_time=_format_short_time,
        percent=_format_percent,
        grouped="{:,}".format,
    )
    app.register_error_handler(HTTPException, _render_http_error)
    app.register_error_handler(UserError, _render_failure)
    app.register_error_handler(OSError, _render_failure)
    return app


def _format_local_time(timestamp: datetime, pattern: str = "%Y-%m-%d %H:%M:%S") -> str:
    return timestamp.astimezone().strftime(pattern)


def _format_short_time(timestamp: datetime) -> str:
    is_today = timestamp.astimezone().date() == datetime.now(timezone.utc).astimezone().date()
    return _format_local_time(timestamp, "%H:%M:%S" if is_today else "%d %b %H:%M")


def _format_percent(fraction: float) -> str:
    return ">99%" if fraction > 0.99 else "<1%" if fraction < 0.01 else f"{fraction:.0%}"


def _render_http_error(error: HTTPException) -> ResponseReturnValue:
    """The client may be unauthenticated, so this page reveals nothing about the stations."""
    message = "That page or part number was not found." if error.code == 404 else error.description
    return render_template("refused.html", message=message), error.code or 500


def _render_failure(error: Exception) -> ResponseReturnValue:
    code = "busy" if isinstance(error, NoReply) else getattr(error, "code", "")
    if code not in HTTP_STATUSES:
        log.error("%s", error)
    station = (request.view_args or {}).get("station")
    page = render_template("problem.html", message=error, station=station)
    return page, HTTP_STATUSES.get(code, 500)
