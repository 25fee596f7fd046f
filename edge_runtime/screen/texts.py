"""The station's reasons and alarms in an operator's words: what is wrong, and what to do."""

from edge_runtime.protocol.audit import AuditAction
from edge_runtime.protocol.messages import AlarmKind, Defect, Result

BY_HAND = "Check the part by hand."
CALL = "Call maintenance."
CAMERA = "Check the camera's cable, power and network."

REASONS = {
    "unsure": ("Not sure", BY_HAND),
    "unfamiliar": ("Never seen before", BY_HAND),
    "no_rule": ("Defect without a limit", BY_HAND),
    "near_limit": ("Close to the limit", BY_HAND),
    "unmeasured": ("Defect not measured", BY_HAND),
    "too_many_defects": ("Too many defects", BY_HAND),
    "part_outside": ("Part not fully in view", "Check the part's position."),
    "unreadable_code": ("Code not readable", "Check the code on the part."),
    "wrong_serial": ("Wrong serial number", "Check the code on the part."),
    "lost_frame": ("Picture lost", CAMERA),
    "extra_frame": ("Picture without a trigger", "Check the part sensor and its cable."),
    "late_frame": ("Picture came too late", BY_HAND),
    "no_model": ("Collecting", "There is no model yet."),
    "no_part": ("No part in view", ""),
    "no_frame": ("No picture", CAMERA),
    "unreadable": ("Unreadable image", BY_HAND),
    "pixel_format": ("Wrong pixel format", CALL),
    "dark": ("Picture too dark", "Check the light and the lens."),
    "saturated": ("Picture too bright", "Check the light and the exposure."),
    "flat": ("Blank picture", "Check that nothing covers the lens."),
    "blurred": ("Blurred picture", "Clean and focus the lens."),
    "frozen": ("Frozen picture", CAMERA),
    "resolution": ("Wrong picture size", CALL),
    "camera_settings": ("Wrong camera settings", CALL),
    "deadline": ("Too late", BY_HAND),
    "overload": ("Too many parts", "Slow the line down."),
    "wrong_product": ("Wrong product", "Check which product is selected."),
    "lost": ("Trigger lost", BY_HAND),
    "stopping": ("Station stopping", BY_HAND),
    "skipped": ("Frames skipped", "Slow the line down."),
    "stalled": ("Inspection stands still", CALL),
    "bad_output": ("The model failed", CALL),
    "error": ("The model failed", CALL),
}

REVIEW_EXPLANATIONS = {
    "unsure": "The camera could not decide. What do you see?",
    "unfamiliar": "This looks like none of the parts that the camera was taught. What do you see?",
    "no_model": "The camera has not been taught yet. What do you see?",
    "no_rule": "No limit has been set for this kind of defect in this area.",
    "near_limit": "The defect is too close to its limit to decide by camera.",
    "unmeasured": "The camera saw a defect, but could not tell its size.",
    "too_many_defects": "The camera saw more defects than it can list.",
}

AUDIT_ACTIONS: dict[AuditAction, str] = {
    "start": "Started with new settings",
    "deploy": "New model",
    "rollback": "Back to the earlier model",
    "select": "Changeover",
}

ALARMS: dict[AlarmKind, tuple[str, str]] = {
    "camera": ("Camera lost", CAMERA),
    "stalled": ("Inspection stands still", "If it recurs, have the computer's load checked."),
    "journal": ("Results are not being saved", "Free or replace the station's disk."),
    "archive": ("Images are not being saved", "Check the station's disk, or slow the line down."),
    "novelty": ("Parts look unfamiliar", "Check the light, the lens and the product."),
    "brightness": ("Brightness has drifted", "Check the light and clean the lens."),
    "class_mix": ("The mix of defects has changed", "Check the process and the material."),
    "rejects": ("Many rejects in a row", "Check the process, the light and the product."),
}


def explain_reason(reason: str | None) -> tuple[str, str]:
    return REASONS.get(reason or "", (reason or "Not inspected", CALL))


def describe_finding(result: Result) -> str:
    """Return the reason or the class, and the camera if one of several stopped the part."""
    has_reason = result.reason and result.verdict != "reject"
    text = explain_reason(result.reason)[0] if has_reason else result.label or ""
    return f"{text} ({result.camera})" if result.camera and result.verdict != "pass" else text


def describe_defects(result: Result) -> str:
    """Return the count and the longest length of the measured defects, or an empty string."""
    if not (measured := [defect for defect in result.defects if defect.length_px]):
        return ""
    size = format_size(max(measured, key=lambda defect: defect.length_px or 0))
    return size if len(measured) == 1 else f"{len(measured)} up to {size}"


def format_size(defect: Defect) -> str:
    """Return the defect's length, or an empty string if it was not measured."""
    if defect.length_mm is not None:
        return f"{defect.length_mm:.2f} mm"
    return "" if defect.length_px is None else f"{defect.length_px:.0f} px"
