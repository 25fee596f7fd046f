"""The anomaly family, trained on good parts among which 5% are defective."""

import csv
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from edge_runtime import UserError, open_inspector
from tests.support.commands import TINY, run_trainer
from tests.support.rendered_parts import Spot, render_part
from trainer.commands.fit import fit
from trainer.tiled.geometry import MARGIN, choose_tile_size, list_scales
from trainer.tiled.tail import estimate_tail_level, estimate_tail_scale
from trainer.tiled.trunk import STRIDES, Trunk
from trainer.training.backbone import load_backbone

SIDE = 112
SPOT = Spot(45, 48, 14)
CONTAMINATED = {7, 23, 41}


@pytest.fixture(scope="module")
def anomaly_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("good_only")
    (directory / "data" / "good").mkdir(parents=True)
    for seed in range(60):
        image, _ = render_part(SIDE, [SPOT] * (seed in CONTAMINATED), seed=seed)
        cv2.imwrite(str(directory / "data" / "good" / f"{seed}.png"), image)
    process = run_trainer("fit", directory / "data", "--out", directory / "model")
    assert "Model family: anomaly" in process.stderr
    return directory / "model"


def test_good_parts_pass_and_the_contaminating_defect_is_boxed(anomaly_model):
    inspector = open_inspector(anomaly_model, "cpu")
    good = [inspector.inspect(render_part(SIDE, seed=seed)[0]) for seed in range(100, 120)]
    assert sum(finding.verdict == "pass" for finding in good) >= 18
    finding = inspector.inspect(render_part(SIDE, [SPOT], seed=100)[0])
    x, y, width, height = finding.box
    assert (finding.verdict, finding.label) == ("reject", "anomaly")
    assert finding.defect_score > max(other.defect_score for other in good)
    assert x <= SPOT.x <= x + width
    assert y <= SPOT.y <= y + height


def test_contaminated_images_are_the_suspects(anomaly_model):
    with (anomaly_model / "suspects.csv").open(encoding="utf-8-sig") as file:
        assert {int(Path(row["path"]).stem) for row in csv.DictReader(file)} == CONTAMINATED


def test_forced_family_names_its_unmet_requirement(anomaly_model, tmp_path):
    options = "--out", tmp_path / "model", *TINY, "--evidence", "anomaly"
    process = run_trainer("fit", anomaly_model.with_name("data"), *options, status=1)
    assert "An anomaly or dense model needs" in process.stderr


def test_empty_class_beside_good_parts_is_refused(tmp_path):
    rng = np.random.default_rng(0)
    for name, count in (("good", 12), ("empty", 3)):
        (directory := tmp_path / "data" / name).mkdir(parents=True)
        for index in range(count):
            cv2.imwrite(str(directory / f"{index}.png"), rng.integers(0, 256, (64, 64), np.uint8))
    with pytest.raises(UserError, match="cannot learn the class 'empty'"):
        fit(tmp_path / "data", tmp_path / "model")


@pytest.mark.parametrize("name", ["efficientnet_lite0.ra_in1k", "inception_v3"])
def test_trunk_cells_are_centred_on_multiples_of_their_stride(name):
    tiles = torch.full((2, 193, 193, 1), 128, dtype=torch.uint8)
    tiles[1, 93:100, 93:100] = 0
    features = Trunk(load_backbone(name, "pretrained", 0))(tiles)
    for maps, stride in zip(features, STRIDES, strict=True):
        change = (maps[1] - maps[0]).square().sum(0)
        assert change.shape == (192 // stride + 1,) * 2
        centre = change.sum(1) @ torch.arange(len(change)).float() / change.sum()
        assert abs(centre - 96 / stride) < 0.75


def test_tile_size_and_scales_suit_the_frames():
    assert choose_tile_size(np.array([[480, 1024]])) == (480 + 2 * MARGIN + 1, 512 + 2 * MARGIN + 1)
    assert list_scales(np.array([[300, 400]]), 10**6) == [1]
    assert list_scales(np.array([[3000, 4000]]), 10**6) == [0.25, 0.5, 1]


def test_tail_model_predicts_maximum_over_larger_area():
    scores = np.random.default_rng(0).gumbel(0, 2, (2000, 50))
    level = estimate_tail_level(scores[:, 0], 0.05) + estimate_tail_scale(scores[:, 0]) * np.log(50)
    assert 0.02 < np.mean(scores.max(1) > level) < 0.08
