"""Anomaly and dense models, each through a whole `trainer fit` and the station.

python -m benchmarks.small_defects CASE...   cases, or prefixes of them; all if none is given
python -m benchmarks.small_defects mosaics   12-megapixel mosaics of magnetic tiles
python -m benchmarks.small_defects shifts-screw shifts-ksdd2   verdicts changed by a shift

Models and results stay in benchmarks/work/small_defects. Delete a case's directory to rerun it.
"""

import csv
import json
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from sklearn.metrics import average_precision_score, balanced_accuracy_score, roc_auc_score

from benchmarks.commands import measure, run_station
from benchmarks.datasets import DATA, WORK
from benchmarks.figures import markdown
from edge_runtime import open_inspector, read_image
from edge_runtime.common.csv_tables import write_table
from edge_runtime.common.images import Image

COLUMNS = "path", "label", "group", "mask"
Row = dict[str, str]
GAP = 32
"""Pixels between the parts of a mosaic."""
BELT_NOISE = 3
"""The belt is black, apart from sensor noise."""
FRAME_COUNT = 10
SHIFTED_IMAGE_COUNT = 300


@dataclass(frozen=True)
class Case:
    training: list[Row]
    test: list[Row]
    good: str = "good"


def read_table(name: str) -> list[Row]:
    with (DATA / name).open(newline="") as file:
        return [
            row | {key: str((DATA / row[key]).resolve()) for key in ("path", "mask") if row[key]}
            for row in csv.DictReader(file)
        ]


def remove_masks(rows: list[Row]) -> list[Row]:
    return [row | {"mask": ""} for row in rows]


def flip_labels(rows: list[Row], fraction: float) -> list[Row]:
    """Give `fraction` of `rows` another label, drawn uniformly."""
    rng, labels = np.random.default_rng(0), sorted({row["label"] for row in rows})
    flipped = set(rng.permutation(len(rows))[: round(fraction * len(rows))].tolist())
    return [
        row | {"label": str(rng.choice([name for name in labels if name != row["label"]]))}
        if index in flipped
        else row
        for index, row in enumerate(rows)
    ]


