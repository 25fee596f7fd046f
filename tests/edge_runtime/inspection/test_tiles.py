"""A tiled model whose evidence is the brightest pixel of each cell, for exact expected values."""

import math

import cv2
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_runtime.inspection.heatmap import overlay
from edge_runtime.inspection.inspector import Inspector
from edge_runtime.inspection.tiles import pool_evidence, predict, predict_batch
from edge_runtime.model.input_spec import InputSpec, Tiling
from edge_runtime.model.model_file import ClassInfo, Metadata, Reference, create_model
from tests.support.tiny_model import add_sensor_noise

PATCH, MARGIN = 8, 5
GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
spots (uint8[N, 43, 59, 1] tiles)
=> (float[N, 2] logits, float[N, 2, 4, 6] evidence, float[N] novelty)
<int64[2] first = {5, 5}, int64[2] last = {-6, -6}, int64[2] axes = {2, 3}, float none = {0},
 float[2, 1, 1, 1] gain = {0, 0.1}, float[2] bias = {0, -18}>
{
    pixels = Cast<to = 1>(tiles)
    planes = Transpose<perm = [0, 3, 1, 2]>(pixels)
    core = Slice(planes, first, last, axes)
    peaks = MaxPool<kernel_shape = [8, 8], strides = [8, 8]>(core)
    evidence = Conv(peaks, gain, bias)
    logits = ReduceMax<axes = [2, 3], keepdims = 0>(evidence)
    peak = ReduceMax<axes = [1], keepdims = 0>(logits)
    novelty = Mul(peak, none)
}
"""


# As in released models: the novelty is that of the darkest patch which is not all zero.
DARKNESS_GRAPH = GRAPH.replace("float none", "float one = {1}, float white = {255}, float none")
DARKNESS_GRAPH = DARKNESS_GRAPH.replace(
    "novelty = Mul(peak, none)",
    """inside = Min(peaks, one)
    darkness = Sub(white, peaks)
    masked = Mul(darkness, inside)
    novelty = ReduceMax<axes = [1, 2, 3], keepdims = 0>(masked)""",
)


def create_inspector(graph=GRAPH, **tiling):
    tiling = Tiling(**{"scale": 1, "patch": PATCH, "margin": MARGIN, "strongest": 1} | tiling)
    spec = InputSpec(43, 59, 1, tiling=tiling)
    black = Reference(
        cv2.imencode(".png", np.zeros(spec.shape, np.uint8))[1].tobytes(), [0, -18], 0
    )
    classes = [ClassInfo("good", 1), ClassInfo("spot", 2)]
    metadata = Metadata(classes=classes, good="good", input=spec, references=[black])
    return Inspector(create_model(onnx.parser.parse_model(graph), metadata, "spots.onnx"), "cpu")


INSPECTOR = create_inspector()


def create_frame(height, width):
    return add_sensor_noise(np.full((height, width), 100.0))


@given(st.integers(1, 150), st.integers(1, 700))
def test_stitched_evidence_equals_untiled_evidence(height, width):
    image = np.random.default_rng(0).integers(0, 256, (height, width, 1), np.uint8)
    padded = np.pad(image[..., 0], [(0, -height % PATCH), (0, -width % PATCH)])
    peaks = padded.reshape(-1, PATCH, padded.shape[1] // PATCH, PATCH).max((1, 3))
    prediction = predict(INSPECTOR.backend.run, image, INSPECTOR.model.metadata)
    np.testing.assert_allclose(prediction.evidence[1], 0.1 * peaks - 18, atol=1e-4)


@given(st.integers(0, 98), st.integers(0, 204))
def test_single_pixel_defect_is_rejected_and_boxed_anywhere(y, x):
    frame = create_frame(99, 205)
    frame[y, x] = 255
    finding = INSPECTOR.inspect(frame)
    left, top, width, height = finding.box
    assert finding.verdict == "reject"
    assert left <= x < left + width <= 205
    assert top <= y < top + height <= 99
    assert max(width, height) <= PATCH


def test_long_strip_spans_batches_and_gives_one_verdict():
    strip = create_frame(64, 30_000)
    assert (INSPECTOR.inspect(strip).verdict, INSPECTOR.inspect(strip).box) == ("pass", None)
    strip[60, 29_990] = 255
    assert INSPECTOR.inspect(strip).box == (29_984, 56, 8, 8)


def test_box_is_in_frame_pixels_at_half_scale():
    frame = create_frame(200, 400)
    frame[100:104, 300:304] = 255
    assert create_inspector(scale=0.5).inspect(frame).box == (288, 96, 16, 16)


@pytest.mark.parametrize(
    ("level", "small", "large"),
    [(140, "pass", "pass"), (200, "reject", "review"), (255, "reject", "reject")],
)
def test_area_bias_without_offsets_turns_reject_into_review_only(level, small, large):
    inspector = create_inspector(largest=64 * 64, growth=5 / math.log(100))
    for side, verdict in ((64, small), (640, large)):
        frame = create_frame(side, side)
        frame[9, 9] = level
        assert inspector.inspect(frame).verdict == verdict


@pytest.mark.parametrize(
    ("level", "small", "large"),
    [(140, "pass", "pass"), (205, "reject", "pass"), (255, "reject", "reject")],
)
def test_area_correction_with_offsets_lets_large_good_frame_pass(level, small, large):
    inspector = create_inspector(largest=64 * 64, growth=5 / math.log(100), offsets=(0, -1))
    for side, verdict in ((64, small), (640, large)):
        frame = create_frame(side, side)
        frame[9, 9] = level
        assert inspector.inspect(frame).verdict == verdict


@given(st.lists(st.tuples(st.integers(1, 99), st.integers(1, 150)), max_size=4))
def test_predict_batch_equals_separate_predictions(sizes):
    rng, run, metadata = np.random.default_rng(0), INSPECTOR.backend.run, INSPECTOR.model.metadata
    images = [rng.integers(0, 256, (*size, 1), np.uint8) for size in sizes]
    for image, actual in zip(images, predict_batch(run, images, metadata), strict=True):
        np.testing.assert_equal(actual, predict(run, image, metadata))


@given(st.integers(0, 6), st.integers(0, 12))
def test_novelty_excludes_padding_and_includes_black_patches_of_the_image(row, column):
    inspector, image = create_inspector(DARKNESS_GRAPH), np.full((50, 100, 1), 100, np.uint8)
    run, metadata = inspector.backend.run, inspector.model.metadata
    assert predict(run, image, metadata).novelty == pytest.approx(155, rel=0.01)
    image[row * PATCH : (row + 1) * PATCH, column * PATCH : (column + 1) * PATCH] = 0
    assert predict(run, image, metadata).novelty == pytest.approx(254, rel=0.01)


def test_frame_over_pixel_limit_is_a_fault(caplog):
    assert INSPECTOR.inspect(np.zeros((4097, 8192), np.uint8)).reason == "resolution"
    assert "at most 33,554,432" in caplog.text


def test_empty_class_pools_all_cells():
    evidence = np.array([[[9, 1, 2, 0]]] * 2, np.float32)
    assert pool_evidence(evidence, 2, ["dent", "Empty"]) == [5.5, 3]


def test_overlay_tints_only_the_defect():
    frame = create_frame(90, 130)
    frame[44, 124] = 255
    blue, _, red = cv2.split(overlay(INSPECTOR.examine(frame)).astype(np.int16))
    assert (red - blue)[43, 123] > 50
    assert not (red - blue)[:, :110].any()
