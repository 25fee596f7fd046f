"""The results page: search, archived images and the CSV download."""

from collections import defaultdict
from datetime import datetime, timezone
from itertools import chain

import msgspec
from flask import Blueprint, Response, render_template, request
from flask.typing import ResponseReturnValue
from werkzeug.utils import secure_filename

from edge_runtime.client import Refused, Search
from edge_runtime.common.names import normalize_name
from edge_runtime.protocol.replies import Found
from edge_runtime.screen.context import SEQ, STATION, get_context
from edge_runtime.screen.results_csv import encode_results
from edge_runtime.screen.search_form import VERDICT_FILTERS, parse_search, read_form
from edge_runtime.screen.shifts import list_shifts
from edge_runtime.screen.station_proxy import StationProxy
from edge_runtime.storage.camera_views import list_camera_views

blueprint = Blueprint("results", __name__)

THUMBNAIL_SIDE = 320
SHIFT_INDICES = {"this": 0, "last": 1}


@blueprint.get(f"{STATION}/results")
def search_results(station: StationProxy) -> ResponseReturnValue:
    client, form = station.get_client(), read_form(request.args)
    found, search, problem, has_other_verdicts = Found(hits=[], cursor=None), None, None, False
    try:
        search = _build_search(station, form)
        found = client.search(search)
        if not found.hits and search.verdicts:
            any_verdict = msgspec.structs.replace(search, verdicts=[], limit=1)
            has_other_verdicts = bool(client.search(any_verdict).hits)
    except Refused as error:
        problem = error
    views = [view for hit in found.hits for view in list_camera_views(hit.result)]
    decided_labels: dict[int, dict[str | None, None]] = defaultdict(dict)
    for decision in get_context().decisions.find_effective(views):
        decided_labels[decision.result.seq][decision.label] = None
    page = render_template(
        "results.html",
        station=station,
        form=form,
        search=search,
        found=found,
        problem=problem,
        has_other_verdicts=has_other_verdicts,
        decided_labels=decided_labels,
        verdict_filters=VERDICT_FILTERS,
        classes=station.status.get_result().classes,
    )
    return page, (503 if problem.code == "busy" else 400) if problem else 200


@blueprint.get(f"{STATION}/results.csv")
def download_csv(station: StationProxy) -> Response:
    """A failure midway aborts the connection, so a partial file never looks complete."""
    if (shift_index := SHIFT_INDICES.get(request.args.get("shift", ""))) is None:
        search = _build_search(station, read_form(request.args))
    else:
        shifts = list_shifts(datetime.now(timezone.utc), get_context().settings.shifts, 2)
        search = Search(since=shifts[shift_index].start, until=shifts[shift_index].end)
    chunks = encode_results(station.get_client(), search, request.args.get("decimal") == "comma")
    response = Response(chain([next(chunks)], chunks), mimetype="text/csv")
    start = (search.since or datetime.now()).astimezone()
    file_name = secure_filename(f"results {station.name} {start:%Y-%m-%d %H%M}.csv")
    response.headers.set("Content-Disposition", "attachment", filename=file_name)
    return response


@blueprint.get(f"{STATION}/results/{SEQ}/<any(original, heat, small):kind>")
def get_image(station: StationProxy, seq: int, kind: str) -> Response:
    side, camera = THUMBNAIL_SIDE if kind == "small" else None, request.args.get("camera")
    reply, content = station.get_client().image(seq, kind != "original", side, camera=camera)
    # Cacheable, because pages add the capture time to the URL: a new state directory reuses seq.
    headers = {"Cache-Control": "private, max-age=600"}
    return Response(content, mimetype=reply.media_type, headers=headers)


def _build_search(station: StationProxy, form: dict[str, str]) -> Search:
    search = parse_search(form, request.args.get("cursor"))
    if search.label:
        spellings = {normalize_name(name): name for name in station.status.get_result().classes}
        search.label = spellings.get(normalize_name(search.label), search.label)
    return search
