"""The default method beside `plain` and cleanlab, under each kind of label noise.

    python -m benchmarks.noisy_labels [--data x-sdd neu] [--noise pair-40] [--all-methods]
    python -m benchmarks.noisy_labels --per-class 30 [--unlabelled]

A run is the classifier family up to the trained head, on cached features at one input size: the
same split, audit, choice of depth, curriculum and loop. benchmarks.whole_fit adds the rest.
"""

import argparse
import warnings
from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from cleanlab.classification import CleanLearning
from sklearn.linear_model import LogisticRegression

from benchmarks.datasets import SETS, WORK, Benchmark, corrupt, corrupt_hardest
from benchmarks.figures import Answers, markdown, paired_interval
from calibration.stats.arrays import Floats, Ints
from edge_runtime.datasets.dataset import load_dataset
from edge_runtime.model.input_spec import InputSpec
from trainer.data.input_sizes import SizePolicy
from trainer.data.prepared_dataset import prepare_dataset
from trainer.data.splits import TRAIN, sample_evenly, split_parts
from trainer.families.classifier.auditor import get_auditor_features
from trainer.families.classifier.family import AUDIT_BLOCKS, MAX_PROBE_IMAGES
from trainer.families.classifier.recipe import train_head
from trainer.families.classifier.size_search import NetworkConfig, choose_config
from trainer.labels.audit import audit_labels
from trainer.labels.pca import fit_projection
from trainer.settings import INCEPTION, PRETRAINED, Settings
from trainer.training import curriculum as curricula
from trainer.training.backbone import load_backbone
from trainer.training.devices import select_device
from trainer.training.feature_cache import FeatureCache

NOISES = "clean", "symmetric-20", "symmetric-50", "pair-40", "instance-20"
CLEANLAB_STRENGTHS = 1e-3, 1e-2, 1e-1
SIDE = 139
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Features:
    by_depth: dict[int | None, Floats]
    auditor: Floats
    """All that the audit sees: Inception's and DINOv2's features."""


def get_features(data: Benchmark) -> Features:
    settings, rows = Settings(good=data.good), np.arange(len(data.paths))
    dataset = load_dataset(data.write(WORK / f"{data.name}.csv", rows, data.labels))
    tiles = prepare_dataset(dataset, SizePolicy(SIDE), settings, WORK / "features").largest_tiles
    backbone = load_backbone(INCEPTION, PRETRAINED, 0)
    cache = FeatureCache(tiles.path.parent, select_device(None))
    depths = {n: depth for n, depth in backbone.depths.items() if (n or 0) <= AUDIT_BLOCKS}
    pooled = cache.get_pooled_features(
        backbone.layers, backbone.digest, tiles, rows, list(depths.values())
    )
    auditor = np.hstack([*pooled, get_auditor_features(tiles, settings, cache)])
    order = [dataset.paths.index(path) for path in data.paths]
    by_depth = {blocks: values[order] for blocks, values in zip(depths, pooled, strict=True)}
    return Features(by_depth, auditor[order])


def draw_labels(
    data: Benchmark, features: Features, noise: str, seed: int, options: argparse.Namespace
) -> tuple[Ints, Ints]:
    """Return the training rows of a fold, and their noisy labels: -1 where there is none."""
    rows = data.folds[seed][0]
    labels = data.labels[rows]
    if noise.startswith("instance"):
        rate = int(noise.partition("-")[2]) / 100
        noisy = corrupt_hardest(labels, features.by_depth[AUDIT_BLOCKS][rows], rate)
    else:
        noisy = corrupt(labels, noise, seed)[0]
    if options.per_class:
        order = np.random.default_rng(seed).permutation(len(rows))
        for label in np.unique(labels):
            noisy[order[labels[order] == label][options.per_class :]] = -1
    is_used = (noisy >= 0) | options.unlabelled
    return rows[is_used], noisy[is_used]


