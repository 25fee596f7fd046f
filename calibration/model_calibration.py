"""Calibrating one model file on images that it was not trained on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from calibration.error_rates import GroundTruth
from calibration.metadata_fitting import fit_metadata
from calibration.observations import decide_verdicts
from calibration.readiness import assess_readiness, explain_errors, list_images
from calibration.record import CalibrationRecord
from calibration.request import Request
from calibration.sample import Sample
from calibration.stats.metrics import Scores, compute_scores
from edge_runtime.backends.base import BackendName
from edge_runtime.camera.correction import Correction
from edge_runtime.errors import UserError
from edge_runtime.inspection.inspector import Inspector
from edge_runtime.inspection.rules_file import DefectRules
from edge_runtime.inspection.verdicts import Observation, compute_defect_score
from edge_runtime.model.model_file import Model, create_model

RECHECKED_DEFECT_COUNT = 16


@dataclass(frozen=True)
class Calibrated:
    model: Model
    record: CalibrationRecord
    sample: Sample
    observations: Sequence[Observation] = field(repr=False)

    @property
    def truth(self) -> GroundTruth:
        return self.sample.build_truth(self.model.metadata)

    def format_figures(self) -> list[str]:
        """Return the rates, and the images that need a check."""
        metadata, paths = self.model.metadata, self.sample.paths
        verdicts, reasons = decide_verdicts(self.observations, metadata)
        # Without a good class, escapes and false rejects, the first two lines, do not exist.
        lines = self.record.format_lines()[0 if metadata.good else 2 :]
        rows = sorted(self.sample.relabelled_rows, key=lambda row: verdicts[row] != "pass")
        lines += list_images("Relabelled as good; check them:", paths, rows, verdicts.tolist())
        rows = np.flatnonzero((verdicts == "fault") & ~self.truth.is_empty).tolist()
        return lines + list_images("Faults, which set no limit:", paths, rows, reasons.tolist())

    def score_classes(self) -> Scores | None:
        """Return the classification scores; None unless the sample has two classes or more."""
        names = self.model.metadata.names
        label_counts = np.array(self.sample.labels)[:, None] == np.array(names)
        mask = ~self.sample.is_suspect
        if label_counts[mask].any(0).sum() < 2:
            return None
        predictions = np.array(
            [len(names) if o.fault_reason else np.argmax(o.logits) for o in self.observations]
        )
        return compute_scores(1.0 * label_counts[mask], predictions[mask], self.sample.parts[mask])

    def format_conclusion(self) -> list[str]:
        metadata, record = self.model.metadata, self.record
        causes = explain_errors(self.observations, self.truth, metadata, self.sample.paths)
        max_escape, labelled = record.request.max_escape, record.counts_as_labelled
        return assess_readiness(record.counts, metadata, max_escape, causes, labelled)


def calibrate_on_sample(
    model: Model,
    sample: Sample,
    request: Request,
    backend: BackendName = "cpu",
    correction: Correction | None = None,
    rules: DefectRules | None = None,
) -> Calibrated:
    """Return the model with new metadata, fitted on its own outputs. Nothing is written."""
    rows = [row for row in range(len(sample.paths)) if row not in sample.out_of_fold]
    inspector = Inspector(model, backend, correction=correction, rules=rules)
    observed = inspector.observe_files(sample.paths[row] for row in rows)
    observations_by_row = {**sample.out_of_fold, **dict(zip(rows, observed, strict=True))}
    observations = [observations_by_row[row] for row in range(len(sample.paths))]
    observations = _recheck_borderline_defects(observations, sample, inspector)
    reasons = {observation.fault_reason for observation in observations}
    if "bad_output" in reasons:
        raise UserError(f"{model.path} gives outputs that are not finite. Train it again.")
    if None not in reasons:
        reason_list = ", ".join(sorted(map(str, reasons)))
        raise UserError(f"Every calibration image gives the verdict `fault` ({reason_list}).")
    metadata, record = fit_metadata(model.metadata, observations, sample, request)
    calibrated = create_model(onnx.load_from_string(model.content), metadata, model.path)
    return Calibrated(calibrated, record, sample, observations)


def _recheck_borderline_defects(
    observations: Sequence[Observation], sample: Sample, inspector: Inspector
) -> list[Observation]:
    """Give the faintest out-of-fold defects the model file's output, where that is more lenient.

    The deployed model has seen more good parts than any fold, so it can score a defect lower.
    """
    metadata, result = inspector.model.metadata, list(observations)
    must_not_pass = sample.build_truth(metadata).must_not_pass
    scores = {
        row: compute_defect_score(observation.logits, metadata)
        for row, observation in sample.out_of_fold.items()
        if must_not_pass[row]
    }
    rows = sorted(scores, key=scores.__getitem__)[:RECHECKED_DEFECT_COUNT]
    for row, actual in zip(
        rows, inspector.observe_files(sample.paths[r] for r in rows), strict=True
    ):
        if not actual.fault_reason:
            is_lower = compute_defect_score(actual.logits, metadata) < scores[row]
            novelty = min(actual.novelty, result[row].novelty)
            result[row] = (actual if is_lower else result[row])._replace(novelty=novelty)
    return result


def create_calibrator(sample: Sample | None, request: Request) -> Callable[[Model], Model]:
    return lambda model: calibrate_on_sample(model, sample, request).model if sample else model
