"""From the search form to a station's search."""

import re
from collections.abc import Mapping
from datetime import datetime, timedelta, timezone

import msgspec

from edge_runtime.client import Refused, Search
from edge_runtime.protocol.messages import MAX_INTEGER, Verdict

PAGE_SIZE = 12
FIELDS = "since", "until", "verdict", "label", "trigger_id", "serial", "context"
VERDICT_FILTERS: dict[str, tuple[str, list[Verdict]]] = {
    "": ("Reject or review", ["reject", "review"]),
    "reject": ("Reject", ["reject"]),
    "review": ("Review", ["review"]),
    "fault": ("Fault", ["fault"]),
    "pass": ("Pass", ["pass"]),
    "all": ("Any", []),
}


def read_form(arguments: Mapping[str, str]) -> dict[str, str]:
    """Return the non-empty fields. A search for one part is not narrowed by the default verdict."""
    form = {name: text for name in FIELDS if (text := arguments.get(name, "").strip())}
    return {"verdict": "all"} | form if form.keys() & {"trigger_id", "serial"} else form


def parse_search(form: Mapping[str, str], cursor: str | None = None) -> Search:
    if (verdict := form.get("verdict", "")) not in VERDICT_FILTERS:
        raise Refused("bad_request", f"There is no verdict {verdict!r}. Choose one from the list.")
    fields: dict[str, object] = {
        "verdicts": VERDICT_FILTERS[verdict][1],
        "limit": PAGE_SIZE,
        "cursor": cursor or None,
        "ignore_case": True,
    }
    fields |= {name: form[name] for name in ("label", "serial") if name in form}
    fields |= _parse_time_range(form)
    if trigger_id := form.get("trigger_id"):
        if not re.fullmatch("[0-9]{1,16}", trigger_id) or int(trigger_id) > MAX_INTEGER:
            raise Refused("bad_request", "The trigger id is not a whole number of up to 15 digits.")
        fields["trigger_id"] = int(trigger_id)
    if "context" in form:
        key, separator, value = form["context"].partition("=")
        fields["context"] = {key.strip(): value.strip()} if separator else {"lot": key}
    try:
        return msgspec.convert(fields, Search)
    except msgspec.ValidationError as error:
        message = "A field is too long, or has nothing before its = sign. Correct it."
        raise Refused("bad_request", message) from error


def parse_time(text: str) -> datetime:
    """A time without a zone is local to this machine."""
    try:
        return datetime.fromisoformat(text).astimezone(timezone.utc)
    except (ValueError, OverflowError) as error:
        raise Refused("bad_request", f"{text!r} is not a time like 2030-05-17T06:00.") from error


def _parse_time_range(form: Mapping[str, str]) -> dict[str, datetime]:
    """`until` is exclusive, but a range from a minute to the same minute means that minute."""
    times = {name: parse_time(form[name]) for name in ("since", "until") if name in form}
    if len(times) == 2:
        if times["until"] < times["since"]:
            raise Refused("bad_request", "Until is earlier than From. Swap them.")
        if times["until"] == times["since"]:
            times["until"] += timedelta(minutes=1)
    return times
