"""Distilling the main model into a mobile network."""

import math
from pathlib import Path

import msgspec
import numpy as np
from scipy.special import softmax

from calibration.quality_limits import fit_quality_limits
from calibration.stats.arrays import Ints
from edge_runtime.backends.onnx_runtime import OnnxRuntime
from edge_runtime.model.input_spec import InputSpec
from edge_runtime.model.model_file import FAST_FILE, Model
from export.graph import export_network
from trainer.data.prepared_dataset import Subset
from trainer.data.row_file import RowFile
from trainer.data.splits import sample_evenly
from trainer.families.classifier.recipe import train_network
from trainer.output.progress import track_progress
from trainer.settings import Settings
from trainer.training.backbone import Backbone
from trainer.training.curriculum import build_plain_curriculum
from trainer.training.devices import select_device
from trainer.training.feature_cache import FeatureCache

STRIDE = 32
TEMPERATURE = 2.0
"""Softer targets also carry the similarity between classes."""


def get_student_spec(teacher: InputSpec) -> InputSpec:
    """Nearly the teacher's resolution, which the defects were shown to need, in whole strides."""
    height, width = (max(2, math.floor(side / STRIDE)) * STRIDE for side in teacher.shape[:2])
    return msgspec.structs.replace(teacher, height=height, width=width)


def distil_model(
    teacher: Model,
    student: Backbone,
    tiles: dict[InputSpec, RowFile],
    rows: Ints,
    parts: Ints,
    settings: Settings,
    cache_directory: Path,
) -> Model:
    """Train on the teacher's probabilities for some `rows` of the tiles. No label is used."""
    backend, teacher_tiles = OnnxRuntime(teacher.content), tiles[teacher.metadata.input]
    batches = track_progress(rows[:, None], "Running the main model", len(rows))
    logits = np.concatenate([backend.run(teacher_tiles[row]).logits for row in batches])
    targets = softmax(logits / TEMPERATURE, axis=1)

    spec = get_student_spec(teacher.metadata.input)
    network = train_network(
        student,
        max(student.depths, key=student.depths.__getitem__),
        tiles[spec],
        Subset(rows, targets, parts),
        None,
        build_plain_curriculum(targets),
        settings,
        FeatureCache(cache_directory, select_device(settings.device)),
        "Distilling",
        is_student=True,
    ).network
    for weight in network.head.parameters():
        weight.mul_(TEMPERATURE)
    limits = fit_quality_limits(tiles[spec][row][0] for row in rows[:, None])
    changes = {"input": spec, "picture": limits, "parent": teacher.digest}
    metadata = msgspec.structs.replace(teacher.metadata, **changes)
    references = tiles[spec][rows[sample_evenly(targets, len(metadata.references), 0)]]
    return export_network(network, metadata, list(references), teacher.path.with_name(FAST_FILE))
