"""Locating parts, measuring defects, and what both cost.

python -m benchmarks.defects pose          rendered parts and MVTec's screws, without a model
python -m benchmarks.defects spots         a whole fit on rendered parts (add --anomaly: good only)
python -m benchmarks.defects area MODEL    a model fitted on KolektorSDD2 with masks
python -m benchmarks.defects time
"""

import math
import shutil
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import typer

from benchmarks.commands import measure, run_station
from benchmarks.datasets import DATA, WORK
from benchmarks.figures import markdown
from calibration.camera.part import measure_part
from edge_runtime import load_rules, open_inspector, read_image
from edge_runtime.backends.onnx_runtime import OnnxRuntime
from edge_runtime.camera.camera_file import CameraFile
from edge_runtime.camera.correction import Correction
from edge_runtime.common.images import Image, find_images
from edge_runtime.datasets.dataset import load_dataset
from edge_runtime.datasets.masks import read_mask
from edge_runtime.errors import FrameError
from edge_runtime.inspection.defect_rules import RuleEvaluator
from edge_runtime.inspection.postprocessing import interpret_prediction
from edge_runtime.inspection.tiles import predict
from tests.support.rendered_parts import render_part, sample_spots, sample_transform
from tests.support.spot_model import create_spot_model

SIDE = 384
RULES = '[[rule]]\nname = "spots"\nzone = "part"\nmin_length_mm = 2\nmax_count = 1\n[zones]\n'
app = typer.Typer()


def create_correction(reference: Image) -> Correction:
    size = {"width": reference.shape[1], "height": reference.shape[0]}
    part = measure_part(reference, None, Correction(CameraFile(**size)))
    return Correction(CameraFile(**size, part=part, mm_per_px=0.05))


def compute_pose_error(
    correction: Correction, before: Image, after: Image, matrix: Image
) -> tuple[float, float]:
    """Pixels and degrees by which the poses in two frames disagree with the `matrix` between."""
    first, second = (correction.correct_frame(frame).pose for frame in (before, after))
    assert first and second
    expected = complex(*matrix @ (first.center.real, first.center.imag, 1))
    turn = second.angle_rad - first.angle_rad - math.atan2(matrix[1, 0], matrix[0, 0])
    return abs(second.center - expected), abs(math.degrees(math.remainder(turn, math.tau)))


@app.command("pose")
def report_pose(count: int = 200) -> None:
    random, errors = np.random.default_rng(1), dict[str, list[tuple[float, float]]]()
    correction = create_correction(reference := render_part(SIDE)[0])
    for seed in range(1, count + 1):
        matrix = sample_transform(random, SIDE)
        frame = render_part(SIDE, sample_spots(random, SIDE, seed % 6), matrix, seed)[0]
        errors.setdefault("Rendered", []).append(
            compute_pose_error(correction, reference, frame, matrix)
        )
    screws = DATA / "mvtec" / "screw"
    correction = create_correction(read_image(find_images(screws / "train")[0]))
    paths, faults = find_images(screws / "test"), []
    for frame in map(read_image, paths):
        # The true pose is unknown, so each screw is compared with a rotated copy of itself.
        matrix = cv2.getRotationMatrix2D((256, 256), random.uniform(-180, 180), 1)
        rotated = cv2.warpAffine(frame, matrix, (512, 512), borderMode=cv2.BORDER_REPLICATE)
        try:
            correction.apply(frame)
        except FrameError as error:
            faults.append(error.reason)
            continue
        try:
            errors.setdefault("Screws", []).append(
                compute_pose_error(correction, frame, rotated, matrix)
            )
        except FrameError as error:
            if error.reason != "part_outside":  # The rotation itself can cut a screw off.
                errors["Screws"].append((math.inf, math.inf))
    rows = []
    for name, values in errors.items():
        within = np.less(values, (1, 0.3)).all(1)
        medians, maxima = np.median(values, 0).round(2), np.max(values, 0).round(2)
        rows.append([name, f"{within.sum()} of {len(values)}", *medians, *maxima])
    print(markdown(["", "Within 1 px and 0.3°", "Median px", "°", "Largest px", "°"], rows))
    print(f"Faults among {len(paths)} screws: {faults}")


