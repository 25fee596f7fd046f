"""A located part is inspected in its reference pose, and masks, zones and boxes follow it."""

import cv2
import numpy as np
import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from calibration.camera.part import measure_part
from calibration.cli import app
from edge_runtime import Inspector, load_correction, load_rules, read_image
from edge_runtime.camera.camera_file import CameraFile, Lens, Region
from edge_runtime.camera.correction import Correction
from edge_runtime.datasets.dataset import load_dataset
from edge_runtime.datasets.masks import read_mask
from tests.support.rendered_parts import (
    OUTLINE,
    Spot,
    create_transform,
    render_part,
    sample_spots,
    sample_transform,
)
from tests.support.spot_model import create_spot_model

SIDE = 320
CAMERA = CameraFile(width=SIDE, height=SIDE)
RECTANGLE = np.array([(0.25, 0.3), (0.75, 0.3), (0.75, 0.7), (0.25, 0.7)])


def create_correction(camera=CAMERA, outline=OUTLINE):
    frame = render_part(SIDE, outline=outline)[0]
    return Correction(replace(camera, part=measure_part(frame, None, Correction(camera))))


@pytest.mark.parametrize("outline", [OUTLINE, RECTANGLE], ids=["bracket", "symmetric"])
def test_pose_is_within_a_pixel_and_a_third_of_a_degree(outline):
    correction, random = create_correction(outline=outline), np.random.default_rng(0)
    center = correction.correct_frame(render_part(SIDE, outline=outline)[0]).get_frame_pose()[:2]
    for seed in range(1, 13):
        angle = random.uniform(-1, 1) * (15 if outline is RECTANGLE else 180)
        transform = create_transform(SIDE, random.uniform(-32, 32, 2), angle)
        frame = render_part(SIDE, sample_spots(random, SIDE, 2), transform, seed, outline)[0]
        x, y, actual_angle = correction.correct_frame(frame).get_frame_pose()
        assert np.hypot(*(transform @ (*center, 1) - (x, y))) < 1
        assert actual_angle == pytest.approx(angle, abs=0.3)


def test_missing_or_cut_off_part_is_a_fault():
    inspector = Inspector(create_spot_model(), "cpu", 1, create_correction())
    noise = np.random.default_rng(0).integers(40, 80, (SIDE, SIDE), np.uint8)
    assert inspector.inspect(render_part(SIDE)[0]).verdict == "pass"
    for frame in (noise, np.zeros_like(noise), cv2.circle(noise.copy(), (160, 160), 30, 200, -1)):
        assert inspector.inspect(frame).reason == "no_part"
    for shift, reasons in [(78, {"part_outside"}), (160, {"part_outside", "no_part"})]:
        frame = render_part(SIDE, transform=create_transform(SIDE, (shift, 0)))[0]
        assert inspector.inspect(frame).reason in reasons


def test_boxes_are_in_raw_pixels_through_region_lens_and_pose():
    lens = Lens(SIDE, (150, 170), -0.05, 0)
    correction = create_correction(replace(CAMERA, region=Region(9, 20, 305, 290), lens=lens))
    frame, mask = render_part(SIDE, [Spot(215, 130, 20)], create_transform(SIDE, (-12, 20), 14))
    [defect] = Inspector(create_spot_model(), "cpu", 1, correction).inspect(frame).defects
    assert defect.box == pytest.approx(cv2.boundingRect(mask), abs=1)


def test_scale_zones_mask_and_training_copies_follow_the_part(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cv2.imwrite("reference.png", render_part(SIDE)[0])
    options = "--source reference.png --locate --scale 10mm=60,100,260,100 --ignore 90,170,40,40"
    result = CliRunner().invoke(app, ["camera", *options.split()])
    assert result.exit_code == 0 and "in 1 of 1 frames" in result.output, result.output
    (tmp_path / "rules.toml").write_text(
        '[[rule]]\nname = "seal"\nzone = "seal"\nmin_length_mm = 0.5\n'
        "[zones]\nseal = [[200, 110], [235, 110], [235, 150], [200, 150]]"
    )
    correction, random = load_correction("camera.json"), np.random.default_rng(1)
    inspector = Inspector(create_spot_model(), "cpu", 1, correction, load_rules("rules.toml"))
    ignored, on_seal = Spot(110, 190, 20), Spot(217, 130, 20)
    for _ in range(3):
        transform = sample_transform(random, SIDE)
        assert inspector.inspect(render_part(SIDE, [ignored], transform)[0]).defects == []
        frame = render_part(SIDE, [ignored, on_seal], transform)[0]
        finding = inspector.inspect(frame)
        [defect] = finding.defects
        assert (finding.verdict, finding.rule, defect.zone) == ("reject", "seal", "seal")
        assert defect.length_mm == pytest.approx(1, abs=0.1)

    cv2.imwrite("part.png", frame)
    cv2.imwrite("mask.png", render_part(SIDE, [on_seal], transform)[1])
    (tmp_path / "raw.csv").write_text(
        "path,label,mask\npart.png,pore,mask.png\nreference.png,good,"
    )
    assert CliRunner().invoke(app, ["correct", "raw.csv", "copies"]).exit_code == 0
    dataset = load_dataset(tmp_path / "copies")
    copy = tmp_path / "copies/images/part.png"
    np.testing.assert_array_equal(read_image(copy), correction.apply(frame))
    mask = read_mask(dataset.masks[dataset.paths.index(copy)], correction.output_shape)
    assert cv2.boundingRect(mask.view(np.uint8)) == pytest.approx(defect.image_box, abs=2)
    assert inspector.inspect_file(copy).defects[0].length_mm == defect.length_mm
