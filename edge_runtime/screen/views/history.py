"""The audit trail: every change, or the configuration that produced one result."""

from flask import Blueprint, render_template

from edge_runtime.screen.context import SEQ, STATION
from edge_runtime.screen.station_proxy import StationProxy

blueprint = Blueprint("history", __name__)

MAX_EVENTS = 500


@blueprint.get(f"{STATION}/history")
@blueprint.get(f"{STATION}/results/{SEQ}/history")
def show_history(station: StationProxy, seq: int | None = None) -> str:
    events = station.get_client().history(seq)
    return render_template(
        "history.html",
        station=station,
        seq=seq,
        events=events[::-1][:MAX_EVENTS],
        omitted_count=max(0, len(events) - MAX_EVENTS),
    )
