"""The last step of `fit`: writing the model directory, and logging its figures."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.torch

from calibration.manifest import write_manifest
from calibration.model_calibration import Calibrated
from calibration.plots import PLOT_FILE
from edge_runtime.common.files import write_atomically
from edge_runtime.inspection.heatmap import Inspection
from edge_runtime.inspection.inspector import Inspector
from edge_runtime.model.model_file import FAST_FILE, FP16_FILE, INT8_FILE, INT8_TRT_FILE, Model
from trainer.data.prepared_dataset import PreparedDataset
from trainer.data.splits import CALIBRATE, VALIDATION, sample_evenly
from trainer.families.base import TrainedModel
from trainer.output.fit_calibration import CalibratedModel
from trainer.output.workspace import stage_output
from trainer.report.page import REPORT_FILE, Training, write_report
from trainer.report.suspects import SUSPECTS_FILE, review_labels, write_suspects
from trainer.settings import Settings
from trainer.training.checkpoint import get_weights

log = logging.getLogger(__name__)

WEIGHTS_FILE = "weights.safetensors"
STALE_FILES = (FP16_FILE, INT8_FILE, INT8_TRT_FILE, FAST_FILE, PLOT_FILE)
EXAMPLE_COUNT = 10


def write_model_directory(
    data: PreparedDataset,
    trained: TrainedModel,
    calibrated: CalibratedModel,
    variants: Sequence[Model],
    settings: Settings,
    output_directory: Path,
) -> None:
    review = review_labels(data, trained.audit, settings.tiers)
    examples = _inspect_examples(data, trained, calibrated.model)
    training = Training(settings, trained, calibrated.calibration, examples)
    weights = safetensors.torch.save(get_weights(trained.network))
    with stage_output(output_directory, STALE_FILES) as staging:
        for model in (calibrated.model, *variants):
            write_atomically(staging / model.path.name, model.content)
        write_atomically(staging / WEIGHTS_FILE, weights)
        write_manifest(staging, calibrated.manifest)
        write_suspects(staging / SUSPECTS_FILE, data, review)
        write_report(staging / REPORT_FILE, data, review, training)
    report_path = output_directory / REPORT_FILE
    log.info(
        "Wrote %s. %s Open %s to check the labels.", output_directory, review.summary(), report_path
    )
    _log_figures(calibrated.calibration)


def _log_figures(calibration: Calibrated | None) -> None:
    if calibration is None:
        log.warning("The model is not ready: no part could be held out to test it. Add parts.")
        return
    lines = calibration.format_figures()
    if scores := calibration.score_classes():
        classes = zip(calibration.model.metadata.names, scores.classes, strict=True)
        untested = ", ".join(name for name, class_scores in classes if not class_scores.images)
        note = untested and f" No image was tested of: {untested}."
        lines.append(f"Accuracy against the audited labels: {scores.accuracy}.{note}")
    log.info("%s", "\n  ".join(["On parts that the model was not fitted on:", *lines]))
    log.info("%s", "\n  ".join(calibration.format_conclusion()))


def _inspect_examples(
    data: PreparedDataset, trained: TrainedModel, model: Model
) -> list[Inspection]:
    """Inspect some held-out defects of each class, for the report's heatmaps."""
    audit, is_held_out = trained.audit, np.isin(data.split, (VALIDATION, CALIBRATE))
    rows = np.flatnonzero(
        is_held_out & (data.given_labels >= 0) & (audit.predicted_labels != data.good)
    )
    rows = rows[sample_evenly(audit.targets[rows], EXAMPLE_COUNT, 0)]
    inspections = Inspector(model, "cpu").examine_files(data.dataset.paths[row] for row in rows)
    return [inspection for inspection in inspections if inspection.picture is not None]
