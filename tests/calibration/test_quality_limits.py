"""Limits fitted to a product detect a failed camera, and accept the product's own images."""

import cv2
import numpy as np
import pytest

from calibration.quality_limits import fit_quality_limits
from edge_runtime import UserError, open_inspector
from edge_runtime.inspection.image_quality import (
    QUALITY_FAULT_REASONS,
    find_quality_fault,
    measure_quality,
)
from edge_runtime.model.input_spec import InputSpec, to_model_input
from tests.support.tiny_model import add_sensor_noise, draw_part, draw_surface, write_model

INPUT_SPEC = InputSpec(96, 96, 1)
Y, X = np.mgrid[-1:1:96j, -1:1:96j]
VIGNETTE = 1 - 0.15 * (X**2 + Y**2)
FAULTY_FRAMES = [
    ("dark", add_sensor_noise(draw_surface(99, 8))),
    ("saturated", add_sensor_noise(draw_surface(99, 400))),
    ("flat", np.full((96, 96, 3), (0, 135, 0), np.uint8)),
    ("flat", add_sensor_noise(np.full((96, 96), 120), noise=10)),
    ("flat", add_sensor_noise(120 * VIGNETTE)),
    ("blurred", add_sensor_noise(cv2.GaussianBlur(draw_surface(99), (0, 0), 2), noise=0)),
    ("blurred", add_sensor_noise(cv2.GaussianBlur(draw_surface(99), (0, 0), 2), noise=10)),
]


def render_product(seeds, brightness=120):
    return (
        to_model_input(add_sensor_noise(draw_surface(seed, brightness), seed), INPUT_SPEC)
        for seed in seeds
    )


def find_fault(image, limits):
    return find_quality_fault(measure_quality(to_model_input(image, INPUT_SPEC)), limits)


@pytest.mark.parametrize(
    "outliers", [[], [0, 1, 3], [2] * 20], ids=["clean", "noisy", "one colour"]
)
def test_faulty_frame_gives_its_reason_despite_training_outliers(outliers):
    limits = fit_quality_limits(
        [
            *render_product(range(40)),
            *(to_model_input(FAULTY_FRAMES[i][1], INPUT_SPEC) for i in outliers),
        ]
    )
    assert [find_fault(image, limits) for _, image in FAULTY_FRAMES] == [
        reason for reason, _ in FAULTY_FRAMES
    ]
    assert {find_fault(tile, limits) for tile in render_product(range(100, 200))} == {None}
    assert {reason for reason, _ in FAULTY_FRAMES} <= QUALITY_FAULT_REASONS


@pytest.mark.parametrize(("brightness", "default_reason"), [(20, "dark"), (280, "saturated")])
def test_limits_accept_dark_or_shiny_product(brightness, default_reason):
    [tile] = render_product([99], brightness)
    assert find_fault(tile, fit_quality_limits(render_product(range(20)))) == default_reason
    assert find_fault(tile, fit_quality_limits(render_product(range(20), brightness))) is None


@pytest.mark.parametrize("level", [0, 128])
def test_constant_region_is_a_fault(level):
    [tile] = render_product([99])
    tile[40:56, 40:56] = level
    assert find_fault(tile, fit_quality_limits(render_product(range(40)))) == "flat"


def test_limits_accept_black_background_seen_in_training():
    tiles = list(render_product(range(41)))
    for index, tile in enumerate(tiles):
        tile[: 20 + index % 3] = 0
    limits = fit_quality_limits(tiles[:40])
    assert find_fault(tiles[40], limits) is None
    tiles[40][50:80, 40:70] = 0
    assert find_fault(tiles[40], limits) == "flat"


def test_blank_training_set_is_rejected():
    with pytest.raises(UserError, match="one single colour"):
        fit_quality_limits([np.zeros(INPUT_SPEC.shape, np.uint8)])


def test_limits_are_stored_in_the_model_file(tmp_path):
    tiles = [
        to_model_input(add_sensor_noise(draw_part("good"), seed), InputSpec(16, 16, 3))
        for seed in range(20)
    ]
    limited = write_model(tmp_path / "limited.onnx", picture=fit_quality_limits(tiles))
    inspector, dim = open_inspector(limited, "cpu"), draw_part("good") // 5
    assert inspector.inspect(add_sensor_noise(draw_part("good"), 99)).verdict == "pass"
    finding = inspector.inspect(dim)
    assert (finding.verdict, finding.reason, finding.label) == ("fault", "dark", None)
    assert open_inspector(write_model(tmp_path / "plain.onnx"), "cpu").inspect(dim).label == "good"
