"""The steps of `fit` that make ONNX files: the main one, and the variants that pass the gate."""

import logging
from pathlib import Path

import numpy as np

from calibration.model_calibration import create_calibrator
from calibration.quality_limits import fit_quality_limits
from calibration.stats.arrays import Ints
from edge_runtime.inspection.tiles import split_into_tiles
from edge_runtime.model.frame_spec import fit_frame_spec
from edge_runtime.model.model_file import FP16_FILE, MAIN_FILE, ClassInfo, Metadata, Model
from export import graph
from export.gate import Gate
from export.variants import fp16_variant
from trainer.data.model_inputs import scale_image_count
from trainer.data.prepared_dataset import PreparedDataset
from trainer.data.splits import TRAIN, VALIDATION, sample_evenly
from trainer.families.base import TrainedModel
from trainer.output.fit_calibration import CalibratedModel

log = logging.getLogger(__name__)

REFERENCE_COUNT, AGREEMENT_IMAGE_COUNT, GATE_IMAGE_COUNT = 4, 64, 400
REFERENCE_TOLERANCE = 0.25
"""Allows for the TF32 arithmetic that GPUs use for FP32 graphs."""


def export_network(
    data: PreparedDataset, trained: TrainedModel, classes: list[ClassInfo], output_directory: Path
) -> Model:
    """Return the uncalibrated model.onnx, once it agrees with PyTorch. Nothing is written."""
    input_spec, training = trained.input_spec, data.get_labelled_subset(TRAIN)
    training_inputs = data.get_model_inputs(input_spec, training.rows)
    metadata = Metadata(
        classes=classes,
        good=None if data.good is None else classes[data.good].name,
        input=input_spec,
        picture=fit_quality_limits(training_inputs),
        frames=fit_frame_spec(data.dataset.paths, data.sizes, training_inputs),
        reference_tolerance=REFERENCE_TOLERANCE,
    )
    rows = training.rows[sample_evenly(training.label_counts, REFERENCE_COUNT, 0)]
    tile_lists = (
        list(split_into_tiles(model_input, input_spec))
        for model_input in data.get_model_inputs(input_spec, rows)
    )
    references = [tiles[len(tiles) // 2] for tiles in tile_lists]
    path = output_directory / MAIN_FILE
    model = graph.export_network(trained.network, metadata, references, path)

    rows = _sample_rows(data, scale_image_count(AGREEMENT_IMAGE_COUNT, input_spec))
    inputs, paths = data.get_model_inputs(input_spec, rows), data.dataset.select_rows(rows).paths
    max_difference = graph.verify_agreement(trained.network, model, inputs, paths)
    log.info(
        "%s agrees with PyTorch on %d images (%d held out): probabilities differ by %.1g at most.",
        *(MAIN_FILE, len(rows), (data.split[rows] == VALIDATION).sum(), max_difference),
    )
    return model


def gate_variants(data: PreparedDataset, calibrated: CalibratedModel) -> tuple[Model, ...]:
    """Return the FP16 variant if it passes the gate. `trainer export` makes the others."""
    model, manifest = calibrated.model, calibrated.manifest
    rows = _sample_rows(data, scale_image_count(GATE_IMAGE_COUNT, model.metadata.input))
    records = [manifest.images[row] for row in rows]
    sample = calibrated.calibration.sample if calibrated.calibration else None
    gate = Gate(
        model,
        data.get_model_inputs(model.metadata.input, rows).without_scaling(),
        [None] * len(rows),
        create_calibrator(sample, manifest.request),
        known_good=[record.trusted and record.label == model.metadata.good for record in records],
    )
    outcome = fp16_variant(gate)
    if outcome.objections:
        log.warning("%s is not written: %s.", FP16_FILE, "; ".join(outcome.objections))
    return () if outcome.objections else (outcome.model,)


def _sample_rows(data: PreparedDataset, count: int) -> Ints:
    """Return `count` random rows, those of the validation split before the training split."""
    rows = np.random.default_rng(0).permutation(len(data.split))
    return np.concatenate([rows[data.split[rows] == split] for split in (VALIDATION, TRAIN)])[
        :count
    ]
