"""Who is reviewing: a random id for the browser, and the name typed on its review page."""

import re
import secrets
from datetime import timedelta
from urllib.parse import unquote

from flask import Response, g, request

from edge_runtime.screen.labelling import MAX_NAME_LENGTH

BROWSER_COOKIE, NAME_COOKIE = "browser", "reviewer"


def get_browser_id() -> str:
    if "browser_id" not in g:
        stored = request.cookies.get(BROWSER_COOKIE, "")
        g.browser_id = stored if re.fullmatch("[0-9a-f]{6}", stored) else secrets.token_hex(3)
    return str(g.browser_id)


def store_browser_id(response: Response) -> Response:
    if "browser_id" in g:
        max_age = timedelta(days=365)
        response.set_cookie(BROWSER_COOKIE, g.browser_id, max_age, httponly=True, samesite="Lax")
    return response


def get_typed_name() -> str:
    """review.js sets the cookie, and lets it expire with the shift."""
    name = " ".join(unquote(request.cookies.get(NAME_COOKIE, "")).split())[:MAX_NAME_LENGTH]
    return name if name.isprintable() else ""


def get_reviewer() -> str:
    return get_typed_name() or _get_default_name()


def is_own_decision(reviewer: str | None) -> bool:
    """A decision from before reviewers were recorded belongs to everyone."""
    return reviewer in (None, get_reviewer(), _get_default_name())


def _get_default_name() -> str:
    return f"Screen {get_browser_id()}"
