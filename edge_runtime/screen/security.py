"""Protection against DNS rebinding, cross-site requests and embedding."""

from collections.abc import Iterable
from ipaddress import ip_address
from urllib.parse import urlsplit

from flask import Flask, Response, abort, request

HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; base-uri 'none'; "
    "form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def install_security_checks(app: Flask, allowed_names: Iterable[str]) -> None:
    names = {"localhost", *(name.lower().rstrip(".") for name in allowed_names)}
    app.before_request(lambda: _check_origin(names))
    app.after_request(_add_headers)


def _check_origin(names: set[str]) -> None:
    if not _is_allowed_host(request.headers.get("Host", ""), names):
        abort(400, "The screen does not answer to this name. Use its IP address, or --allow-name.")
    if request.method in ("GET", "HEAD"):
        is_cross_site = request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
        is_cross_site &= request.headers.get("Sec-Fetch-Dest") != "document"
    else:
        is_cross_site = (request.origin or "").partition("://")[2] != request.headers["Host"]
    if is_cross_site:
        abort(403, "This request did not come from the screen's own pages.")


def _is_allowed_host(host: str, names: set[str]) -> bool:
    """Another site can point a name of its own at this machine, but cannot be an IP address."""
    try:
        name = (urlsplit(f"//{host}").hostname or "").rstrip(".")
        return name in names or bool(ip_address(name))
    except ValueError:
        return False


def _add_headers(response: Response) -> Response:
    response.headers.update(HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
    return response
