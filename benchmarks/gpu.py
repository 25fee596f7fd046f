"""`trainer fit` on a GPU, beside a plain timm loop that must reach the same accuracy on NEU.

python -m benchmarks.gpu [--noise clean symmetric-50] [--seeds 0 1 2]
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.commands import measure
from benchmarks.datasets import WORK, corrupt, neu
from benchmarks.figures import markdown
from benchmarks.whole_fit import accuracy, test_results

EPOCHS = 12


def run_plain_loop(train: Path, test: Path, target: float) -> list[str]:
    """Its best accuracy and its seconds, up to the first epoch that reaches `target`, if any."""
    command = [sys.executable, "-m", "benchmarks.plain_loop", str(train), str(test), str(EPOCHS)]
    start_time = time.time()
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    timestamps, scores = np.loadtxt(output.splitlines()).T
    print("Plain loop:", scores.round(2), (timestamps - start_time).round(1), file=sys.stderr)
    if not len(reached := np.flatnonzero(scores >= target - 0.01)):
        return [f"{scores.max():.2f}", f"not in {timestamps[-1] - start_time:.0f}"]
    return [f"{scores[reached[0]]:.2f}", f"{timestamps[reached[0]] - start_time:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--noise", nargs="+", default=["clean", "symmetric-20", "symmetric-50"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments, data, rows, model = parser.parse_args(), neu(), [], WORK / "gpu"
    for noise in arguments.noise:
        for seed in arguments.seeds:
            train, test = data.folds[seed]
            labels = corrupt(data.labels[train], noise, seed)[0]
            table = data.write(WORK / "gpu-train.csv", train, labels)
            fit = measure("trainer", "fit", table, "--out", model, "--seed", seed)
            fit_accuracy = accuracy(data, seed, test_results(data, seed, model))
            test_table = data.write(WORK / "gpu-test.csv", test, data.labels[test])
            baseline = run_plain_loop(table, test_table, fit_accuracy)
            rows.append([noise, seed, f"{fit_accuracy:.2f}", f"{fit.seconds:.1f}", *baseline])
    header = "Labels", "Seed", "Accuracy", "Seconds", "Plain: accuracy", "Plain: seconds"
    print(torch.cuda.get_device_name(), markdown(header, rows))


if __name__ == "__main__":
    main()
