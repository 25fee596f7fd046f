"""The stages of a curriculum: their steps, sampling distributions and learning-rate schedules."""

import math
from dataclasses import dataclass

import numpy as np

from calibration.stats.arrays import Floats, Ints, balance_classes, normalize_rows
from trainer.training.curriculum import Curriculum


@dataclass(frozen=True)
class Stage:
    start: int
    end: int
    rows: Ints
    cumulative_probabilities: Floats
    targets: Floats

    def draw_samples(self, count: int, rng: np.random.Generator) -> tuple[Ints, Floats]:
        """Return rows and targets. Stratified sampling keeps class fractions steady in a batch."""
        quantiles = rng.permutation((np.arange(count) + rng.random(count)) / count)
        indices = np.searchsorted(self.cumulative_probabilities[:-1], quantiles)
        return self.rows[indices], self.targets[indices]

    def get_rate_factor(self, step: int) -> float:
        """Warm-up and cosine decay restart in each stage, so that it can undo an earlier bias."""
        progress = (step - self.start) / (self.end - self.start)
        return min(1, 0.05 + 10 * progress) * (1 + math.cos(math.pi * progress)) / 2


def plan_stages(
    curriculum: Curriculum, step_count: int, class_weights: Floats | float = 1.0
) -> list[Stage]:
    """Give each stage steps in proportion to its images, and sample classes by `class_weights`."""
    members = [np.flatnonzero(curriculum.tiers <= tier) for tier in np.unique(curriculum.tiers)]
    ends = np.cumsum([len(rows) for rows in members])
    stages: list[Stage] = []
    for rows, end in zip(members, step_count * ends // ends[-1], strict=True):
        mass = balance_classes(curriculum.targets[rows]) * class_weights
        start, cumulative = stages[-1].end if stages else 0, normalize_rows(mass.sum(1)).cumsum()
        targets = normalize_rows(mass).astype(np.float32)
        stages.append(Stage(start, int(end), rows, cumulative, targets))
    return stages
