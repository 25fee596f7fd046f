"""Whether escape bounds hold, and whether an unknown defect goes to review.

python -m benchmarks.verdicts escapes
python -m benchmarks.verdicts unseen
"""

import sys
from collections.abc import Sequence

import numpy as np

from benchmarks.commands import measure, run_station
from benchmarks.datasets import NEU_SHAPE, SETS, WORK
from benchmarks.figures import markdown
from calibration.error_rates import build_ground_truth, count_errors
from calibration.metadata_fitting import fit_metadata
from calibration.observations import decide_verdicts
from calibration.request import Request
from calibration.sample import Sample
from calibration.stats.arrays import Ints
from edge_runtime.inspection.inspector import open_inspector
from edge_runtime.inspection.verdicts import Observation
from edge_runtime.model.model_file import Metadata

RESAMPLE_COUNT = 300


def measure_bound_coverage(name: str, max_escape: float) -> list[object]:
    """Fit on the first fold, and treat its test parts as the line."""
    data = SETS[name]()
    train, test = data.folds[0]
    table = data.write(WORK / f"bound_{name}.csv", train, data.labels[train])
    measure("trainer", "fit", table, "--out", table.with_suffix(""), "--good", data.good)
    inspector = open_inspector(table.with_suffix(""), "cpu")
    observations = list(inspector.observe_files(data.paths[row] for row in test))
    labels = [data.classes[label] for label in data.labels[test]]
    metadata, parts = inspector.model.metadata, data.parts[test]
    return [name, *resample_calibration(metadata, observations, labels, parts, max_escape)]


def resample_calibration(
    metadata: Metadata,
    observations: Sequence[Observation],
    labels: Sequence[str],
    parts: Ints,
    max_escape: float,
) -> list[object]:
    """Calibrate on three times as many parts, drawn with replacement; count errors on all."""
    truth = build_ground_truth(labels, parts, metadata)
    rows_by_part = [np.flatnonzero(parts == part).tolist() for part in np.unique(parts)]
    random, request, rates = np.random.default_rng(0), Request(max_escape, verified=True), []
    for _ in range(RESAMPLE_COUNT):
        drawn = [rows_by_part[i] for i in random.choice(len(rows_by_part), 3 * len(rows_by_part))]
        rows = [row for part_rows in drawn for row in part_rows]
        drawn_parts = np.repeat(range(len(drawn)), list(map(len, drawn)))
        sample = Sample([], [labels[row] for row in rows], drawn_parts)
        fitted, _ = fit_metadata(metadata, [observations[row] for row in rows], sample, request)
        counts = count_errors(decide_verdicts(observations, fitted)[0].tolist(), truth)
        escape_rate = counts.escapes / counts.defective_parts
        false_reject_rate = counts.false_reject_count / counts.good_parts
        rates.append([escape_rate <= max_escape, escape_rate, false_reject_rate])
    fractions = max_escape, *np.mean(rates, axis=0)
    return [counts.defective_parts, *(f"{fraction:.1%}" for fraction in fractions)]


def measure_unseen_classes() -> list[list[object]]:
    """Run `trainer fit` without each class in turn, then `edge-infer` on all test images."""
    data, review_rates = SETS["neu"](), {}
    train, test = data.folds[0]
    for label, name in enumerate(data.classes):
        rows = train[data.labels[train] != label]
        table = data.write(WORK / f"without_{name}.csv", rows, data.labels[rows])
        measure("trainer", "fit", table, "--out", table.with_suffix(""), *NEU_SHAPE)
        results = run_station(table.with_suffix(""), [data.paths[row] for row in test])[0]
        is_reviewed = np.array([result["verdict"] == "review" for result in results])
        is_unseen = data.labels[test] == label
        review_rates[name] = is_reviewed[is_unseen].mean(), is_reviewed[~is_unseen].mean()
    review_rates["mean"] = np.mean(list(review_rates.values()), axis=0)
    return [[name, *(f"{rate:.1%}" for rate in rates)] for name, rates in review_rates.items()]


if __name__ == "__main__":
    jobs = sys.argv[1:] or ["escapes", "unseen"]
    if "escapes" in jobs:
        header = "", "Defective parts", "Requested", "Bound held", "Escapes", "False rejects"
        results = [measure_bound_coverage("tiles", 0.2), measure_bound_coverage("elpv", 0.05)]
        print(markdown(header, results))
    if "unseen" in jobs:
        header_cells = "Left out", "It goes to review", "Known images do"
        print(markdown(header_cells, measure_unseen_classes()))
