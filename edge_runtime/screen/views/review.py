"""The pages on which images are labelled: the queue, and any single result."""

from datetime import datetime, timezone

from flask import Blueprint, Response, abort, redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from edge_runtime.client import Refused
from edge_runtime.inspection.defect_rules import UNNAMED_LABEL
from edge_runtime.protocol.messages import MAX_INTEGER, Result, Verdict
from edge_runtime.review.decisions import Decision, get_image_name
from edge_runtime.screen import labelling
from edge_runtime.screen.context import SEQ, STATION, get_context
from edge_runtime.screen.production import list_image_boxes
from edge_runtime.screen.review_queue import PAGE_SIZE
from edge_runtime.screen.reviewer import (
    get_browser_id,
    get_reviewer,
    get_typed_name,
    is_own_decision,
)
from edge_runtime.screen.shifts import find_shift
from edge_runtime.screen.station_proxy import StationProxy
from edge_runtime.storage.camera_views import list_camera_views

blueprint = Blueprint("review", __name__)

QUEUE_TITLES: dict[Verdict, str] = {"review": "To check", "reject": "Rejects", "pass": "Passes"}
QUEUE = f"<any({', '.join(map(repr, QUEUE_TITLES))}):verdict>"
UNDO_HISTORY = 200


@blueprint.get(f"{STATION}/review/{QUEUE}")
def show_queue(station: StationProxy, verdict: Verdict) -> str:
    context = get_context()
    assignment = context.queues[station].assign_image(get_browser_id(), verdict)
    recent = context.decisions.list_recent(station.name, UNDO_HISTORY)
    return _render_review(
        "queue.html",
        station,
        assignment.view,
        next((decision for decision in recent if is_own_decision(decision.reviewer)), None),
        queue=verdict,
        queue_titles=QUEUE_TITLES,
        assignment=assignment,
        max_pending=PAGE_SIZE - 1,
        is_archived=True,
        views=[],
    )


@blueprint.get(f"{STATION}/review/lease")
def renew_lease(station: StationProxy) -> Response:
    get_context().queues[station].renew_lease(get_browser_id())
    return Response(status=204)


@blueprint.post(f"{STATION}/review/{QUEUE}/skip")
def skip_image(station: StationProxy, verdict: Verdict) -> ResponseReturnValue:
    get_context().queues[station].skip_image(get_browser_id())
    return redirect(url_for(".show_queue", station=station, verdict=verdict), 303)


@blueprint.get(f"{STATION}/results/{SEQ}")
def show_result(station: StationProxy, seq: int) -> str:
    views = list_camera_views(station.get_result(seq))
    view = next((v for v in views if v.camera == request.args.get("camera")), views[0])
    effective = get_context().decisions.find_effective([view])[::-1]
    return _render_review(
        "result.html",
        station,
        view,
        next((decision for decision in effective if is_own_decision(decision.reviewer)), None),
        queue="",
        is_archived=station.is_archived(view),
        views=sorted(views, key=lambda each: each.camera or ""),
    )


@blueprint.post(f"{STATION}/results/{SEQ}/decide")
def submit_decision(station: StationProxy, seq: int) -> ResponseReturnValue:
    form, decisions = request.form, get_context().decisions
    label = None if "leave_out" in form else form["label"]
    view = labelling.record_decision(
        station, decisions, seq, form["image"], get_reviewer(), label, form.get("boxes", "")
    )
    # What this browser decided before a name was typed is corrected, and is not a second vote.
    for earlier in decisions.list_history(view):
        if earlier.reviewer not in (None, get_reviewer()) and is_own_decision(earlier.reviewer):
            decisions.undo_decision(earlier.number)
    return _redirect_back(station, seq)


@blueprint.post(f"{STATION}/results/{SEQ}/undo")
def undo_decision(station: StationProxy, seq: int) -> ResponseReturnValue:
    context, number = get_context(), request.form.get("decision", 0, type=int)
    if not (0 < number <= MAX_INTEGER and (decision := context.decisions.get_decision(number))):
        abort(400, "There is no such decision.")
    if not is_own_decision(decision.reviewer):
        raise Refused("refused", f"Only {decision.reviewer} can undo that decision.")
    context.queues[station].lease_image(get_browser_id(), get_image_name(decision.result))
    context.decisions.undo_decision(number)
    return _redirect_back(station, seq)


def _render_review(
    template: str,
    station: StationProxy,
    view: Result | None,
    last_decision: Decision | None,
    **variables: object,
) -> str:
    context, now = get_context(), datetime.now(timezone.utc)
    others = context.decisions.find_effective([last_decision.result]) if last_decision else []
    return render_template(
        template,
        station=station,
        result=view,
        last_decision=last_decision,
        conflicts=[
            d for d in others if last_decision and d.label not in (None, last_decision.label)
        ],
        typed_name=get_typed_name(),
        shift_remaining_s=(find_shift(now, context.settings.shifts).end - now).total_seconds(),
        max_name_length=labelling.MAX_NAME_LENGTH,
        **(_describe_view(station, view) if view else {}),
        **variables,
    )


def _describe_view(station: StationProxy, view: Result) -> dict[str, object]:
    decisions = get_context().decisions
    classes, history = labelling.get_classes(station, decisions, view), decisions.list_history(view)
    labels = list(classes.values())
    # The predicted class of an unfamiliar image is arbitrary, and often `good`.
    is_guess = view.reason == "unfamiliar" or view.verdict == "fault"
    is_suggested = view.label not in (None, UNNAMED_LABEL) and not is_guess
    return {
        "image_name": get_image_name(view),
        "history": history,
        "classes": classes,
        "defect_classes": [
            name for name in labels if labelling.is_defect_class(station, view, name)
        ],
        "suggested": labelling.normalize_label(view.label or "", labels) if is_suggested else None,
        "boxes": _list_initial_boxes(view, history),
        "max_boxes": labelling.MAX_BOXES,
    }


def _list_initial_boxes(view: Result, history: list[Decision]) -> list[dict[str, object]]:
    """Return the boxes of the latest labelling, or else the model's.

    A box of the part's class has an empty label, so that it follows the class that is chosen.
    The unmeasured box of a whole-frame model is a hint, which is saved only once it is touched.
    """
    usable = (d for d in history if d.label and (is_own_decision(d.reviewer) or not d.is_undone))
    if decision := next(usable, None):
        boxes, is_hint = [(box.label, box.box) for box in decision.boxes], False
        part_label = decision.label
    else:
        boxes, is_hint = list_image_boxes(view), not any(d.area_px for d in view.defects)
        part_label = boxes[0][0] if boxes else None
    return [
        {"label": "" if label == part_label else label, "box": box, "hint": is_hint}
        for label, box in boxes
    ]


def _redirect_back(station: StationProxy, seq: int) -> ResponseReturnValue:
    if (verdict := request.form.get("queue")) in QUEUE_TITLES:
        return redirect(url_for(".show_queue", station=station, verdict=verdict), 303)
    camera = request.form.get("camera") or None
    return redirect(url_for(".show_result", station=station, seq=seq, camera=camera), 303)
