"""Running checked parts through the station's own code. No model file is changed."""

import dataclasses
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import cv2
import numpy as np

from calibration.error_rates import GroundTruth, build_ground_truth, count_errors, list_errors
from calibration.readiness import assess_readiness, explain_errors
from calibration.request import check_fraction
from calibration.stats.agreement import measure_agreement
from calibration.stats.arrays import Flags
from calibration.stats.binomial import compute_upper_limit, count_required_trials, estimate_rate
from calibration.stats.detection import DetectionCurve, fit_detection_curve
from calibration.thresholds import max_by_part
from calibration.unseen_parts import load_unseen_parts
from calibration.verification.report import (
    ReportContent,
    check_report_path,
    encode_overlay,
    write_report,
)
from calibration.verification.result import (
    ClassDetection,
    DetectionLimit,
    FrameTimes,
    Requirement,
    Verification,
)
from edge_runtime.backends.base import BackendName
from edge_runtime.camera.correction import Correction, load_correction
from edge_runtime.common.images import format_path, read_image
from edge_runtime.datasets.dataset import Dataset
from edge_runtime.datasets.masks import read_mask
from edge_runtime.errors import FrameError, UserError
from edge_runtime.inspection.inspector import Inspector
from edge_runtime.inspection.rules_file import load_rules
from edge_runtime.inspection.verdicts import Observation, is_empty_class
from edge_runtime.model.frame_spec import read_camera_stamp, read_camera_stamps, require_camera_file
from edge_runtime.model.model_file import Metadata, Model
from edge_runtime.model.variants import load_variant
from edge_runtime.protocol.messages import Finding


@dataclasses.dataclass
class _InspectionLog:
    findings: list[Finding] = dataclasses.field(default_factory=list)
    observations: list[Observation] = dataclasses.field(default_factory=list)
    frame_times_s: list[float] = dataclasses.field(default_factory=list)
    defect_lengths_px: dict[int, float] = dataclasses.field(default_factory=dict)
    overlays: dict[str, str] = dataclasses.field(default_factory=dict)


def verify(
    model: Path | str,
    data: Path | str,
    report: Path | str | None = None,
    *,
    max_escape: float | None = None,
    max_false_reject: float | None = None,
    camera_file: Path | str | None = None,
    rules: Path | str | None = None,
    backend: BackendName = "auto",
) -> Verification:
    """Inspect the unseen parts of `data` as a station would, and write `report` if it is given."""
    check_fraction("--max-escape", max_escape)
    check_fraction("--max-false-reject", max_false_reject)
    if report:
        check_report_path(Path(report))
    variant = load_variant(model, backend)
    metadata = variant.metadata
    correction = load_correction(camera_file) if camera_file else None
    defect_rules = load_rules(rules) if rules else None
    inspector = Inspector(variant, backend, correction=correction, rules=defect_rules)
    dataset, labels, assignment = load_unseen_parts(
        Path(data), variant, with_calibration=True, correction=correction
    )
    _check_camera_stamps(variant, correction, dataset.paths)
    truth = build_ground_truth(labels, assignment.parts, metadata)
    log = _inspect_dataset(inspector, dataset, truth)

    verdicts = np.array([finding.verdict for finding in log.findings])
    counts = count_errors(verdicts.tolist(), truth)
    is_inspected = verdicts != "fault"
    is_escaped = np.isin(truth.parts, truth.parts[truth.must_not_pass & (verdicts == "pass")])
    evidence = count_errors(verdicts.tolist(), truth.without_faulted_defects(~is_inspected))
    requirements = [
        _check_requirement(name, limit, event_count, part_count)
        for name, limit, event_count, part_count in (
            ("Escapes", max_escape, evidence.escapes, evidence.defective_parts),
            ("False rejects", max_false_reject, counts.false_reject_count, counts.good_parts),
        )
        if limit
    ]
    accepted = all(requirement.is_met for requirement in requirements) if requirements else None
    causes = explain_errors(log.observations, truth, metadata, dataset.paths)
    conclusion = assess_readiness(evidence, metadata, max_escape, causes)
    if accepted is not None:
        conclusion = (
            ["Accepted: every requirement is met."] if accepted else ["Not accepted.", *causes]
        )
    if fault_count := counts.defective_parts - evidence.defective_parts:
        conclusion.append(f"{fault_count} defective parts gave only `fault`, which proves nothing.")

    curve = _fit_part_detection(log.defect_lengths_px, truth, is_inspected, is_escaped)
    escapes, false_rejects = list_errors(log.findings, truth, dataset.paths)
    result = Verification(
        date=datetime.now().astimezone().replace(microsecond=0),
        data=format_path(data),
        model=variant.digest,
        model_file=format_path(variant.path),
        thresholds=metadata.thresholds,
        camera_file=correction.digest if correction else None,
        rules=defect_rules.digest if defect_rules else None,
        backend=inspector.backend.name,
        images=len(verdicts),
        seen_in_training=assignment.seen_part_count,
        counts=counts,
        escape_rate=counts.escape_rate,
        false_reject_rate=counts.false_reject_rate,
        false_reject_rate_by_verdict={
            verdict: estimate_rate(count, counts.good_parts)
            for verdict, count in counts.false_rejects.items()
        },
        classes=_count_detections(log.findings, truth, dataset.classes, metadata),
        agreement=measure_agreement(verdicts == "pass", ~truth.must_not_pass, assignment.parts),
        detection_limit=_describe_detection_limit(curve, correction) if curve else None,
        frame_time_ms=_summarize_frame_times(log.frame_times_s),
        escapes=escapes,
        false_rejects=false_rejects,
        requirements=requirements,
        accepted=accepted,
        conclusion=conclusion,
    )
    if report:
        content = ReportContent(result, metadata, truth, log.observations, curve, log.overlays)
        write_report(Path(report), content)
    return result


