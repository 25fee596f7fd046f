"""Password authentication. The file is read for each request, so a change applies at once."""

import hmac
import logging
import re
import secrets
import threading
import time
from collections import deque
from datetime import timedelta
from pathlib import Path

from flask import Flask, abort, redirect, render_template, request, session, url_for
from flask.typing import ResponseReturnValue

from edge_runtime.common.files import write_atomically
from edge_runtime.errors import UserError
from edge_runtime.screen.settings import read_password

log = logging.getLogger(__name__)

MAX_FAILURES_PER_MINUTE = 10
LOCAL_PATH = re.compile(r"/[0-9][!-~]*")
"""A station's page. A browser cannot read it as the address of another host."""


def require_password(app: Flask, password_file: Path, port: int, state_directory: Path) -> None:
    app.secret_key = secret = _load_secret(state_directory)
    _Authenticator(app, password_file, secret)
    app.config.update(
        SESSION_COOKIE_NAME=f"screen-{port}",
        SESSION_COOKIE_SAMESITE="Lax",
        PERMANENT_SESSION_LIFETIME=timedelta(days=30),
    )


def _load_secret(state_directory: Path) -> bytes:
    path = state_directory / "private" / "cookie.key"
    path.parent.mkdir(mode=0o700, exist_ok=True)
    if not path.exists() or path.stat().st_size < 32:
        write_atomically(path, secrets.token_bytes(32))
    return path.read_bytes()


class _Authenticator:
    """A session holds an HMAC of the password: it survives a restart, but not a new password."""

    def __init__(self, app: Flask, password_file: Path, secret: bytes) -> None:
        self._password_file, self._secret = password_file, secret
        self._failure_times: deque[float] = deque(maxlen=MAX_FAILURES_PER_MINUTE)
        self._lock = threading.Lock()
        app.before_request(self._check_session)
        app.add_url_rule("/sign-in", "sign_in", self._sign_in, methods=["GET", "POST"])

    def _compute_token(self, password: str) -> str:
        return hmac.digest(self._secret, b"password " + password.encode(), "sha256").hex()

    def _is_current_token(self, token: str) -> bool:
        try:
            password = read_password(self._password_file)
        except UserError as error:
            log.error("%s", error)
            abort(503, "The screen's password file cannot be used. Call maintenance.")
        return hmac.compare_digest(token, self._compute_token(password))

    def _check_session(self) -> ResponseReturnValue | None:
        if request.endpoint in ("sign_in", "static"):
            return None
        if self._is_current_token(session.get("token", "")):
            return None
        next_path = request.full_path.rstrip("?") if request.method == "GET" else None
        return redirect(url_for("sign_in", next=next_path), 303)

    def _sign_in(self) -> ResponseReturnValue:
        if request.method != "POST":
            return render_template("sign_in.html", problem=None)
        token = self._compute_token(request.form["password"].strip())
        with self._lock:
            failure_times, now = self._failure_times, time.monotonic()
            if len(failure_times) == MAX_FAILURES_PER_MINUTE and now < failure_times[0] + 60:
                problem = "Too many wrong passwords. Wait a minute."
                return render_template("sign_in.html", problem=problem), 429
            if not self._is_current_token(token):
                failure_times.append(now)
                return render_template("sign_in.html", problem="Wrong password."), 403
        session.permanent, session["token"] = True, token
        next_path = request.args.get("next", "")
        return redirect(next_path if LOCAL_PATH.fullmatch(next_path) else "/", 303)