@app.command("spots")
def report_spots(anomaly: bool = False, count: int = 100, fit: bool = True) -> None:
    directory, random = (
        WORK / f"spots-{'anomaly' if anomaly else 'masks'}",
        np.random.default_rng(0),
    )
    camera_file, model = directory / "camera.json", directory / "model"

    def write_image(name: str, image: Image) -> Path:
        cv2.imwrite(str(directory / name), image)
        return directory / name

    if fit:
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        table = ["path,label,mask,group"]
        for seed in range(80 if anomaly else 140):
            spots = sample_spots(random, SIDE, 0 if seed < 80 else 1 + seed % 5)
            frame, mask = render_part(SIDE, spots, sample_transform(random, SIDE), seed)
            label = f"spot,{write_image(f'{seed}-mask.png', mask).name}" if spots else "good,"
            table.append(f"{write_image(f'{seed}.png', frame).name},{label},{seed}")
        (directory / "raw.csv").write_text("\n".join(table))
        source = write_image("reference.png", render_part(SIDE)[0])
        measure("edge-calibrate", "camera", "--source", source, "--locate", "--out", camera_file)
        measure(
            "edge-calibrate",
            "correct",
            directory / "raw.csv",
            directory / "copies",
            "--camera-file",
            camera_file,
        )
        evidence = "anomaly" if anomaly else "patches"
        measure("trainer", "fit", directory / "copies", "--out", model, "--evidence", evidence)

    random, paths, truths = np.random.default_rng(3), [], []
    for index in range(2 * count):  # Every other part is good.
        spots = sample_spots(random, SIDE, index % 2 * (1 + index // 2 % 5))
        matrix = sample_transform(random, SIDE)
        for name, pose in (("still", None), ("moved", matrix)):
            paths.append(
                write_image(
                    f"test-{index}-{name}.png", render_part(SIDE, spots, pose, 2000 + index)[0]
                )
            )
        truths.append([(matrix @ (spot.x, spot.y, 1), spot.length) for spot in spots])
    results = run_station(model, paths, "--camera-file", camera_file)[0]
    still, moved = results[::2], results[1::2]
    correct_count = 0
    for truth, result in zip(truths[1::2], moved[1::2], strict=True):
        defects = result["defects"] or []
        correct_count += len(defects) == len(truth) and all(
            any(
                math.dist(center, np.add(d["box"][:2], np.divide(d["box"][2:], 2))) < length / 2
                and abs((d["length_px"] or 0) - length) <= max(2, 0.2 * length)
                for d in defects
            )
            for center, length in truth
        )
    unchanged = sum(a["verdict"] == b["verdict"] for a, b in zip(still, moved, strict=True))
    print(f"Parts with every spot counted and measured: {correct_count} of {count}")
    print(f"Verdicts unchanged by moving the part: {unchanged} of {2 * count}")
    passes = np.array([result["verdict"] == "pass" for result in results])
    print(f"Changed to or from pass: {np.count_nonzero(passes[::2] != passes[1::2])}")
    print(f"Good parts passed: {sum(r['verdict'] == 'pass' for r in moved[::2])} of {count}")


@app.command("area")
def report_area(model: Path) -> None:
    """A defective part without a measured defect counts as an error of 100%."""
    dataset, inspector, errors = load_dataset(DATA / "ksdd2-test.csv"), open_inspector(model), []
    for path, mask in zip(dataset.paths, dataset.masks, strict=True):
        if mask:
            image = read_image(path)
            area = sum(defect.area_px or 0 for defect in inspector.inspect(image).defects or [])
            errors.append(area / read_mask(mask, image.shape).sum() - 1)
    print(f"Median area error on {len(errors)} parts: {np.median(np.abs(errors)):.1%}")
    print(f"Median signed error: {np.median(errors):+.1%}")


def _time_ms(function: Callable[[], object]) -> float:
    times = []
    for _ in range(20):
        start_time = time.perf_counter()
        function()
        times.append(1000 * (time.perf_counter() - start_time))
    return statistics.median(times)


@app.command("time")
def report_time() -> None:
    """Five tolerated spots are the slowest case: every step runs."""
    side, random, model = 1000, np.random.default_rng(0), create_spot_model()
    correction = create_correction(render_part(side)[0])
    WORK.mkdir(exist_ok=True)
    (WORK / "rules.toml").write_text(RULES + "part = [[0, 0], [999, 0], [999, 999], [0, 999]]")
    rules = RuleEvaluator(load_rules(WORK / "rules.toml"), model.metadata, correction)
    run, rows = OnnxRuntime(model.content).run, []
    for seed in range(1, 11):
        spots = [spot._replace(contrast=-70) for spot in sample_spots(random, side, 5)]
        frame = render_part(side, spots, sample_transform(random, side), seed)[0]
        corrected = correction.correct_frame(frame)
        prediction = predict(run, corrected.image[..., None], model.metadata)
        steps = (
            partial(correction.correct_frame, frame),
            partial(interpret_prediction, prediction, corrected, model.metadata, rules),
        )
        rows.append([_time_ms(step) for step in steps])
    times = [*np.median(rows, 0), np.median(np.sum(rows, 1))]
    print(
        markdown(
            ["Locate and align", "Measure and apply rules", "Total"],
            [[f"{t:.2f} ms" for t in times]],
        )
    )


if __name__ == "__main__":
    app()