def _check_camera_stamps(
    model: Model, correction: Correction | None, paths: Sequence[Path]
) -> None:
    """Refuse raw images that lack their camera file, and images corrected with another one."""
    stamps, frames = set(read_camera_stamps(paths)), model.metadata.frames
    if not stamps and not correction:
        require_camera_file(model, None)
    expected = [correction.stamp] if correction else frames and frames.camera_stamps
    if expected and not stamps.issubset(expected):
        source = "--camera-file" if correction else f"the training images of {model.path}"
        raise UserError(f"The images were corrected with another camera file than {source}.")


def _inspect_dataset(inspector: Inspector, dataset: Dataset, truth: GroundTruth) -> _InspectionLog:
    """Files are decoded in this thread, so that nothing competes with the timed inspection."""
    log = _InspectionLog()
    for row, (path, mask) in enumerate(zip(dataset.paths, dataset.masks, strict=True)):
        try:
            image = read_image(path)
        except FrameError:
            inspection = inspector.examine_file(path)
        else:
            # Only `examine_file` skips the correction of a corrected file.
            needs_file = inspector.camera_digest and read_camera_stamp(path)
            start_time = time.perf_counter()
            inspection = inspector.examine_file(path) if needs_file else inspector.examine(image)
            if not inspection.observation.fault_reason:
                log.frame_times_s.append(time.perf_counter() - start_time)
            if mask and truth.is_defective[row]:
                defect_mask = read_mask(mask, image.shape[:2])
                log.defect_lengths_px[row] = measure_longest_defect(defect_mask)
        log.findings.append(inspection.finding)
        log.observations.append(inspection.observation)
        passed = inspection.finding.verdict == "pass"
        is_error = truth.must_not_pass[row] if passed else truth.is_good[row]
        if is_error and inspection.picture is not None:
            log.overlays[format_path(path)] = encode_overlay(inspection)
    return log


def measure_longest_defect(mask: Flags) -> float:
    """Return the longest extent, in pixels, of any connected region of `mask`; 0 without one."""
    contours = cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[
        0
    ]
    hulls = (cv2.convexHull(contour).astype(float) for contour in contours)
    distances = (np.linalg.norm(hull - hull.swapaxes(0, 1), axis=2).max() for hull in hulls)
    return float(max(distances, default=-1) + 1)


def _check_requirement(name: str, limit: float, event_count: int, part_count: int) -> Requirement:
    missing_count = max(0, count_required_trials(limit, event_count) - part_count)
    return Requirement(
        name=name,
        limit=limit,
        events=event_count,
        parts=part_count,
        upper_bound=compute_upper_limit(event_count, part_count),
        is_met=not missing_count,
        missing_parts=missing_count,
    )


def _count_detections(
    findings: Sequence[Finding], truth: GroundTruth, classes: Sequence[str], metadata: Metadata
) -> dict[str, ClassDetection]:
    verdicts = np.array([finding.verdict for finding in findings])
    predicted_labels = np.array([finding.label or "" for finding in findings])

    def count_class(name: str) -> ClassDetection:
        mask = np.array(truth.labels) == name
        is_escaped = np.isin(truth.parts, truth.parts[mask & (verdicts == "pass")])
        is_detected = mask & ~is_escaped & (verdicts != "fault")
        part_count, detected_count = truth.count_parts(mask), truth.count_parts(is_detected)
        named_count = truth.count_parts(is_detected & (predicted_labels == name))
        return ClassDetection(
            parts=part_count,
            detected=detected_count,
            detection_rate=estimate_rate(detected_count, part_count),
            named=named_count if name in metadata.names else None,
        )

    defect_classes = (n for n in classes if n != metadata.good and not is_empty_class(n))
    return {name: count_class(name) for name in defect_classes}


def _fit_part_detection(
    lengths_by_row: dict[int, float], truth: GroundTruth, is_inspected: Flags, is_escaped: Flags
) -> DetectionCurve | None:
    rows = [row for row, length in lengths_by_row.items() if length and is_inspected[row]]
    lengths = max_by_part(np.array([lengths_by_row[row] for row in rows]), truth.parts[rows])
    escaped = max_by_part(is_escaped[rows].astype(float), truth.parts[rows])
    return fit_detection_curve(lengths, escaped == 0)


def _describe_detection_limit(
    curve: DetectionCurve, correction: Correction | None
) -> DetectionLimit:
    length_px = curve.min_detected_size
    mm_per_px = correction.mm_per_px if correction else None
    length_mm = length_px * mm_per_px if length_px and mm_per_px else None
    return DetectionLimit(parts=len(curve.sizes), length_px=length_px, length_mm=length_mm)


def _summarize_frame_times(times_s: Sequence[float]) -> FrameTimes | None:
    if not times_s:
        return None
    return FrameTimes(*(1000 * np.percentile(times_s, [50, 99, 100])).round(2).tolist())
