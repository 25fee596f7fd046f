"""The fraction of a class that was left out of training which the novelty detects.

    python -m benchmarks.unseen_classes [x-sdd] [neu]

Runs on cached features; `benchmarks.whole_fit --unseen` measures the same through the station.
"""

import sys

import numpy as np
import torch

from benchmarks.datasets import SETS, Benchmark
from benchmarks.figures import markdown
from benchmarks.noisy_labels import Features, get_features
from calibration.stats.arrays import Flags, Floats
from trainer.data.splits import TRAIN, split_parts
from trainer.families.classifier.novelty import Novelty

FALSE_ALARM_RATE = 0.04


def compute_detection_rate(novelty: Floats, is_unseen: Flags) -> float:
    limit = np.quantile(novelty[~is_unseen], 1 - FALSE_ALARM_RATE)
    return float(np.mean(novelty[is_unseen] > limit))


def measure_class(data: Benchmark, features: Features, label: int) -> float:
    table, rates = np.hstack(list(features.by_depth.values())[:2]), []
    for seed, (train, test) in enumerate(data.folds):
        rows = train[data.labels[train] != label]
        rows = rows[
            split_parts(data.parts[rows], data.labels[rows], [""] * len(rows), seed) == TRAIN
        ]
        novelty = Novelty(table[rows], data.labels[rows])(torch.from_numpy(table[test]))
        rates.append(compute_detection_rate(novelty.numpy(), data.labels[test] == label))
    return float(np.mean(rates))


def main() -> None:
    for name in sys.argv[1:] or ["x-sdd"]:
        data = SETS[name]()
        features = get_features(data)
        rates = [measure_class(data, features, label) for label in range(len(data.classes))]
        print(markdown([*data.classes, "Mean"], [[f"{r:.1%}" for r in (*rates, np.mean(rates))]]))


if __name__ == "__main__":
    main()
