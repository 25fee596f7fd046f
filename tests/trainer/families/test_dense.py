"""The dense family, on specks and hairs of a few pixels on surfaces that vary far more."""

import json
import re

import cv2
import numpy as np
import pytest
import torch

from edge_runtime import load_model, open_inspector
from edge_runtime.inspection.tiles import get_tile_side
from edge_runtime.model.model_file import FP16_FILE
from examples.synthetic import draw_surface
from export.precision import to_int8
from tests.support.commands import run_trainer
from tests.support.gpu import run_with_tensorrt_rtx
from trainer.families.dense.fusion import Fusion, fit_fusion, fit_offsets, fuse_maps

SIDE = 96


def draw_part(label, rng, side=SIDE, centre=None):
    """Return a stained surface with the defect `label`, and the defect's mask."""
    image, mask = draw_surface("stain", rng, side), np.zeros((side, side), np.uint8)
    x, y = centre or rng.integers(8, side - 8, 2).tolist()
    if label == "speck":
        cv2.circle(mask, (x, y), 3, 255, -1)
    elif label == "hair":
        cv2.line(mask, (x, y - 6), (x + 1, y + 6), 255, 2)
    changed = image + np.int16(40 if label == "hair" else -40)
    return np.where(mask, changed, image).clip(0, 255).astype(np.uint8), mask


@pytest.fixture(scope="module")
def dense_model(tmp_path_factory):
    """Trained without --evidence, and with masks for two thirds of the defects."""
    directory, rng, rows = tmp_path_factory.mktemp("specks"), np.random.default_rng(0), []
    for index, label in enumerate(["good", "good", "speck", "hair"] * 16):
        image, mask = draw_part(label, rng)
        cv2.imwrite(str(directory / f"{index}.png"), image)
        cv2.imwrite(str(directory / f"{index}.mask.png"), mask)
        rows.append(f"{index}.png,{label},{f'{index}.mask.png' if index % 3 else ''}\n")
    (table := directory / "labels.csv").write_text("path,label,mask\n" + "".join(rows))
    run_trainer("fit", table, "--out", directory / "model", "--steps", 80, "--device", "cpu")
    return directory / "model"


def test_dense_model_names_and_boxes_new_defects(dense_model):
    inspector, rng, correct_count = open_inspector(dense_model, "cpu"), np.random.default_rng(1), 0
    assert inspector.model.metadata.input.tiling.has_outlines
    for label in ["good", "speck", "hair"] * 8:
        image, mask = draw_part(label, rng)
        finding = inspector.inspect(image)
        x, y, width, height = finding.box or (0, 0, 0, 0)
        is_boxed = mask[y : y + height, x : x + width].any() and max(width, height) <= 24
        correct_count += finding.label == label and (label == "good" or is_boxed)
        assert finding.verdict != "pass" or label == "good"
    assert correct_count >= 21


def test_defect_of_new_kind_does_not_pass(dense_model):
    image, _ = draw_part("good", np.random.default_rng(2))
    image[32:64, 32:64] = cv2.blur(image, (9, 9))[32:64, 32:64] + 12 * (np.arange(32) % 4 < 2)
    assert open_inspector(dense_model, "cpu").inspect(image).verdict in ("reject", "review")


def test_defect_on_tile_corner_is_boxed(dense_model):
    inspector = open_inspector(dense_model, "cpu")
    spec = inspector.model.metadata.input
    seam = spec.width - get_tile_side(0, spec.tiling.margin)
    image, _ = draw_part("speck", np.random.default_rng(2), 2 * seam, (seam, seam))
    finding = inspector.inspect(image)
    x, y, width, height = finding.box
    assert finding.label == "speck"
    assert x <= seam <= x + width
    assert y <= seam <= y + height


def test_all_precisions_build_in_tensorrt(dense_model, tmp_path):
    model = load_model(dense_model)
    tiles = np.random.default_rng(0).integers(0, 256, (2, *model.metadata.input.shape), np.uint8)
    graph = to_int8(model.content, list(tiles), "tensorrt")
    assert not [n for n in graph.graph.node if n.op_type == "QuantizeLinear" and "/head/" in n.name]
    (tmp_path / "int8.onnx").write_bytes(graph.SerializeToString())
    code = "from edge_runtime import load_model\ntensorrt.describe_tensorrt()\n"
    code += "for path in sys.argv[1:]:\n"
    code += "    print('bytes', tensorrt.build_engine(load_model(path)).stat().st_size)"
    process = run_with_tensorrt_rtx(
        code, dense_model, dense_model / FP16_FILE, tmp_path / "int8.onnx"
    )
    assert process.returncode == 0, process.stderr
    assert [int(size) > 10**6 for size in re.findall(r"bytes (\d+)", process.stdout)] == [True] * 3


def test_score_writes_one_overlay_for_each_equally_named_file(dense_model, tmp_path):
    rng = np.random.default_rng(3)
    for name in "ab":
        (tmp_path / "in" / name).mkdir(parents=True)
        cv2.imwrite(str(tmp_path / "in" / name / "part.png"), draw_part("speck", rng)[0])
    options = "--jsonl", "--overlays", tmp_path / "out"
    process = run_trainer("score", dense_model, tmp_path / "in", *options)
    boxes = [json.loads(line)["box"] for line in process.stdout.splitlines()]
    for name, (x, y, width, height) in zip(["part", "part.2"], boxes, strict=True):
        overlay = cv2.imread(str(tmp_path / "out" / f"{name}.heat.png")).astype(int)
        assert (overlay[..., 2] - overlay[..., 0])[y + height // 2, x + width // 2] > 10
    assert "outside" in run_trainer("score", dense_model, tmp_path, *options, status=1).stderr


def test_distance_keeps_outline_of_detected_defect_and_names_undetected_one_unknown():
    outputs, distances = torch.zeros(1, 3, 16, 64), torch.ones(1, 1, 4, 16)
    outputs[:, 0], outputs[:, 1] = -6, 1
    outputs[:, 0, 6:9, 6:9], distances[..., 1:3, 1:3], distances[..., 1:3, 12:14] = 5, 9, 9
    fusion = Fusion(0.5, -4, 1, 1, novelty_gain=1, unknown_label=1)
    evidence, novelty = fuse_maps(outputs, distances, fusion)
    assert torch.equal(evidence[0, 0] > 0, outputs[0, 0] > 0)
    assert evidence[0, 0, 7, 7] > evidence[0, 1, 7, 7]
    assert evidence[0, 1, 7, 52] > 0 > evidence[0, 0, 7, 52]
    assert novelty[..., 48:56].max() == 9
    assert novelty[..., :32].max() <= 1


@pytest.mark.parametrize(("part_count", "minimum", "maximum"), [(3, 0, 0.25), (200, 0.5, 0.85)])
def test_weight_of_heads_grows_with_defect_count(part_count, minimum, maximum):
    rng, is_defect = np.random.default_rng(0), np.arange(400) < part_count
    logits, distances = rng.normal(-4 + 8 * is_defect), rng.normal(10 + is_defect)
    assert minimum < fit_fusion(logits, distances, is_defect, part_count, -1).weight <= maximum


def test_offsets_keep_good_class_likeliest_for_good_parts():
    rng, labels = np.random.default_rng(0), np.arange(1000) < 200
    logits = np.column_stack([np.zeros(1000), rng.normal(3 + 5 * labels)])
    scale, offsets = fit_offsets(logits, np.eye(2)[labels.astype(int)], 0, per_class=True)
    predictions = (logits * scale + offsets).argmax(1)
    assert predictions[~labels].mean() < 0.01
    assert predictions[labels].mean() > 0.94
