"""Whole runs of `trainer fit`, scored through `edge-infer`, beside one plain Inception epoch.

    python -m benchmarks.whole_fit --epoch
    python -m benchmarks.whole_fit --seeds 0 --reuse -- --method plain

Options after `--` go to `trainer fit`.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch

from benchmarks.commands import measure, run_station
from benchmarks.datasets import SETS, WORK, Benchmark, corrupt
from benchmarks.figures import Answers, markdown
from calibration.manifest import read_manifest
from edge_runtime.common.images import read_image
from edge_runtime.model.input_spec import InputSpec, to_model_input


def test_results(data: Benchmark, seed: int, model: Path) -> list[dict[str, Any]]:
    return run_station(model, [data.paths[row] for row in data.folds[seed][1]])[0]


def accuracy(data: Benchmark, seed: int, results: list[dict[str, Any]]) -> float:
    test = data.folds[seed][1]
    predicted = [data.classes.index(r["label"]) if r["label"] else -1 for r in results]
    return Answers(data.labels[test], data.parts[test], data.name != "neu").score(
        np.array(predicted)
    )


def time_plain_epoch(data: Benchmark) -> float:
    """Seconds for one pass of ordinary training: every layer, 299 px, batches of 36.

    A third of the pass is timed, after one step to warm up.
    """
    model = timm.create_model("inception_v3", pretrained=True, num_classes=len(data.classes))
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    rows, ends = np.random.default_rng(0).permutation(data.folds[0][0]), []
    batches = np.array_split(rows, len(rows) // 36)
    for batch in batches[: len(batches) // 3 + 1]:
        images = [
            to_model_input(read_image(data.paths[row]), InputSpec(299, 299, 3)) for row in batch
        ]
        pixels = torch.from_numpy(np.stack(images))
        logits = model(pixels.permute(0, 3, 1, 2) / 127.5 - 1)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, torch.from_numpy(data.labels[batch])).backward()
        optimizer.step()
        ends.append(time.perf_counter())
    return len(batches) * float(np.diff(ends).mean())


def run_fit(data: Benchmark, seed: int, arguments: argparse.Namespace) -> dict[str, object]:
    train, test = data.folds[seed]
    labels = corrupt(data.labels[train], arguments.noise, seed)[0]
    is_used = labels != arguments.unseen
    suffixes = [option.strip("-") for option in arguments.options]
    suffixes += [] if arguments.unseen is None else [f"unseen{arguments.unseen}"]
    name = "_".join([data.name, arguments.noise, str(seed), *suffixes])
    table = data.write(WORK / f"{name}.csv", train[is_used], labels[is_used])
    options = arguments.options + (["--good", data.good] if data.good else [])
    options += ["--work", WORK / "fits"] if arguments.reuse else []
    fit = measure("trainer", "fit", table, "--out", WORK / name, "--seed", seed, *options)
    results = test_results(data, seed, WORK / name)
    verdicts = np.array([result["verdict"] for result in results])
    row: dict[str, object] = {"Run": name}
    if arguments.unseen is None:
        row["Accuracy"] = f"{accuracy(data, seed, results):.2f}"
        row |= {v.title(): f"{np.mean(verdicts == v):.1%}" for v in ("review", "fault")}
    else:
        is_unseen = data.labels[test] == arguments.unseen
        row["Unseen, review"] = f"{np.mean(verdicts[is_unseen] == 'review'):.1%}"
        row["Others, review"] = f"{np.mean(verdicts[~is_unseen] == 'review'):.1%}"
    row["Blocks"] = read_manifest(WORK / name).blocks
    return row | {"Seconds": f"{fit.seconds:.0f}", "Peak MB": f"{fit.peak_mb:.0f}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", choices=SETS, default="neu")
    parser.add_argument("--noise", default="symmetric-50")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--epoch", action="store_true", help="also time the plain epoch")
    parser.add_argument("--reuse", action="store_true", help="share features; times mean nothing")
    parser.add_argument("options", nargs="*")
    parser.add_argument("--unseen", type=int, help="the index of a class to leave out of training")
    arguments = parser.parse_args()
    data = SETS[arguments.data]()
    rows = [run_fit(data, seed, arguments) for seed in arguments.seeds]
    print(markdown(list(rows[0]), [list(row.values()) for row in rows]))
    if arguments.epoch:
        print(f"\nOne plain epoch of Inception at 299 px: {time_plain_epoch(data):.0f} s")


if __name__ == "__main__":
    main()
