"""From a review form to a stored decision: the classes on offer, validation and storage."""

import logging
import struct
import unicodedata
from typing import Annotated

import msgspec

from edge_runtime.client import NoReply, Refused
from edge_runtime.common.names import normalize_name
from edge_runtime.protocol.messages import Result
from edge_runtime.review.decisions import Decisions, LabelledBox, get_image_name
from edge_runtime.screen.review_queue import list_reviewable_views
from edge_runtime.screen.station_proxy import StationProxy
from edge_runtime.storage.camera_views import list_camera_views

log = logging.getLogger(__name__)

MAX_NAME_LENGTH = 64
MAX_BOXES = 100
PNG_SIZE_OFFSET = 16

_Boxes = Annotated[list[LabelledBox], msgspec.Meta(max_length=MAX_BOXES)]


def get_classes(station: StationProxy, decisions: Decisions, view: Result) -> dict[int, str]:
    """Return the model's classes and those named in review, by shortcut number."""
    codes = _get_running_classes(station, view)[0]
    known = [*sorted(codes, key=codes.__getitem__), *(view.probabilities or ())] or ["good"]
    spellings: dict[str, str] = {}
    for name in known + decisions.list_labels(view.station, view.product):
        spellings.setdefault(normalize_name(name), name)
    return decisions.assign_keys(view, list(spellings.values()))


def is_defect_class(station: StationProxy, view: Result, label: str) -> bool:
    good_class = _get_running_classes(station, view)[1] or "good"
    return normalize_name(label) not in (normalize_name(good_class), "good", "empty")


def _get_running_classes(station: StationProxy, view: Result) -> tuple[dict[str, int], str | None]:
    """Return the codes and the good class of the view's camera. Codes need its product to run."""
    status = station.status.get_result()
    camera = (status.cameras or {}).get(view.camera or "", status)
    return camera.classes if status.heartbeat.product == view.product else {}, camera.good


def record_decision(
    station: StationProxy,
    decisions: Decisions,
    seq: int,
    image_name: str,
    reviewer: str | None,
    label: str | None,
    boxes_json: str,
) -> Result:
    """Store a decision on the view named `image_name`, and return that view. None abstains."""
    result = station.get_result(seq)
    view = next((v for v in list_camera_views(result) if get_image_name(v) == image_name), None)
    if view is None:
        raise Refused("not_found", f"The station no longer has that result {seq}.")
    png, boxes = b"", []
    if label is not None:
        png = station.get_client().image(seq, camera=view.camera)[1]
        classes = list(get_classes(station, decisions, view).values())
        label = normalize_label(label, classes)
        if is_defect_class(station, view, label):
            boxes = [
                LabelledBox(normalize_label(box.label or label, [label, *classes]), box.box)
                for box in _parse_boxes(boxes_json, png)
            ]
        if not all(is_defect_class(station, view, box.label) for box in boxes):
            raise Refused("bad_request", "A box marks a defect. Give it a defect's name.")
    decisions.add_decision(view, label, png, reviewer, boxes)
    try:
        if not decisions.filter_undecided(list_reviewable_views(result)):
            station.get_client().keep(seq)
    except (NoReply, Refused) as error:
        log.warning("Only the screen's own copy of image %d is kept. %s", seq, error)
    return view


def normalize_label(text: str, classes: list[str]) -> str:
    """Return the spelling in `classes` that matches `text`, or else a valid new class name."""
    if matches := [name for name in classes if normalize_name(name) == normalize_name(text)]:
        return matches[0]
    name = " ".join(unicodedata.normalize("NFC", text).split())
    if not (normalize_name(name) and len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise Refused(
            "bad_request", f"A class needs a name of 1 to {MAX_NAME_LENGTH} printable characters."
        )
    return name


def _parse_boxes(text: str, png: bytes) -> list[LabelledBox]:
    """An empty label stands for the part's class."""
    try:
        boxes: list[LabelledBox] = msgspec.json.decode(text or "[]", type=_Boxes)
    except msgspec.DecodeError as error:
        raise Refused("bad_request", f"Mark at most {MAX_BOXES} boxes ({error}).") from error
    image_width, image_height = struct.unpack_from(">II", png, PNG_SIZE_OFFSET)
    for x, y, width, height in (box.box for box in boxes):
        if not (0 <= x < x + width <= image_width and 0 <= y < y + height <= image_height):
            raise Refused(
                "bad_request",
                f"The box {[x, y, width, height]} is outside the image of "
                f"{image_width}×{image_height} pixels.",
            )
    return boxes
