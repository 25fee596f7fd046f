"""From a backbone and a curriculum to a trained network: which layers train, and for how long."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from calibration.stats.arrays import Floats, Ints
from trainer.data.prepared_dataset import Subset
from trainer.data.row_file import RowFile, compute_cache_key
from trainer.data.splits import sample_evenly
from trainer.families.classifier.learner import HeldOutSet, InputLoader, Schedule, train_classifier
from trainer.families.classifier.network import Head, Network
from trainer.families.classifier.novelty import MEMORY_SIZE, Novelty
from trainer.labels.probe import fit_probe
from trainer.settings import Settings
from trainer.training.augment import augment_batch
from trainer.training.backbone import Backbone, slice_layers, unfreeze_top
from trainer.training.checkpoint import TrainingState
from trainer.training.curriculum import Curriculum
from trainer.training.feature_cache import FeatureCache
from trainer.training.losses import TotalVariationLoss

RECIPES = {  # Epochs, minimum number of steps, peak learning rate.
    "top": (4, 60, 1e-4),
    "all": (12, 200, 5e-5),
    "student": (20, 300, 1e-3),
    "scratch": (36, 300, 1e-2),
}
HEAD_STEPS = 300
TRANSITION_STEPS = 2000
"""A learned transition matrix converges slowly, and steps on cached features are cheap."""
MAX_RESIDENT_BYTES = 2**31


@dataclass(frozen=True)
class TrainedNetwork:
    network: Network
    history: TrainingState
    cache_key: str
    """Identifies the weights in the feature cache."""


def train_head(
    features: Floats, parts: Ints, curriculum: Curriculum, settings: Settings, device: torch.device
) -> Head:
    """Solve for a head on frozen `features`, then train it through the stages."""
    tiers = curriculum.tiers
    mask = tiers == tiers.min() if curriculum.starts_from_first_tier else ...
    probe = fit_probe(features[mask], curriculum.targets[mask], parts[mask], settings.seed)
    head, table = Head.from_probe(probe), torch.from_numpy(features).to(device)
    learns_transition = isinstance(curriculum.loss_function, TotalVariationLoss)
    steps = TRANSITION_STEPS if learns_transition else HEAD_STEPS
    schedule = Schedule(steps=steps, batch_size=256, learning_rate=0, seed=settings.seed)
    title = "Training the head"
    train_classifier(
        nn.Identity(), head, lambda rows: table[rows], curriculum, schedule, device, title=title
    )
    return head


def train_network(
    backbone: Backbone,
    blocks: int | None,
    tiles: RowFile,
    training: Subset,
    validation: Subset | None,
    curriculum: Curriculum,
    settings: Settings,
    cache: FeatureCache,
    title: str = "Training",
    is_student: bool = False,
) -> TrainedNetwork:
    trunk, device = backbone.copy_trunk(blocks), cache.device
    recipe: str = settings.layers or ("top" if device.type == "cpu" else "all")
    recipe = "scratch" if not backbone.pretrained else "student" if is_student else recipe
    epochs, min_steps, peak_rate = RECIPES[recipe]
    schedule = Schedule(
        steps=settings.steps or max(min_steps, epochs * len(training.rows) // settings.batch_size),
        batch_size=settings.batch_size,
        learning_rate=settings.learning_rate or peak_rate,
        seed=settings.seed,
        fine_tune=backbone.pretrained and not is_student,
        sgd=not backbone.pretrained,
    )
    key = compute_cache_key(
        *(backbone.digest, blocks, tiles.shape, training.rows),
        *(validation and validation.label_counts, curriculum.targets, curriculum.tiers),
        *(settings.method, schedule, recipe, settings.flips),
    )

    frozen_depth = unfreeze_top(trunk) if recipe == "top" else 0
    if recipe != "top":
        trunk.requires_grad_()
    frozen_depth = frozen_depth if frozen_depth > 1 else 0  # Normalization alone is not cached.

    def create_loader(rows: Ints) -> InputLoader:
        if not frozen_depth:
            return _create_tile_loader(tiles, rows, device)
        maps = cache.get_feature_maps(trunk, backbone.digest, tiles, rows, frozen_depth)
        return lambda batch: torch.from_numpy(maps[batch]).to(device).float().permute(0, 3, 1, 2)

    load_inputs, top_layers = create_loader(training.rows), slice_layers(trunk, frozen_depth)
    indices = np.arange(len(training.rows) if schedule.fine_tune else 1)
    features = cache.compute_pooled_features(top_layers, load_inputs, indices, tiles)
    torch.manual_seed(settings.seed)
    head = Head(features.shape[1], curriculum.targets.shape[1])
    if schedule.fine_tune:
        # With a fitted head, the first gradients are too small to damage the pretrained layers.
        head = train_head(features, training.parts, curriculum, settings, device)
    held_out = None
    if validation:
        load_held_out = create_loader(validation.rows)
        held_out = HeldOutSet(load_held_out, validation.label_counts, validation.parts)
    history = train_classifier(
        top_layers,
        head,
        load_inputs
        if frozen_depth
        else lambda rows: augment_batch(load_inputs(rows), settings.flips),
        curriculum,
        schedule,
        device,
        held_out,
        cache.directory / f"{key}.safetensors",
        title,
    )
    sample = sample_evenly(curriculum.targets, MEMORY_SIZE, settings.seed)
    # Later Inception blocks respond to objects, and miss new surface textures.
    depths = [depth for depth in sorted(backbone.depths.values())[:2] if depth <= len(trunk)]
    if depths == [len(trunk)]:
        features = cache.compute_pooled_features(top_layers, load_inputs, sample, tiles)
    else:
        rows = training.rows[sample]
        features = np.hstack(cache.get_pooled_features(trunk, key, tiles, rows, depths))
    novelty = Novelty(features, curriculum.targets[sample].argmax(1))
    network = Network(trunk, head, novelty, depths).cpu().eval().requires_grad_(False)
    return TrainedNetwork(network, history, key)


def _create_tile_loader(tiles: RowFile, rows: Ints, device: torch.device) -> InputLoader:
    def read_tiles(batch: Ints) -> Tensor:
        return torch.from_numpy(tiles[rows[batch]]).to(device)

    if device.type == "cpu" or len(rows) * math.prod(tiles.shape) > MAX_RESIDENT_BYTES:
        return read_tiles
    resident = read_tiles(np.arange(len(rows)))
    return lambda batch: resident[batch]
