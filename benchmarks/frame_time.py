"""Frame to verdict and to published result, beside a plain Inception loop and Ultralytics, on NEU.

    python -m benchmarks.frame_time

It trains at 50% noise unless benchmarks.whole_fit has left its model, and exports the variants
unless they are there.
"""

import contextlib
import importlib
import io
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnxruntime
import timm
import torch

from benchmarks.commands import measure, run_station
from benchmarks.datasets import WORK, neu
from benchmarks.figures import markdown
from benchmarks.whole_fit import accuracy, test_results
from edge_runtime import Inspector, load_model
from edge_runtime.backends.onnx_runtime import OnnxRuntime
from edge_runtime.common.images import Image
from edge_runtime.model.input_spec import to_model_input
from edge_runtime.model.model_file import FAST_FILE, INT8_FILE, MAIN_FILE
from trainer.commands.export import export
from trainer.output.console import print_outcomes

SIZES = {"200×200": (200, 200), "1080p": (1920, 1080)}
FRAMES, WARM_UP, ROUNDS = 40, 5, 3
MODEL = WORK / "neu_symmetric-50_0"

Predict = Callable[[Image], object]


def create_plain_loop() -> Predict:
    model = timm.create_model("inception_v3", pretrained=True, num_classes=6).eval()
    content: Any = io.BytesIO()
    torch.onnx.export(
        model, (torch.zeros(1, 3, 299, 299),), content, dynamo=False, input_names=["x"]
    )
    session = onnxruntime.InferenceSession(content.getvalue())

    def predict(frame: Image) -> object:
        blob = cv2.dnn.blobFromImage(frame, 1 / 127.5, (299, 299), (127.5,) * 3, swapRB=True)
        return session.run(None, {"x": blob})[0].argmax()

    return predict


def create_ultralytics() -> Predict:
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=str(WORK))
    os.environ["YOLO_VERBOSE"] = "0"
    yolo = importlib.import_module("ultralytics").YOLO

    threads = cv2.getNumberOfCPUs()
    with contextlib.chdir(WORK):
        exported = Path(yolo("yolo26n-cls.yaml").export(format="onnx", imgsz=224, simplify=False))
        model = yolo(exported.resolve(), task="classify")
    cv2.setNumThreads(threads)  # Importing Ultralytics takes OpenCV's threads from the others.
    return lambda frame: model.predict(frame, imgsz=224, verbose=False)


def create_bare_predictor(path: Path) -> Predict:
    model = load_model(path)
    backend = OnnxRuntime(model.content)
    return lambda frame: backend.run(to_model_input(frame, model.metadata.input)[None])


def measure_times_ms(predict: Predict, paths: Sequence[Path]) -> list[float]:
    times_ms = []
    for path in paths:
        frame = np.asarray(cv2.imread(str(path)))
        start_time = time.perf_counter()
        predict(frame)
        times_ms.append(1000 * (time.perf_counter() - start_time))
    return times_ms[WARM_UP:]


def write_frames(images: Sequence[Path], size: tuple[int, int]) -> list[Path]:
    """Three-channel frames, as a camera gives them."""
    paths = [WORK / "frames" / f"{size[0]}-{index}.bmp" for index in range(len(images))]
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    for image, path in zip(images, paths, strict=True):
        cv2.imwrite(str(path), cv2.resize(np.asarray(cv2.imread(str(image))), size))
    return paths


def main() -> None:
    data = neu()
    if not MODEL.exists():
        measure(Path(sys.executable).name, "-m", "benchmarks.whole_fit", "--seeds", 0)
    if not (MODEL / FAST_FILE).exists():
        print_outcomes(export(MODEL, fast=True))
    sys.stdout.flush()
    variants = {"default": MODEL / MAIN_FILE}
    variants |= {"default, INT8": MODEL / INT8_FILE, "fast": MODEL / FAST_FILE}
    variants = {name: path for name, path in variants.items() if path.exists()}
    peers = {"plain loop": create_plain_loop(), "Ultralytics": create_ultralytics()}

    times: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    memory: dict[tuple[str, str], float] = defaultdict(float)
    for label, size in SIZES.items():
        frames = write_frames([data.paths[row] for row in data.folds[0][1][::9][:FRAMES]], size)
        for _ in range(ROUNDS):
            for name, predict in peers.items():
                times[name, label, "verdict"] += measure_times_ms(predict, frames)
            for name, path in variants.items():
                samples = frames * 3
                results, station = run_station(path, samples)
                times[name, label, "published"] += [r["published_ms"] for r in results[WARM_UP:]]
                memory[name, label] = max(memory[name, label], station.peak_mb)
                times[name, label, "floor"] += measure_times_ms(
                    create_bare_predictor(path), samples
                )
                inspect = Inspector(load_model(path), "cpu").inspect
                times[name, label, "verdict"] += measure_times_ms(inspect, samples)

    ms = {key: statistics.median(values) for key, values in times.items()}

    def format_time(name: str, until: str) -> str:
        return " / ".join(f"{ms[name, size, until]:.2f}" for size in SIZES)

    def format_speedups(name: str, until: str) -> list[str]:
        ratios = ([ms[peer, s, "verdict"] / ms[name, s, until] for s in SIZES] for peer in peers)
        return [
            format_time(name, until),
            *(" / ".join(f"{r:.1f}" for r in pair) for pair in ratios),
        ]

    gains = [f"× {peer}" for peer in peers]
    rows = [[name, "", "", format_time(name, "verdict"), "", ""] for name in peers]
    for name, path in variants.items():
        score = f"{accuracy(data, 0, test_results(data, 0, path)):.2f}"
        rows.append([name, score, format_time(name, "floor"), *format_speedups(name, "verdict")])
    print(markdown(["", "Accuracy", "Resize and network", "To verdict", *gains], rows))
    rows = [
        [
            name,
            *format_speedups(name, "published"),
            " / ".join(f"{memory[name, s]:.0f}" for s in SIZES),
        ]
        for name in variants
    ]
    print(markdown(["", "To a subscriber", *gains, "MB"], rows))


if __name__ == "__main__":
    main()
