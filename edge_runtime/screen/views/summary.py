"""The summary page: yield, Pareto chart and defect map, by shift and lot."""

from collections import defaultdict
from datetime import datetime, timedelta, timezone

from flask import Blueprint, render_template, request

from edge_runtime.client import Refused, Search
from edge_runtime.protocol.replies import LotCounts
from edge_runtime.screen.context import STATION, get_context
from edge_runtime.screen.production import Totals, build_defect_maps, compute_pareto
from edge_runtime.screen.search_form import parse_time
from edge_runtime.screen.shifts import list_shifts
from edge_runtime.screen.station_proxy import StationProxy

blueprint = Blueprint("summary", __name__)

SHIFT_COUNT = 4
MAX_MAP_REJECTS, MAX_MAPS, BACKGROUND_CANDIDATES = 1000, 4, 20


@blueprint.get(f"{STATION}/summary")
def show_summary(station: StationProxy) -> str:
    """`at` is a time in the newest listed shift, and `shift` the index of the selected one."""
    client, now = station.get_client(), datetime.now(timezone.utc)
    at = min(now, parse_time(request.args["at"])) if request.args.get("at") else now
    if at.year < 1971:
        raise Refused("bad_request", f"There are no results from {at.year}.")
    shifts = list_shifts(at, get_context().settings.shifts, SHIFT_COUNT)
    shift_index, lot = request.args.get("shift", type=int), request.args.get("lot") or None
    shift_index = shift_index if shift_index in range(SHIFT_COUNT) else None
    selected_shifts = shifts if shift_index is None else [shifts[shift_index]]

    counts_by_shift = {shift: client.count_lots(shift.start, shift.end) for shift in shifts}
    counts_by_lot: dict[str | None, list[LotCounts]] = defaultdict(list)
    for counts in (counts for shift in selected_shifts for counts in counts_by_shift[shift]):
        counts_by_lot[counts.lot].append(counts)
    totals = Totals(c for name, lots in counts_by_lot.items() if lot in (None, name) for c in lots)

    since, until = selected_shifts[-1].start, selected_shifts[0].end
    search = Search(since=since, until=until, verdicts=["reject"], limit=MAX_MAP_REJECTS)
    search.context, search.ignore_case = {"lot": lot} if lot else {}, True
    rejects = client.search(search).hits
    passes = client.search(
        Search(until=until, verdicts=["pass"], with_image=True, limit=BACKGROUND_CANDIDATES)
    ).hits
    return render_template(
        "summary.html",
        station=station,
        at=shifts[0].start.isoformat(),
        earlier=(shifts[-1].start - timedelta(seconds=1)).isoformat(),
        is_latest=shifts[0].end > now,
        shift_index=shift_index,
        lot=lot,
        all_totals=Totals(counts for lots in counts_by_shift.values() for counts in lots),
        shift_totals={shift: Totals(lots) for shift, lots in counts_by_shift.items()},
        lot_totals={name: Totals(lots) for name, lots in counts_by_lot.items()},
        totals=totals,
        pareto=compute_pareto(totals.rejects),
        maps=build_defect_maps(rejects, passes)[:MAX_MAPS],
        mapped_count=len(rejects),
        has_yield=bool(station.status.get_result().good),
    )