def list_cases() -> dict[str, Case]:
    cases = {}
    for name in ("bottle", "screw"):
        training, test = (
            [{"path": str(path.resolve()), "label": path.parent.name} for path in sorted(paths)]
            for paths in ((DATA / "mvtec" / name).glob(f"{side}/*/*") for side in ("train", "test"))
        )
        cases[name] = Case(training, test)

    training, test = read_table("ksdd2-train.csv"), read_table("ksdd2-test.csv")
    good = [row for row in training if row["label"] == "good"]
    defects = [row for row in training if row["label"] != "good"]
    mislabelled = [row | {"label": "good"} for row in remove_masks(defects[: len(good) // 19])]
    cases["ksdd2-good"] = Case(good, test)
    cases["ksdd2-contaminated"] = Case(good + mislabelled, test)
    for count in (5, 50):
        cases[f"ksdd2-{count:02}-labels"] = Case(good + remove_masks(defects[:count]), test)
        cases[f"ksdd2-{count:02}-masks"] = Case(good + defects[:count], test)
    cases["ksdd2-labels"] = Case(remove_masks(training), test)
    cases["ksdd2-wrong"] = Case(flip_labels(remove_masks(training), 0.2), test)
    cases["ksdd2-masks"] = Case(training, test)

    tiles = read_table("magnetic-tile.csv")
    for fold in "012":
        training = [row for row in tiles if row["fold"] != fold]
        test = [row for row in tiles if row["fold"] == fold]
        cases[f"tiles-masks-{fold}"] = Case(training, test, "Free")
        cases[f"tiles-labels-{fold}"] = Case(remove_masks(training), test, "Free")
        cases[f"tiles-wrong-{fold}"] = Case(flip_labels(remove_masks(training), 0.2), test, "Free")
    return cases


def fit_model(name: str, case: Case) -> Path:
    directory = WORK / "small_defects" / name
    if not (model := directory / "model").exists():
        directory.mkdir(parents=True, exist_ok=True)
        cells = [[row.get(column, "") for column in COLUMNS] for row in case.training]
        write_table(table := directory / "labels.csv", COLUMNS, cells)
        measure("trainer", "fit", table, "--good", case.good, "--out", model)
    return model


def inspect_test_images(name: str, case: Case) -> list[dict[str, Any]]:
    model = fit_model(name, case)
    if not (path := model.with_name("results.json")).exists():
        images = [Path(row["path"]) for row in case.test]
        path.write_text(
            json.dumps(run_station(model, images, "--deadline-ms", 15_000, "--threads", 1)[0])
        )
    results: list[dict[str, Any]] = json.loads(path.read_text())
    return results


def compute_figures(name: str, case: Case) -> list[str]:
    """A frame that the station faults has no score, and ranks as the most defective."""
    results, labels = inspect_test_images(name, case), [row["label"] for row in case.test]
    is_defect = np.array(labels) != case.good
    scores = [1e6 if r["defect_score"] is None else r["defect_score"] for r in results]
    is_passed = np.array([result["verdict"] == "pass" for result in results])
    predictions = [result["label"] or "" for result in results]
    has_all_classes = {row["label"] for row in case.training} == set(labels)
    fractions = [
        roc_auc_score(is_defect, scores),
        average_precision_score(is_defect, scores),
        balanced_accuracy_score(labels, predictions) if has_all_classes else None,
        is_passed[is_defect].mean(),
        1 - is_passed[~is_defect].mean(),
        np.mean(np.array(scores)[~is_defect] >= np.quantile(np.array(scores)[is_defect], 0.05)),
    ]
    frame_ms = statistics.median(result["processing_ms"] for result in results)
    return [name, *("" if x is None else f"{100 * x:.1f}" for x in fractions), f"{frame_ms:.0f}"]


def create_mosaic(parts: list[Image], rng: np.random.Generator) -> Image:
    """Lay randomly drawn `parts` in rows on a black belt of 4000×3000 pixels."""
    frame = rng.integers(BELT_NOISE, size=(3000, 4000), dtype=np.uint8)
    pitch = max(len(part) for part in parts) + GAP
    for top in range(GAP, len(frame) - pitch + GAP, pitch):
        left = GAP
        while left + (part := parts[rng.integers(len(parts))]).shape[1] < frame.shape[1]:
            frame[top : top + len(part), left : left + part.shape[1]] = part
            left += part.shape[1] + GAP
    return frame


def benchmark_mosaics(name: str, case: Case) -> None:
    inspector, rng = open_inspector(fit_model(name, case), "cpu"), np.random.default_rng(0)
    parts = [read_image(row["path"]) for row in case.test if row["label"] == case.good]
    blowholes = [row for row in case.test if row["label"] == "Blowhole"]
    pass_count, boxed_count, seconds = 0, 0, []
    for index in rng.permutation(len(blowholes))[:FRAME_COUNT]:
        frame, start_time = create_mosaic(parts, rng), time.perf_counter()
        pass_count += inspector.inspect(frame).verdict == "pass"
        seconds.append(time.perf_counter() - start_time)
        image, mask = (read_image(blowholes[index][key]) for key in ("path", "mask"))
        top, left = rng.integers(GAP, 2000, 2)
        bottom, right = top + image.shape[0], left + image.shape[1]
        surroundings = frame[top - GAP : bottom + GAP, left - GAP : right + GAP]
        surroundings[:] = rng.integers(BELT_NOISE, size=surroundings.shape)
        frame[top:bottom, left:right] = image
        finding = inspector.inspect(frame)
        x, y, width, height = finding.box or (0, 0, 0, 0)
        pixels = np.argwhere(mask > mask.max() // 2) + (top - y, left - x)  # noqa: RUF005
        is_boxed = ((pixels >= 0) & (pixels < (height, width))).all(1).any()
        boxed_count += finding.verdict != "pass" and bool(is_boxed)
    header = ["Mosaics", "Good: passed", "With a blowhole: not passed, and boxed", "Seconds"]
    print(markdown(header, [[FRAME_COUNT, pass_count, boxed_count, f"{np.median(seconds):.1f}"]]))


def benchmark_shifts(name: str, case: Case) -> None:
    """The frame keeps its size, so the vacated border is filled by reflection."""
    inspector, rng = open_inspector(fit_model(name, case), "cpu"), np.random.default_rng(0)
    changes = []
    for index in rng.permutation(len(case.test))[:SHIFTED_IMAGE_COUNT]:
        image = read_image(case.test[index]["path"])
        matrix = np.column_stack([np.eye(2), rng.integers(-8, 9, 2)])
        shifted = cv2.warpAffine(image, matrix, image.shape[1::-1], borderMode=cv2.BORDER_REFLECT)
        changes.append(inspector.inspect(image).verdict != inspector.inspect(shifted).verdict)
    print(f"{name}: a shift changes {sum(changes)} of {len(changes)} verdicts.")


def main(arguments: list[str]) -> None:
    cases = list_cases()
    if "mosaics" in arguments:
        benchmark_mosaics("tiles-masks-0", cases["tiles-masks-0"])
    for name in ("screw", "ksdd2-masks"):
        if f"shifts-{name.partition('-')[0]}" in arguments:
            benchmark_shifts(name, cases[name])
    names = [name for prefix in arguments or [""] for name in cases if name.startswith(prefix)]
    header = ["Case", "AUROC", "AP", "Balanced accuracy", "Escapes", "Good not passed"]
    header += ["Good not passed at 5% escapes", "ms"]
    if names:
        print(markdown(header, [compute_figures(name, cases[name]) for name in names]))


if __name__ == "__main__":
    main(sys.argv[1:])
