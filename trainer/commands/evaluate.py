"""`trainer evaluate`: scoring an exported model through the station's own code."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from calibration.error_rates import (
    ErrorCounts,
    ImageResult,
    build_ground_truth,
    count_errors,
    list_errors,
)
from calibration.readiness import assess_readiness, explain_errors
from calibration.stats.arrays import Floats, normalize_rows
from calibration.stats.binomial import Estimate
from calibration.stats.metrics import ClassScores, compute_scores
from calibration.unseen_parts import assign_parts
from edge_runtime.backends.base import BackendName
from edge_runtime.datasets.dataset import get_given_labels, load_labelled
from edge_runtime.inspection.defect_rules import UNNAMED_LABEL
from edge_runtime.inspection.inspector import Inspector, open_inspector
from edge_runtime.inspection.verdicts import Observation
from edge_runtime.model.model_file import Metadata
from edge_runtime.protocol.messages import Finding
from trainer.commands.compare import Comparison, compare_models
from trainer.output.progress import track_progress

log = logging.getLogger(__name__)


class Evaluation(msgspec.Struct, kw_only=True):
    """An image that gives no class, as on a `fault`, counts as misclassified."""

    model: str
    images: int
    seen_in_training: int | None
    counts: ErrorCounts | None
    """By part, like the two rates. None for a model without a good class."""
    escape_rate: Estimate | None
    false_reject_rate: Estimate | None
    escapes: list[ImageResult]
    false_rejects: list[ImageResult]
    accuracy: float
    balanced_accuracy: float
    accuracy_interval: tuple[float, float]
    verdicts: dict[str, int]
    defects_passed: int
    classes: dict[str, ClassScores]
    confusion: list[list[float]]
    conclusion: list[str]
    mean_absolute_error: float | None = None
    rank_correlation: float | None = None
    comparison: Comparison | None = None

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.accuracy, *self.accuracy_interval)


def evaluate(
    model: Path | str,
    data: Path | str,
    backend: BackendName = "auto",
    against: Path | str | None = None,
) -> Evaluation:
    """Score a model on the labelled images of `data`; on those under test/ if there are any.

    `against` is the model that it would replace, which then inspects the same images.
    """
    inspector = open_inspector(model, backend)
    baseline = open_inspector(against, backend) if against else None
    metadata, names = inspector.model.metadata, inspector.model.metadata.names
    dataset = load_labelled(
        Path(data), names, allow_unknown=UNNAMED_LABEL in names, good=metadata.good
    )
    # A defect that the model has no class for is classified correctly as an anomaly.
    columns = [names.index(name if name in names else UNNAMED_LABEL) for name in dataset.classes]
    label_counts = dataset.label_counts @ np.eye(len(names))[columns]
    labels = get_given_labels(dataset.label_counts, metadata.good_index)
    assignment = assign_parts(dataset, inspector.model, with_calibration=True, correction=None)
    truth = build_ground_truth([dataset.classes[i] for i in labels], assignment.parts, metadata)

    findings, observations = _inspect_files(inspector, dataset.paths, "Inspecting")
    predictions = np.array([names.index(f.label) if f.label else len(names) for f in findings])
    scores = compute_scores(label_counts, predictions, assignment.parts)
    counts = count_errors([finding.verdict for finding in findings], truth)
    escapes, false_rejects = list_errors(findings, truth, dataset.paths)
    causes = explain_errors(observations, truth, metadata, dataset.paths)
    inspected = truth.without_faulted_defects(np.array([f.verdict == "fault" for f in findings]))
    evidence = count_errors([finding.verdict for finding in findings], inspected)
    conclusion = assess_readiness(evidence, metadata, causes=causes)
    if seen_count := int(assignment.is_seen.sum()):
        log.warning("%d of these images were trained on or set the thresholds.", seen_count)
        conclusion = ["Not yet proven. These figures are too good; evaluate on new parts."]
    result = Evaluation(
        model=inspector.model.digest,
        images=len(findings),
        seen_in_training=None if assignment.seen_part_count is None else seen_count,
        counts=counts if metadata.good else None,
        escape_rate=counts.escape_rate if metadata.good else None,
        false_reject_rate=counts.false_reject_rate,
        escapes=escapes,
        false_rejects=false_rejects,
        accuracy=scores.accuracy.value,
        balanced_accuracy=scores.balanced_accuracy,
        accuracy_interval=(scores.accuracy.low, scores.accuracy.high),
        verdicts=dict(Counter(finding.verdict for finding in findings)),
        defects_passed=len(escapes),
        classes=dict(zip(names, scores.classes, strict=True)),
        confusion=scores.confusion,
        conclusion=conclusion,
    )
    if errors := _score_grades(findings, label_counts, metadata):
        result.mean_absolute_error, result.rank_correlation = errors
    if baseline:
        title = "Inspecting with the running model"
        baseline_run = baseline.model, _inspect_files(baseline, dataset.paths, title)[0]
        result.comparison = compare_models(dataset, baseline_run, (inspector.model, findings))
    return result


def compute_grade_errors(expected: Floats, predicted: Floats) -> tuple[float, float | None]:
    """Return the mean absolute error, and Spearman's rank correlation where both sides vary."""
    from scipy.stats import spearmanr  # A second to import, and only grades need it.

    has_variance = np.ptp(expected) > 0 and np.ptp(predicted) > 0
    correlation = float(spearmanr(expected, predicted)[0]) if has_variance else None
    return float(np.abs(expected - predicted).mean()), correlation


def _score_grades(
    findings: Sequence[Finding], label_counts: Floats, metadata: Metadata
) -> tuple[float, float | None] | None:
    grades = np.array([info.grade for info in metadata.classes], float)
    predicted = np.array([f.score if isinstance(f.score, float) else np.nan for f in findings])
    mask = np.isfinite(predicted) & ~label_counts[:, np.isnan(grades)].any(1)
    expected = normalize_rows(label_counts[mask]) @ np.nan_to_num(grades)
    return compute_grade_errors(expected, predicted[mask]) if mask.any() else None


def _inspect_files(
    inspector: Inspector, paths: list[Path], title: str
) -> tuple[list[Finding], list[Observation]]:
    inspections = track_progress(inspector.examine_files(paths), title, len(paths))
    pairs = [(inspection.finding, inspection.observation) for inspection in inspections]
    return [finding for finding, _ in pairs], [observation for _, observation in pairs]
