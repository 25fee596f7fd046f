"""Applying defect rules. A rule tolerates only a defect that was found, named and measured."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

import cv2
import numpy as np

from edge_runtime.camera.correction import Correction
from edge_runtime.common.images import Image
from edge_runtime.inspection.defects import MAX_DEFECT_COUNT, Blob
from edge_runtime.inspection.rules_file import DefectRules, Rule
from edge_runtime.inspection.verdicts import RuleOutcome, get_defect_indices
from edge_runtime.model.model_file import Metadata

UNNAMED_LABEL = "anomaly"
"""The class of a defect of unknown kind. Only a rule that gives this label tolerates it."""
ZONE_ERROR_PX = 2
ZONE_KERNEL = np.ones((2 * ZONE_ERROR_PX + 1,) * 2, np.uint8)


class Match(IntEnum):
    """Whether a condition holds, within the measurement error. `min` is the conjunction."""

    NO = 0
    MAYBE = 1
    YES = 2


class RuleEvaluator:
    """A rules file, checked against a model and converted to the inspected image's pixels."""

    def __init__(
        self, file: DefectRules, metadata: Metadata, correction: Correction | None
    ) -> None:
        self.digest, self._rules = file.digest, file.rules
        self._mm_per_px = correction.mm_per_px if correction else None
        self.zones: dict[str, Image] = {}
        for name, corners in file.zones.items():
            points = np.array(corners, float)
            points = correction.map_from_reference(points) if correction else points
            self.zones[name] = points.round().astype(np.int32)
            height, width = correction.output_shape if correction else _get_max_shape(metadata)
            low, high = points.min(0).clip(min=0), np.minimum(points.max(0), (width, height))
            if (low >= high).any() or not cv2.contourArea(self.zones[name]):
                problem = f"Zone {name!r} covers no inspected pixel. Give [x, y] in frame pixels."
                raise file.create_error(problem, name)
        for index, rule in enumerate(file.rules):
            if error := self._find_problem(rule, metadata):
                raise file.create_error(*error, index)

    def _find_problem(self, rule: Rule, metadata: Metadata) -> tuple[str, str] | None:
        """Return a message and the key that it is about, if the model cannot apply `rule`."""
        labels = [metadata.names[index] for index in get_defect_indices(metadata)]
        if rule.label is not None and rule.label not in labels:
            return f"The model has no defect {rule.label!r}. It has: {', '.join(labels)}.", "label"
        keys = [
            *rule.limits,
            *(["zone"] if rule.zone else []),
            *(["max_count"] if rule.max_count else []),
        ]
        if keys and not metadata.measures_defects:
            return (
                f"`{keys[0]}` needs a model that measures each defect, and this one cannot. "
                "Train one with `trainer fit --evidence patches`."
            ), keys[0]
        for key in rule.limits:
            if "_mm" in key and self._mm_per_px is None:
                return (
                    f"`{key}` needs a camera file with a scale. Run `edge-calibrate camera "
                    "--scale`, or give the limit in pixels."
                ), key
        return None

    def find_unconditional_rule(self, label: str) -> str | None:
        """Return the name of a rule that rejects every defect of `label`."""
        for rule in self._rules:
            if rule.label in (None, label) and not (rule.zone or rule.limits or rule.max_count):
                return rule.name
        return None

    def apply(self, blobs: Sequence[Blob]) -> tuple[RuleOutcome, list[str | None]]:
        """Decide on at least one defect, and name the zone that each overlaps most certainly."""
        matches = [{name: self._match_zone(blob, name) for name in self.zones} for blob in blobs]
        overlapped = ([name for name in zones if zones[name][0]] for zones in matches)
        names = [
            max(names, key=zones.__getitem__, default=None)
            for names, zones in zip(overlapped, matches, strict=True)
        ]
        return self._decide(blobs, matches), names

    def _decide(
        self, blobs: Sequence[Blob], zone_matches: list[dict[str, tuple[Match, bool]]]
    ) -> RuleOutcome:
        tolerated_by: list[dict[str, str]] = [{} for _ in blobs]
        doubts = []
        for rule in self._rules:
            count = sure_count = 0
            for blob, zones, tolerated in zip(blobs, zone_matches, tolerated_by, strict=True):
                labels = [label for label in blob.labels if rule.label in (None, label)]
                overlap, is_inside = zones[rule.zone] if rule.zone else (Match.YES, True)
                if not labels or overlap is Match.NO:
                    continue
                size = self._match_size(blob, rule)
                count += size is not Match.NO
                sure_count += min(size, overlap) is Match.YES and labels == blob.labels
                if size is Match.MAYBE:
                    reason = "near_limit" if blob.is_measured else "unmeasured"
                    doubts.append(RuleOutcome("review", reason, rule.name))
                for label in labels if is_inside else []:
                    if label != UNNAMED_LABEL or rule.label:
                        tolerated.setdefault(label, rule.name)
            if sure_count > rule.max_count:
                return RuleOutcome("reject", None, rule.name)
            if count > rule.max_count:
                doubts.append(RuleOutcome("review", "near_limit", rule.name))
        if len(blobs) > MAX_DEFECT_COUNT:
            return RuleOutcome("review", "too_many_defects", keeps_reject=True)
        if any(len(t) < len(blob.labels) for blob, t in zip(blobs, tolerated_by, strict=True)):
            return RuleOutcome("review", "no_rule", keeps_reject=True)
        if not all(blob.is_measured for blob in blobs):
            return RuleOutcome("review", "unmeasured", keeps_reject=True)
        return (
            doubts[0] if doubts else RuleOutcome("pass", None, tolerated_by[0][blobs[0].labels[0]])
        )

    def _match_size(self, blob: Blob, rule: Rule) -> Match:
        """Whether `blob` reaches any of the minimum sizes of `rule`."""
        matches = []
        for key, limit in rule.limits.items():
            size, exponent = (blob.length_px, 1) if "length" in key else (blob.area_px, 2)
            limit_px = (
                limit / self._mm_per_px**exponent if self._mm_per_px and "_mm" in key else limit
            )
            if size.low < limit_px <= size.high:
                matches.append(Match.MAYBE)
            else:
                matches.append(Match.YES if size.low >= limit_px else Match.NO)
        return max(matches, default=Match.YES)

    def _match_zone(self, blob: Blob, name: str) -> tuple[Match, bool]:
        """Return whether `blob` overlaps the zone, and whether it lies certainly inside it."""
        (x, y, width, height), pad = blob.box, ZONE_ERROR_PX
        zone = np.zeros((height + 2 * pad, width + 2 * pad), np.uint8)
        cv2.fillPoly(zone, [self.zones[name]], [1], offset=(pad - x, pad - y))
        if (count := cv2.countNonZero(zone)) in (0, zone.size):
            return (Match.YES, True) if count else (Match.NO, False)
        levels = cv2.erode(zone, ZONE_KERNEL) + cv2.dilate(zone, ZONE_KERNEL)
        low, high, _, _ = cv2.minMaxLoc(levels[pad:-pad, pad:-pad], blob.mask)
        return Match(int(high)), low == Match.YES


def _get_max_shape(metadata: Metadata) -> tuple[float, float]:
    frames = metadata.frames
    return (frames.height[1], frames.width[1]) if frames else (np.inf, np.inf)
