"""Every command and interface, each beside its floor.

    python -m benchmarks.interfaces [PART...]

The parts are `commands`, `sources`, `start`, `triggers` and `screen`; by default, all of them.
"""

import statistics
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import timm
import torch

from benchmarks.commands import follow_station, measure, run_station
from benchmarks.figures import markdown
from benchmarks.shapes import SHAPES, Shape
from edge_runtime import load_model, read_image
from edge_runtime.backends.onnx_runtime import OnnxRuntime
from edge_runtime.common.images import Image
from edge_runtime.inspection.tiles import predict
from edge_runtime.model.input_spec import to_model_input
from edge_runtime.model.model_file import MAIN_FILE
from trainer.data.input_sizes import SizePolicy

COMMANDS = "trainer", "edge-infer", "edge-ctl", "edge-calibrate"
GATED_FILES = 4
FRAMES = {"small": 1200, "classes": 1200, "large": 120}
Rows = Iterator[list[str]]


def measure_seconds(work: Callable[[], object], repeats: int = 1) -> float:
    durations = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        work()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def time_python(code: str) -> float:
    return measure_seconds(partial(subprocess.run, [sys.executable, "-c", code], check=True), 3)


def format_comparison(name: str, actual: float, floor: float) -> list[str]:
    return [name, f"{actual:.3g}", f"{floor:.3g}", f"{actual / floor:.2f}"]


def fit_model(shape: Shape) -> Path:
    shape.write()
    if not (shape.directory / "model").exists():
        measure("trainer", "fit", shape.directory / "photos", "--out", shape.directory / "model")
    return shape.directory / "model" / MAIN_FILE


def time_bare_loop(path: Path, sample: Image, frames: Iterable[object]) -> float:
    """Seconds to decode the frames, and to run the network once after each on a ready input."""
    model = load_model(path)
    run, model_input = OnnxRuntime(model.content).run, to_model_input(sample, model.metadata.input)
    return measure_seconds(
        lambda: [predict(run, model_input, model.metadata).logits for _ in frames]
    )


@torch.no_grad()
def time_inception_pass(shape: Shape) -> float:
    """Seconds for one forward pass of Inception over a data set, at the size that is audited."""
    [(height, width)] = SizePolicy(299, is_searched=False).list_sizes(shape.height, shape.width)
    network = timm.create_model("inception_v3").eval()
    return (
        measure_seconds(partial(network, torch.rand(10, 3, height, width)), 3) * shape.images / 10
    )


def time_commands() -> None:
    torch_import_s, runtime_import_s, rows = (
        time_python("import torch, timm"),
        time_python("import cv2, onnxruntime"),
        [],
    )
    for shape in SHAPES.values():
        paths, photos, model = shape.write(), shape.directory / "photos", shape.directory / "model"
        actual = {
            "fit": measure("trainer", "fit", photos, "--out", model),
            "audit": measure("trainer", "audit", photos, "--out", shape.directory / "audit"),
            "evaluate": measure("trainer", "evaluate", model / MAIN_FILE, photos),
            "score": measure("trainer", "score", model / MAIN_FILE, photos),
            "export": measure("trainer", "export", model),
        }
        decoding = measure_seconds(partial(deque, map(read_image, paths), 0))
        network = time_bare_loop(model / MAIN_FILE, read_image(paths[0]), paths)
        floors = dict.fromkeys(
            ["fit", "audit"], torch_import_s + decoding + time_inception_pass(shape)
        )
        floors |= dict.fromkeys(["evaluate", "score"], runtime_import_s + decoding + network)
        floors["export"] = torch_import_s + decoding + GATED_FILES * network
        cells = [f"{run.seconds:.1f} ({floors[name]:.1f})" for name, run in actual.items()]
        rows.append([shape, *cells, f"{actual['fit'].peak_mb:.0f}"])
    print(markdown(["Seconds (floor)", *actual, "Peak MB of fit"], rows), flush=True)


def read_video_frames(path: Path) -> Iterator[object]:
    capture = cv2.VideoCapture(str(path))
    return iter(lambda: capture.read()[0], False)


def time_recordings(shape: Shape, count: int) -> Rows:
    model, paths = fit_model(shape), (shape.write() * count)[:count]
    sample, video = read_image(paths[0]), shape.directory / "line.avi"
    size = shape.width, shape.height
    writer = cv2.VideoWriter(str(video), cv2.VideoWriter.fourcc(*"MJPG"), 25, size)
    for path in paths:
        writer.write(np.asarray(cv2.imread(str(path))))
    writer.release()
    for source_name, run, frames in (
        ("Directory", partial(run_station, model, paths), lambda: map(read_image, paths)),
        ("Video", partial(follow_station, model, video), partial(read_video_frames, video)),
    ):
        actual, floors = [], []
        for _ in range(3):
            results = run()[0]
            actual.append((results[-1]["heard_s"] - results[0]["heard_s"]) / (len(results) - 1))
            floors.append(time_bare_loop(model, sample, frames()) / count)
        times = (1000 * statistics.median(durations) for durations in (actual, floors))
        yield format_comparison(f"{source_name}, {size[0]}×{size[1]}", *times)


def time_sources() -> None:
    rows = [row for name, count in FRAMES.items() for row in time_recordings(SHAPES[name], count)]
    print(markdown(["", "ms a frame", "Floor", "Ratio"], rows), flush=True)


def time_startup() -> None:
    rows, floor = [], time_python("import typer")
    for name in COMMANDS:
        command_line = [Path(sys.executable).with_name(name), "--help"]
        run_help = partial(subprocess.run, command_line, check=True, capture_output=True)
        rows.append(format_comparison(f"Help of `{name}`", measure_seconds(run_help, 7), floor))
    model, [image, *_] = fit_model(SHAPES["tenfold"]), SHAPES["tenfold"].write()
    first = statistics.median(run_station(model, [image])[0][0]["heard_s"] for _ in range(5))
    floor = time_python(f"import cv2, onnxruntime; onnxruntime.InferenceSession({str(model)!r})")
    rows.append(format_comparison("Station, to the first verdict", first, floor))
    print(markdown(["", "Seconds", "Floor", "Ratio"], rows), flush=True)


def run_module(name: str) -> None:
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)


PARTS: dict[str, Callable[[], None]] = {
    "commands": time_commands,
    "sources": time_sources,
    "start": time_startup,
}
PARTS |= {name: partial(run_module, name) for name in ("triggers", "screen")}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
