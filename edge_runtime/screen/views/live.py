"""The live pages: the overview and each station's own, with the fragments that they poll."""

from concurrent import futures
from datetime import datetime, timedelta

from flask import Blueprint, Response, redirect, render_template, url_for
from flask.typing import ResponseReturnValue

from edge_runtime.client import NoReply, Refused
from edge_runtime.screen.context import STATION, get_context
from edge_runtime.screen.station_proxy import StationProxy, Summary

blueprint = Blueprint("live", __name__)

STALE_PREVIEW_MS = 3000
SUMMARY_TIMEOUT_S = 1.5


def _fetch_summaries(stations: list[StationProxy]) -> dict[StationProxy, Summary | str]:
    """Return each station's summary or an error message. A hung one does not affect the others."""
    queries = {station: station.summary.start_query() for station in stations}
    futures.wait(queries.values(), SUMMARY_TIMEOUT_S)
    summaries: dict[StationProxy, Summary | str] = {}
    for station, query in queries.items():
        try:
            summaries[station] = query.result(0)
        except futures.TimeoutError:
            summaries[station] = f"No figures: {station.name} does not answer requests."
        except (NoReply, Refused) as error:
            summaries[station] = str(error)
    return summaries


@blueprint.get("/")
def show_overview() -> ResponseReturnValue:
    if len(stations := get_context().stations) == 1:
        return redirect(url_for(".show_station", station=stations[0]))
    return render_template("overview.html")


@blueprint.get("/now")
def get_overview_state() -> str:
    return render_template("overview_state.html")


@blueprint.get("/figures")
def get_overview_statistics() -> str:
    summaries = _fetch_summaries(get_context().stations)
    return render_template("overview_statistics.html", summaries=summaries)


@blueprint.get(f"{STATION}/")
def show_station(station: StationProxy) -> str:
    return render_template("live.html", station=station)


@blueprint.get(f"{STATION}/now")
def get_state(station: StationProxy) -> str:
    return render_template("state.html", station=station, display=station.get_display())


@blueprint.get(f"{STATION}/figures")
def get_statistics(station: StationProxy) -> str:
    summary = _fetch_summaries([station])[station]
    return render_template("statistics.html", station=station, summary=summary)


@blueprint.get(f"{STATION}/preview")
def get_preview(station: StationProxy) -> Response:
    """The image can be of another part than the verdict, so it has its own caption."""
    try:
        reply, content = station.get_preview()
    except (NoReply, Refused):
        return Response(status=204)
    caption = f"No. {reply.result.seq}" if reply.result else "Not inspected"
    if reply.age_ms and reply.age_ms > STALE_PREVIEW_MS:
        caption += f", from {datetime.now() - timedelta(milliseconds=reply.age_ms):%H:%M:%S}"
    return Response(content, mimetype=reply.media_type, headers={"X-Caption": caption})
