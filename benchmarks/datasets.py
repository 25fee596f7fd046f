"""The benchmarks' data sets, their splits, and the ways in which labels are corrupted."""

import csv
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.model_selection import StratifiedKFold, train_test_split

from calibration.stats.arrays import Floats, Ints, l2_normalize_rows
from edge_runtime.common.csv_tables import write_table
from edge_runtime.datasets.dataset import load_dataset
from trainer.labels.pca import fit_projection

ROOT = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("EDGE_INSPECT_DATA", ROOT.parent / "shared" / "data"))
WORK = ROOT / "benchmarks" / "work"
NEU_SHAPE = "--size", 123, "--blocks", 3
"""What `fit` chooses on NEU, for benchmarks that need not repeat the search."""


@dataclass(frozen=True)
class Benchmark:
    name: str
    paths: list[Path]
    classes: list[str]
    labels: Ints
    parts: Ints
    folds: list[tuple[Ints, Ints]]
    """Three pairs of training and test rows."""
    good: str | None

    def write(self, table: Path, rows: Ints, labels: Ints) -> Path:
        """Write some rows as a training table, with groups only where the data set has them."""
        grouped = len(np.unique(self.parts)) < len(self.parts)
        cells = [
            (str(self.paths[row]), self.classes[label], self.parts[row] if grouped else "")
            for row, label in zip(rows, labels, strict=True)
        ]
        table.parent.mkdir(parents=True, exist_ok=True)
        write_table(table, ("path", "label", "group"), cells)
        return table


def neu() -> Benchmark:
    return _load_class_directories("neu", ("patches_101", "patches_105"))


def load_x_sdd() -> Benchmark:
    return _load_class_directories("x-sdd")


def _load_class_directories(name: str, duplicate_stems: Sequence[str] = ()) -> Benchmark:
    """Split 70/30 with three seeds, keeping the identical `duplicate_stems` on one side."""
    dataset = load_dataset(DATA / name)
    labels, rows = dataset.label_counts.argmax(1), np.arange(len(dataset.paths))
    duplicates = np.flatnonzero([path.stem in duplicate_stems for path in dataset.paths])
    folds = []
    for seed in range(3):
        train, test = train_test_split(rows, test_size=0.3, stratify=labels, random_state=seed)
        if np.isin(duplicates, train).any():
            train, test = np.union1d(train, duplicates), np.setdiff1d(test, duplicates)
        folds.append((np.sort(train), np.sort(test)))
    return Benchmark(name, dataset.paths, dataset.classes, labels, rows, folds, None)


def load_ksdd2() -> Benchmark:
    """The official split, three times."""
    train, test = (load_dataset(DATA / f"ksdd2-{name}.csv") for name in ("train", "test"))
    labels = np.r_[train.label_counts, test.label_counts].argmax(1)
    rows, count = np.arange(len(labels)), len(train.paths)
    folds: list[tuple[Ints, Ints]] = [(rows[:count], rows[count:])] * 3
    return Benchmark("ksdd2", train.paths + test.paths, train.classes, labels, rows, folds, "good")


def tiles() -> Benchmark:
    with (DATA / "magnetic-tile.csv").open(newline="") as file:
        table = list(csv.DictReader(file))
    classes, labels = np.unique([row["label"] for row in table], return_inverse=True)
    parts, fold = (np.array([int(row[column]) for row in table]) for column in ("group", "fold"))
    folds = [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(3)]
    paths = [(DATA / row["path"]).resolve() for row in table]
    return Benchmark("tiles", paths, classes.tolist(), labels, parts, list(folds), "Free")


def elpv() -> Benchmark:
    import elpv_dataset

    directory = Path(elpv_dataset.__path__[0]).resolve() / "data"
    table = [line.split() for line in (directory / "labels.csv").read_text().splitlines()]
    labels, rows = np.array([round(3 * float(row[1])) for row in table]), np.arange(len(table))
    folds = list(StratifiedKFold(3, shuffle=True, random_state=0).split(rows, labels))
    return Benchmark(
        "elpv", [directory / r[0] for r in table], list("0123"), labels, rows, folds, "0"
    )


SETS = {"neu": neu, "x-sdd": load_x_sdd, "tiles": tiles, "elpv": elpv, "ksdd2": load_ksdd2}


def corrupt(labels: Ints, noise: str, seed: int) -> tuple[Ints, Floats]:
    """Return noisy labels and their transition matrix. `noise` is like `symmetric-50`.

    Exactly the stated fraction of the images gets a wrong label, independently of the image.
    """
    class_count, rng = int(labels.max()) + 1, np.random.default_rng(seed)
    kind, _, percent = noise.partition("-")
    rate, identity = int(percent or 0) / 100, np.eye(class_count)
    flips = np.roll(identity, 1, axis=1) if kind == "pair" else (1 - identity) / (class_count - 1)
    if kind == "dirichlet":
        flips[identity == 0] = rng.dirichlet(np.ones(class_count - 1), class_count).ravel()
    noisy = labels.copy()
    for row in rng.permutation(len(labels))[: round(rate * len(labels))]:
        noisy[row] = rng.choice(class_count, p=flips[labels[row]])
    return noisy, (1 - rate) * identity + rate * flips


def corrupt_hardest(labels: Ints, features: Floats, rate: float) -> Ints:
    """Flip the fraction `rate` of each class with the lowest margin to its nearest other class."""
    embeddings = fit_projection(features, 128)(features)
    is_member = np.eye(labels.max() + 1, dtype=bool)[labels]
    similarities = embeddings @ l2_normalize_rows(is_member.T @ embeddings).T
    others = np.where(is_member, -np.inf, similarities)
    margins, noisy = similarities[is_member] - others.max(1), labels.copy()
    for rows in map(np.flatnonzero, is_member.T):
        hardest = rows[np.argsort(margins[rows])[: round(rate * len(rows))]]
        noisy[hardest] = others[hardest].argmax(1)
    return noisy
