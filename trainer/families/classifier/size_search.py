"""Choosing the smallest input and the fewest Inception blocks that keep the accuracy."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import msgspec
import numpy as np

from calibration.stats.arrays import (
    Floats,
    Ints,
    balance_classes,
    compute_paired_gain,
    normalize_rows,
    sum_by_part,
)
from edge_runtime.model.input_spec import InputSpec
from trainer.data.input_sizes import MAX_SIDE
from trainer.labels.probe import fit_probe

COST_PER_PIXEL = {3: 1.0, 5: 1.35, 8: 2.0, 11: 2.5, None: 1.0}
"""By the number of Inception blocks, relative to three."""
MARGIN = 0.01
"""The loss of balanced accuracy that must be ruled out, at 95% confidence, before shrinking."""
ONE_SIDED_Z = 1.645
UPSAMPLED_SIDES = (203, 299)
MAX_AUDITOR_GAP = 0.02
"""Small images are upsampled while the auditor's balanced accuracy is higher by more than this."""


@dataclass(frozen=True)
class NetworkConfig:
    input_spec: InputSpec
    blocks: int | None

    def estimate_cost(self) -> float:
        return self.input_spec.height * self.input_spec.width * COST_PER_PIXEL[self.blocks]

    def __str__(self) -> str:
        blocks = f"{self.blocks} of 11 Inception blocks at " if self.blocks else ""
        return f"{blocks}{self.input_spec.width}×{self.input_spec.height} px"


def choose_config(
    configs: Sequence[NetworkConfig],
    get_features: Callable[[NetworkConfig], Floats],
    auditor_features: Floats,
    targets: Floats,
    parts: Ints,
    seed: int,
    may_upsample: bool = False,
) -> tuple[NetworkConfig, str]:
    """Return the cheapest configuration that is shown to be as accurate as the best, and why.

    Each is scored by a linear probe on its frozen features, out of fold, against `targets`.
    """
    ordered, mass = sorted(configs, key=NetworkConfig.estimate_cost), balance_classes(targets)
    weights, spec = mass.sum(1), ordered[-1].input_spec
    # Equal scores on a few parts are no evidence, so allow for one more misclassified part.
    slack = float(sum_by_part(weights, parts).max())

    @cache
    def score_images(config: NetworkConfig | None) -> Floats:
        features = get_features(config) if config else auditor_features
        predicted = fit_probe(features, targets, parts, seed).out_of_fold.argmax(1)
        return np.take_along_axis(normalize_rows(mass), predicted[:, None], 1).ravel()

    def compute_accuracy(config: NetworkConfig | None) -> float:
        return float(weights @ score_images(config))

    def is_non_inferior(config: NetworkConfig) -> bool:
        gain, error = compute_paired_gain(score_images(config) - score_images(best), weights, parts)
        return config == best or gain - ONE_SIDED_Z * math.hypot(error, slack) >= -MARGIN

    # The deepest is not assumed to be the best: the last blocks often describe surfaces worse.
    full_size = [config for config in ordered if config.input_spec == spec]
    best = max(full_size, key=compute_accuracy)
    for larger_spec in _list_upsampled_specs(spec) if may_upsample else ():
        if compute_accuracy(None) - compute_accuracy(best) <= MAX_AUDITOR_GAP:
            break
        larger = [replace(config, input_spec=larger_spec) for config in full_size]
        challenger = max(larger, key=compute_accuracy)
        if compute_accuracy(challenger) < compute_accuracy(best) + MARGIN:
            break
        best, ordered = challenger, larger
    # With too few parts, not even a perfect score would be significant.
    if 1 - compute_accuracy(best) - ONE_SIDED_Z * slack >= -MARGIN:
        best = next(filter(is_non_inferior, ordered))
    accuracy, reference = compute_accuracy(best), compute_accuracy(None)
    return best, f"a linear probe scores {accuracy:.1%} on it, and {reference:.1%} on the auditor"


def _list_upsampled_specs(spec: InputSpec) -> list[InputSpec]:
    scales = (side / math.sqrt(spec.height * spec.width) for side in UPSAMPLED_SIDES)
    return [
        msgspec.structs.replace(spec, height=round(spec.height * s), width=round(spec.width * s))
        for s in scales
        if s > 1.25 and s * max(spec.height, spec.width) <= MAX_SIDE
    ]
