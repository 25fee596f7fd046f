"""From the network's output for one frame to its defects, rule outcome and verdict."""

from collections.abc import Sequence

import numpy as np

from edge_runtime.camera.correction import CorrectedFrame
from edge_runtime.common.images import Image
from edge_runtime.inspection.defect_rules import RuleEvaluator
from edge_runtime.inspection.defects import MAX_DEFECT_COUNT, Blob, find_blobs, find_hull
from edge_runtime.inspection.heatmap import (
    Inspection,
    compute_heatmap,
    create_fault_inspection,
    find_strongest_region,
)
from edge_runtime.inspection.tiles import Prediction
from edge_runtime.inspection.verdicts import Observation, decide_verdict, get_defect_indices
from edge_runtime.model.input_spec import Tiling
from edge_runtime.model.model_file import Metadata
from edge_runtime.protocol.messages import Box, Defect


def interpret_prediction(
    prediction: Prediction, frame: CorrectedFrame, metadata: Metadata, rules: RuleEvaluator | None
) -> Inspection:
    logits, evidence, coverage = prediction.logits, prediction.evidence, prediction.coverage
    observation = Observation(logits, prediction.novelty, prediction.area_bias)
    finding = decide_verdict(observation, metadata)
    if finding.label is None or not np.isfinite(evidence).all():
        return create_fault_inspection("bad_output", frame.image)
    indices, label_index = get_defect_indices(metadata), metadata.names.index(finding.label)
    tiling = metadata.input.tiling if metadata.measures_defects else None
    shown = indices if indices and (tiling or label_index == metadata.good_index) else [label_index]
    heatmap = compute_heatmap(evidence, shown, metadata.good_index)
    zones = rules.zones if rules else None
    if finding.verdict == "fault":
        return Inspection(finding, frame.image, heatmap, coverage, observation, None, zones)

    blobs: list[Blob] = []
    if tiling and (rules or finding.verdict != "pass"):
        classes = {metadata.names[index]: evidence[index] for index in indices}
        blobs = find_blobs(heatmap, classes, coverage, frame.image, tiling)
    defects = [_describe_blob(blob, frame) for blob in blobs]
    if tiling and rules and blobs:
        outcome, zone_names = rules.apply(blobs)
        for defect, zone_name in zip(defects, zone_names, strict=True):
            defect.zone = zone_name
        if outcome.verdict == "pass":
            outcome = outcome._replace(logits=_pool_without(blobs, prediction, tiling, indices))
        observation = observation._replace(rule_outcome=outcome)
        finding = decide_verdict(observation, metadata)
    elif finding.verdict != "pass" and not blobs:
        label = metadata.names[max(shown, key=logits.__getitem__)]
        box = find_strongest_region(heatmap, coverage, *frame.image.shape[:2])
        defects = [_create_defect(label, float(heatmap.max()), box, frame)]
        if rules and finding.verdict == "reject":
            finding.rule = rules.find_unconditional_rule(label)
    finding.defects, finding.box = defects[:MAX_DEFECT_COUNT], defects[0].box if defects else None
    return Inspection(finding, frame.image, heatmap, coverage, observation, None, zones)


def _pool_without(
    blobs: Sequence[Blob], prediction: Prediction, tiling: Tiling, defect_indices: Sequence[int]
) -> list[float]:
    """Return the logits that the frame would have without the evidence at and around `blobs`."""
    logits = list(prediction.logits)
    for index in defect_indices:
        plane = prediction.evidence[index].copy()
        logits[index] -= _average_highest(plane, tiling.strongest)
        floor = plane.min()
        for blob in blobs:
            plane[blob.cells] = floor
        logits[index] += _average_highest(plane, tiling.strongest)
    return logits


def _average_highest(plane: Image, count: int) -> float:
    """The mean of the `count` highest cells, which lie in the `count` rows of highest maximum."""
    rows = plane[np.argsort(plane.max(1))[-count:]]
    return float(np.sort(rows, axis=None)[-count:].mean())


def _create_defect(
    label: str, score: float, box: Box, frame: CorrectedFrame, mask: Image | None = None
) -> Defect:
    defect = Defect(label=label, box=box, score=round(score, 4))
    if frame.correction and frame.correction.stamp:
        hull = None if mask is None else find_hull(mask)
        defect.box, defect.image_box = frame.correction.locate(box, frame.pose, hull), box
    return defect


def _describe_blob(blob: Blob, frame: CorrectedFrame) -> Defect:
    defect = _create_defect(blob.labels[0], blob.score, blob.box, frame, blob.mask)
    defect.length_px, defect.area_px = round(blob.length_px.value, 1), blob.area_px.value
    if frame.correction and (scale := frame.correction.mm_per_px):
        defect.length_mm = round(blob.length_px.value * scale, 4)
        defect.area_mm2 = round(blob.area_px.value * scale**2, 6)
    return defect
