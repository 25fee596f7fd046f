"""`trainer audit`: which labels are probably wrong."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from edge_runtime.errors import UserError
from edge_runtime.model.model_file import MAIN_FILE
from trainer.data.classes import check_classes
from trainer.data.loading import load_training_data
from trainer.data.prepared_dataset import prepare_dataset
from trainer.data.splits import TRAIN
from trainer.families.selection import select_family
from trainer.output.workspace import check_output, open_cache_directory, stage_output
from trainer.report.page import REPORT_FILE, write_report
from trainer.report.suspects import SUSPECTS_FILE, Review, review_labels, write_suspects
from trainer.settings import RANDOM, Settings
from trainer.training.backbone import get_size_policy
from trainer.training.devices import select_device
from trainer.training.feature_cache import FeatureCache

log = logging.getLogger(__name__)


def audit(data: Path | str, out: Path | str = "audit", settings: Settings | None = None) -> Review:
    """Write suspects.csv and report.html into `out`, with the family that `fit` would select."""
    output_directory, settings = Path(out), settings or Settings()
    if settings.weights == RANDOM:
        raise UserError("An audit needs pretrained weights. `trainer fit` can audit without them.")
    if (output_directory / MAIN_FILE).exists():
        raise UserError(f"--out {out} holds a model and its report. Give another directory.")
    check_output(output_directory, [REPORT_FILE, SUSPECTS_FILE])
    dataset = load_training_data(Path(data), settings, output_directory)
    check_classes(dataset, settings.good)
    size_policy, device = get_size_policy(settings), select_device(settings.device)

    with open_cache_directory(output_directory, settings.work) as work:
        prepared = prepare_dataset(dataset, size_policy, settings, work)
        # No model is deployed, so no part has to be held out.
        prepared = replace(prepared, split=np.full_like(prepared.split, TRAIN))
        cache = FeatureCache(prepared.largest_tiles.path.parent, device)
        selection = select_family(prepared, settings, cache)
        prepared, candidate = selection.data, selection.candidate
        result = candidate.audit or selection.family.train_model(prepared, candidate).audit
        review = review_labels(prepared, result, settings.tiers)
        with stage_output(output_directory) as staging:
            write_suspects(staging / SUSPECTS_FILE, prepared, review)
            write_report(staging / REPORT_FILE, prepared, review)
    log.info("%s Open %s to check the labels.", review.summary(), output_directory / REPORT_FILE)
    return review
