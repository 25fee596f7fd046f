"""The step of `fit` that sets the thresholds, on held-out parts and out-of-fold outputs."""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from calibration.manifest import ImageRecord, Manifest, compute_group_digest
from calibration.model_calibration import Calibrated, calibrate_on_sample
from calibration.record import describe_shortfall
from calibration.request import Request
from calibration.sample import get_calibration_sample
from calibration.stats.binomial import count_required_trials
from edge_runtime.common.images import format_path
from edge_runtime.errors import UserError
from edge_runtime.inspection.image_quality import find_quality_fault, measure_quality
from edge_runtime.inspection.verdicts import is_empty_class
from edge_runtime.model.model_file import Metadata, Model, compute_graph_digest
from trainer.data.prepared_dataset import PreparedDataset
from trainer.data.splits import SPLIT_NAMES, TEST, TRAIN
from trainer.families.base import TrainedModel
from trainer.settings import Settings

MIN_TRUSTED_WEIGHT = 0.9
SHORTFALL_ADVICE = "Add parts, or omit the option here and give it to `edge-calibrate thresholds`."


@dataclass(frozen=True)
class CalibratedModel:
    model: Model
    manifest: Manifest
    calibration: Calibrated | None
    """None if there were too few parts to hold any out."""


def check_escape_request(data: PreparedDataset, request: Request) -> None:
    """Refuse, before training, a `max_escape` that not even all defective parts could show."""
    names = enumerate(data.dataset.classes)
    defect_labels = [i for i, name in names if i != data.good and not is_empty_class(name)]
    mask = np.isin(data.given_labels, defect_labels) & (data.split != TEST)
    part_count = len(np.unique(data.parts[mask]))
    if request.max_escape and part_count < count_required_trials(request.max_escape):
        raise UserError(f"{describe_shortfall(request.max_escape, part_count)} {SHORTFALL_ADVICE}")


def calibrate_model(
    data: PreparedDataset, trained: TrainedModel, model: Model, settings: Settings
) -> CalibratedModel:
    records, request = _create_records(data, trained, model.metadata), settings.get_request()
    sample = get_calibration_sample(records, model.metadata.good)
    calibration = calibrate_on_sample(model, sample, request) if sample else None
    if calibration:
        model = calibration.model
        if problem := calibration.record.find_unmet_request():
            raise UserError(f"{problem} {SHORTFALL_ADVICE}")
    elif request.max_escape or request.review_budget:
        option = "--max-escape" if request.max_escape else "--review-budget"
        raise UserError(f"{option} needs held-out parts, and there are none. {SHORTFALL_ADVICE}")
    manifest = Manifest(
        graph=compute_graph_digest(model.content),
        backbone=trained.backbone_name,
        blocks=trained.blocks,
        method=settings.method,
        seed=settings.seed,
        flips=settings.flips,
        request=request,
        calibrated=model.digest,
        images=records,
    )
    return CalibratedModel(model, manifest, calibration)


def _create_records(
    data: PreparedDataset, trained: TrainedModel, metadata: Metadata
) -> list[ImageRecord]:
    names, given, predicted = metadata.names, data.given_labels, trained.audit.predicted_labels
    is_trusted = trained.audit.targets.max(1) >= MIN_TRUSTED_WEIGHT
    is_relabelled = (given >= 0) & (predicted != given)
    records = [
        ImageRecord(
            path=format_path(path),
            digest=data.digests[row],
            split=SPLIT_NAMES[data.split[row]],
            part=int(data.parts[row]),
            label=names[predicted[row]] if given[row] >= 0 else None,
            trusted=bool(is_trusted[row]),
            group_digest=compute_group_digest(data.dataset.groups[row]),
            given_label=names[given[row]] if is_relabelled[row] else None,
        )
        for row, path in enumerate(data.dataset.paths)
    ]
    if not (outputs := trained.out_of_fold):
        return records
    model_inputs = data.get_model_inputs(trained.input_spec, outputs.rows)
    for index, (row, model_input) in enumerate(zip(outputs.rows, model_inputs, strict=True)):
        # The station would not run the network on an image that fails a quality check.
        fault_reason = find_quality_fault(measure_quality(model_input), metadata.picture)
        if data.split[row] == TRAIN and not fault_reason:
            novelty = None if outputs.novelty is None else float(outputs.novelty[index])
            logits = [round(logit, 5) for logit in outputs.logits[index].tolist()]
            records[row] = replace(records[row], logits=logits, novelty=novelty)
    return records
