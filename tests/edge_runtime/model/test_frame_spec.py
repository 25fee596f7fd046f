"""A model inspects only frames of the size, channels and camera file that it was trained on."""

import cv2
import numpy as np
import pytest
from msgspec import UNSET
from msgspec.structs import replace

from calibration.camera.corrected_copies import correct_directory
from edge_runtime import UserError, load_model, open_inspector, read_image
from edge_runtime.camera.camera_file import CameraFile, Region
from edge_runtime.camera.controls import Controls
from edge_runtime.camera.correction import Correction
from edge_runtime.inspection.verdicts import decide_verdict
from edge_runtime.model.frame_spec import (
    add_camera_stamps,
    check_frame_size,
    fit_frame_spec,
    require_camera_file,
)
from tests.support.spot_model import create_spot_model
from tests.support.tiny_model import draw_part, write_model

GOOD = draw_part("good")


def open_trained_inspector(directory, sizes, inputs=(GOOD,)):
    frames = fit_frame_spec([], sizes, inputs)
    return open_inspector(write_model(directory / "model.onnx", frames=frames), "cpu")


@pytest.mark.parametrize("size", [(48, 640), (64, 48), (96, 128), (48, 50), (480, 640)])
def test_other_frame_size_is_a_fault_despite_an_outlier(tmp_path, size, caplog):
    inspector = open_trained_inspector(tmp_path, [(48, 64)] * 99 + [(600, 800)])
    for height, width in [(48, 64), (49, 64), (600, 800)]:
        assert inspector.inspect(draw_part("good", height, width)).verdict == "pass"
    finding = inspector.inspect(draw_part("good", *size))
    assert (finding.verdict, finding.reason) == ("fault", "resolution")
    assert f"{size[1]}×{size[0]}" in caplog.text and "widths of 63 to 65" in caplog.text
    observation = inspector.observe(draw_part("good", *size))
    assert decide_verdict(observation, inspector.model.metadata) == finding


def test_variable_training_sizes_admit_unseen_sizes_of_that_distribution(tmp_path):
    sizes = np.random.default_rng(0).integers((230, 100), (400, 600), (300, 2))
    inspector = open_trained_inspector(tmp_path, sizes[:100])
    assert {inspector.inspect(draw_part("good", *size)).verdict for size in sizes[100:]} == {"pass"}
    assert inspector.inspect(draw_part("good", 1080, 1920)).reason == "resolution"


def test_grey_frame_is_a_fault_unless_the_model_was_trained_on_grey(tmp_path):
    grey = cv2.cvtColor(GOOD, cv2.COLOR_BGR2GRAY)
    grey_bgr = cv2.merge([grey] * 3)
    colour_only = open_trained_inspector(tmp_path, [(48, 64)], [GOOD] * 99 + [grey_bgr])
    format_1 = write_model(tmp_path / "old.onnx", format=1, frames=UNSET)
    for inspector in (colour_only, open_inspector(format_1, "cpu")):
        assert {inspector.inspect(frame).reason for frame in (grey, grey_bgr)} == {"pixel_format"}
    mixed = open_trained_inspector(tmp_path, [(48, 64)], [GOOD, grey_bgr])
    assert mixed.inspect(grey).label is not None


def test_model_requires_the_camera_file_of_its_training_images(tmp_path):
    (tmp_path / "raw").mkdir()
    cv2.imwrite(str(tmp_path / "raw/a.png"), GOOD)
    camera = CameraFile(width=64, height=48, region=Region(0, 0, 32, 48))
    shifted = Correction(replace(camera, region=Region(32, 0, 32, 48)))
    correct_directory(tmp_path / "raw", tmp_path / "first", Correction(camera))
    correct_directory(tmp_path / "raw", tmp_path / "second", shifted)
    np.testing.assert_array_equal(read_image(tmp_path / "first/a.png"), GOOD[:, :32])
    frames = fit_frame_spec([tmp_path / "first/a.png"], [(48, 32)], [GOOD])
    path = write_model(tmp_path / "model.onnx", frames=frames)

    brighter = Correction(replace(camera, controls=Controls(exposure=5)))
    assert open_inspector(path, "cpu", correction=brighter).inspect(GOOD).verdict == "pass"
    with pytest.raises(UserError, match="another camera file"):
        open_inspector(path, "cpu", correction=shifted)
    with pytest.raises(UserError, match="corrected with a camera file"):
        require_camera_file(load_model(path), None)
    write_model(path, frames=add_camera_stamps(frames, [tmp_path / "second/a.png"]))
    assert open_inspector(path, "cpu", correction=shifted).inspect(GOOD).verdict == "pass"


def test_tiled_model_accepts_any_frame_but_a_binned_one():
    metadata = replace(create_spot_model().metadata, frames=fit_frame_spec([], [(600, 200)], []))
    for shape in [(600, 170), (3000, 4000)]:
        check_frame_size(np.empty(shape, np.uint8), metadata)
    with pytest.raises(UserError, match="100×300"):
        check_frame_size(np.empty((300, 100), np.uint8), metadata)