def predict_with_heads(
    data: Benchmark, features: Features, rows: Ints, labels: Ints, seed: int, all_methods: bool
) -> tuple[dict[str, Ints], Floats]:
    """Return each method's test predictions, and the features of the chosen depth."""
    is_training = split_parts(data.parts[rows], labels, [""] * len(rows), seed) == TRAIN
    rows, labels = rows[is_training], labels[is_training]
    counts, good = to_counts(data, labels), get_good_index(data)
    audit = audit_labels(features.auditor[rows], counts, data.parts[rows], good, seed=seed)
    sample = sample_evenly(audit.targets, MAX_PROBE_IMAGES, seed)
    config, _ = choose_config(
        [NetworkConfig(InputSpec(SIDE, SIDE, 3), blocks) for blocks in features.by_depth],
        lambda config: features.by_depth[config.blocks][rows[sample]],
        features.auditor[rows[sample]],
        audit.targets[sample],
        data.parts[rows[sample]],
        seed,
    )
    table, labelled, counts = (
        features.by_depth[config.blocks],
        rows[labels >= 0],
        counts[labels >= 0],
    )
    plans = {}
    for name, tier_count in [("progressive", 3), ("one stage", 1)][: 1 + all_methods]:
        curriculum = curricula.build_progressive_curriculum(audit, tier_count)
        curriculum, indices = curricula.add_pseudo_labels(curriculum, audit, good)
        plans[name] = curriculum, np.r_[labelled, rows[indices]]
    plans["plain"] = curricula.build_plain_curriculum(counts), labelled
    if all_methods:
        plans["density-peaks"] = (
            curricula.build_density_curriculum(counts, table[labelled], 3),
            labelled,
        )
        plans["total-variation"] = curricula.build_total_variation_curriculum(counts), labelled
    predictions = {}
    for name, (curriculum, used) in plans.items():
        head = train_head(table[used], data.parts[used], curriculum, Settings(seed=seed), CPU)
        predictions[name] = head(torch.from_numpy(table[data.folds[seed][1]])).argmax(1).numpy()
    return predictions, table


def predict_with_cleanlab(
    features: Floats, rows: Ints, labels: Ints, test: Ints, seed: int
) -> Ints:
    """Return predictions (strengths, N). Cleanlab holds no training image out."""
    projection, predictions = fit_projection(features[rows]), []
    for strength in CLEANLAB_STRENGTHS:
        head = LogisticRegression(C=strength, class_weight="balanced")
        learner = CleanLearning(head, seed=seed, find_label_issues_kwargs={"n_jobs": 1})
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            learner.fit(projection(features[rows]), labels)
        predictions.append(learner.predict(projection(features[test])))
    return np.stack(predictions)


def to_counts(data: Benchmark, labels: Ints) -> Floats:
    return np.eye(len(data.classes))[labels] * (labels >= 0)[:, None]


def get_good_index(data: Benchmark) -> int | None:
    return None if data.good is None else data.classes.index(data.good)


def run_case(
    data: Benchmark, features: Features, noise: str, options: argparse.Namespace
) -> dict[str, str]:
    """Return one row of the table, pooled over the three folds."""
    runs: dict[str, list[Ints]] = defaultdict(list)
    flagged_count = wrong_count = hit_count = 0
    for seed, (_, test) in enumerate(data.folds):
        rows, labels = draw_labels(data, features, noise, seed, options)
        heads, table = predict_with_heads(data, features, rows, labels, seed, options.all_methods)
        for name, predictions in heads.items():
            runs[name].append(predictions[None])
        rows, labels = rows[labels >= 0], labels[labels >= 0]
        for name, values in (("cleanlab", table), ("cleanlab, auditor", features.auditor)):
            runs[name].append(predict_with_cleanlab(values, rows, labels, test, seed))
        counts, good = to_counts(data, labels), get_good_index(data)
        audit = audit_labels(features.auditor[rows], counts, data.parts[rows], good, seed=seed)
        is_flagged, is_wrong = audit.predicted_labels != labels, data.labels[rows] != labels
        flagged_count, wrong_count = flagged_count + is_flagged.sum(), wrong_count + is_wrong.sum()
        hit_count += (is_flagged & is_wrong).sum()

    tests = np.concatenate([test for _, test in data.folds])
    truth = Answers(data.labels[tests], data.parts[tests], balanced=data.name != "neu")
    # Cleanlab's regularization is chosen on the test images, which can only favour it.
    best = {name: max(np.hstack(folds), key=truth.score) for name, folds in runs.items()}
    return {
        "Data": f"{data.name}, {noise}",
        **{name: f"{truth.score(predictions):.1f}" for name, predictions in best.items()},
        "Gain on cleanlab": paired_interval(truth, best["progressive"], best["cleanlab"]),
        "Precision": f"{hit_count / flagged_count:.1%}" if flagged_count else "–",
        "Recall": f"{hit_count / wrong_count:.1%}" if wrong_count else "–",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", choices=SETS, nargs="+", default=list(SETS))
    parser.add_argument("--noise", nargs="+", default=NOISES)
    parser.add_argument("--per-class", type=int, help="the number of labelled images in a class")
    parser.add_argument("--unlabelled", action="store_true", help="use the others, unlabelled")
    parser.add_argument("--all-methods", action="store_true", help="add --tiers 1 and the papers")
    options = parser.parse_args()
    for name in options.data:
        data = SETS[name]()
        features = get_features(data)
        rows = [run_case(data, features, noise, options) for noise in options.noise]
        print(markdown(list(rows[0]), [list(row.values()) for row in rows]), flush=True)


if __name__ == "__main__":
    main()
