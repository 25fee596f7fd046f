"""The dense family: segmentation heads on frozen features, fused with the anomaly distance."""

import logging
from dataclasses import dataclass

import msgspec
import numpy as np
import torch

from calibration.sample import OutOfFoldOutputs
from calibration.stats.arrays import Floats
from edge_runtime.inspection.verdicts import is_empty_class
from edge_runtime.model.input_spec import InputSpec
from trainer.data.prepared_dataset import PreparedDataset
from trainer.families.base import Candidate, TrainedModel
from trainer.families.comparison import is_accurate, is_better
from trainer.families.dense.fusion import DenseScorer, Fusion, fit_fusion, fit_offsets, fuse_maps
from trainer.families.dense.mining import Task, TrainedHeads, train_with_mining
from trainer.labels.audit import Audit
from trainer.output.progress import track_progress
from trainer.settings import Settings
from trainer.tiled import preparation
from trainer.tiled.geometry import describe_tiling, list_scales
from trainer.tiled.memory_bank import create_convolution, fit_memory_bank, pool_distances
from trainer.tiled.network import TiledNetwork
from trainer.tiled.tail import estimate_tail_scale
from trainer.training.checkpoint import TrainingState
from trainer.training.feature_cache import FeatureCache

log = logging.getLogger(__name__)

MAX_PIXEL_COUNT = 1280 * 1024
"""Of the first scale that is tried."""
MIN_DEFECT_PART_COUNT = 3


@dataclass(frozen=True, kw_only=True)
class DenseCandidate(Candidate):
    """The heads that were cross-validated are the model: their mean is exported."""

    audit: Audit
    network: TiledNetwork
    input_spec: InputSpec
    novelty: Floats
    history: TrainingState
    transition: Floats


class DenseFamily:
    def __init__(self, settings: Settings, cache: FeatureCache) -> None:
        self._settings, self._device = settings, cache.device

    def find_unmet_requirement(self, data: PreparedDataset) -> str | None:
        if reason := preparation.find_unmet_requirement(data, self._settings):
            return reason
        if (count := preparation.count_defective_parts(data)) < MIN_DEFECT_PART_COUNT:
            return (
                f"A dense model needs {MIN_DEFECT_PART_COUNT} defective parts to train on; got "
                f"{count}. Add parts, or give --evidence anomaly."
            )
        return None

    def cross_validate(self, data: PreparedDataset) -> DenseCandidate:
        """Try finer scales until one is accurate. A finer one must be better to be kept."""
        coarsest, *finer = list_scales(data.sizes, MAX_PIXEL_COUNT)
        best = self._cross_validate_scale(data, coarsest)
        for scale in finer:
            if is_accurate(best, best.audit.targets[best.rows]):
                break
            if is_better(data, candidate := self._cross_validate_scale(data, scale), best):
                best = candidate
        return best

    def train_model(self, data: PreparedDataset, candidate: DenseCandidate) -> TrainedModel:
        return TrainedModel(
            network=candidate.network,
            input_spec=candidate.input_spec,
            backbone_name=self._settings.get_backbone_name(preparation.DEFAULT_BACKBONE),
            description=f"dense model {describe_tiling(candidate.input_spec)}",
            audit=candidate.audit,
            history=candidate.history,
            transition=candidate.transition,
            out_of_fold=OutOfFoldOutputs(candidate.rows, candidate.logits, candidate.novelty),
        )

    def _cross_validate_scale(self, data: PreparedDataset, scale: float) -> DenseCandidate:
        log.info("Training a dense model at %g%% of the resolution.", 100 * scale)
        settings, classes, good = self._settings, data.dataset.classes, data.good or 0
        store = preparation.create_store(data, settings, scale, self._device)
        folds = preparation.assign_training_folds(data, settings.seed)
        rows, all_rows = np.flatnonzero(folds >= 0), np.arange(len(folds))
        good_rows = rows[data.given_labels[rows] == good]
        bank = fit_memory_bank(store, good_rows, all_rows, folds, settings.seed)
        task = Task(data, store, bank, folds)
        trained = train_with_mining(task, settings)

        is_good = trained.targets.argmax(1) == good
        distances = np.array([pool_distances(bank.distance_maps[row]) for row in rows.tolist()])
        part_count = preparation.count_defective_parts(data)
        fusion = fit_fusion(trained.scores, distances, ~is_good, part_count, task.unknown_label)
        logits, novelty = _score_images(task, trained, fusion)
        gain, offsets = fit_offsets(logits[rows], trained.targets, good, task.unknown_label < 0)
        logits = logits * gain + offsets
        log.info("The heads have a weight of %.2f against the anomaly distance.", fusion.weight)

        has_outlines = trained.has_masks and fusion.weight >= 0.5
        # Without outlines to preserve, the offsets move zero evidence to the decision level.
        bias = np.zeros(len(classes)) if has_outlines else offsets
        weights = gain * np.delete(np.eye(len(classes)), good, 1)
        projection = create_convolution(torch.tensor(weights).float(), torch.tensor(bias).float())
        scorer = DenseScorer(trained.heads, bank.bank, fusion, projection)
        is_defect_class = [i != good and not is_empty_class(name) for i, name in enumerate(classes)]
        good_logits, good_novelty = logits[rows[is_good]], novelty[rows[is_good]]
        tiling = store.input_spec.tiling and msgspec.structs.replace(
            store.input_spec.tiling,
            growth=estimate_tail_scale(good_logits[:, is_defect_class].max(1)),
            offsets=tuple((offsets - bias).tolist()),
            novelty_growth=estimate_tail_scale(good_novelty),
            has_outlines=has_outlines,
        )
        return DenseCandidate(
            rows=rows,
            logits=logits[rows],
            audit=data.audit_predictions(logits, all_rows),
            network=TiledNetwork(store.trunk, scorer, tuple((offsets - bias).tolist())),
            input_spec=msgspec.structs.replace(store.input_spec, tiling=tiling),
            novelty=novelty[rows],
            history=trained.history,
            transition=data.audit_predictions(logits[rows], rows).transition,
        )


def _score_images(task: Task, trained: TrainedHeads, fusion: Fusion) -> tuple[Floats, Floats]:
    """Return the pooled evidence (N, K) and the novelty (N,) of every image, out of fold."""
    logits, novelties, row_count = [], [], len(task.folds)
    for row in track_progress(range(row_count), "Scoring images out of fold", row_count):
        outputs = trained.heads.compute_map(task.store, row, int(task.folds[row]))
        maps = (torch.from_numpy(array)[None] for array in (outputs, task.bank.distance_maps[row]))
        evidence, novelty = fuse_maps(next(maps), next(maps), fusion)
        logits.append(task.pool_evidence(evidence[0].numpy(), row))
        novelties.append(float(novelty.max()))
    return np.array(logits), np.array(novelties)
