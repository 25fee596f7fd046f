"""`edge-calibrate camera` and `correct`, on images from a lens and a lamp with known faults."""

import shutil
import subprocess

import cv2
import msgspec
import numpy as np
import pytest

from calibration.camera.comparison import compare_quality
from calibration.camera.lens import find_corners
from calibration.camera.shading import fit_shading
from calibration.quality_limits import fit_quality_limits
from edge_runtime import UserError, load_correction, open_inspector, read_image
from edge_runtime.inspection.image_quality import measure_quality
from edge_runtime.model.input_spec import InputSpec, to_model_input
from tests.support.processes import BIN
from tests.support.tiny_model import TIMEOUT_S, add_sensor_noise, draw_surface, write_model

WIDTH, HEIGHT, MARGIN = 400, 300, 60
Y, X = np.mgrid[:HEIGHT, :WIDTH].astype(np.float32)
RADIUS2 = ((X - 205) ** 2 + (Y - 148) ** 2) / 250**2
LIGHT = 1 / (1 + 0.35 * RADIUS2) ** 2
SCENE = HEIGHT + 2 * MARGIN, WIDTH + 2 * MARGIN


def render_frame(scene, seed=0):
    """Barrel distortion, by another formula than the one that is fitted, then vignetting."""
    stretch = 1 + 0.12 * RADIUS2
    maps = MARGIN + 205 + (X - 205) * stretch, MARGIN + 148 + (Y - 148) * stretch
    return add_sensor_noise(
        LIGHT * cv2.remap(scene.astype(np.float32), *maps, cv2.INTER_LINEAR), seed, 1
    )


def draw_board(left, top, square=24):
    scene = np.full(SCENE, 220.0)
    squares = np.kron(np.indices((7, 10)).sum(0) % 2, np.ones((square, square)))
    scene[top : top + 7 * square, left : left + 10 * square] = 30 + 190 * squares
    return cv2.GaussianBlur(scene, (0, 0), 0.8)


def measure_distortion(image):
    """How far, in pixels, the board's corners are from a perfect grid."""
    corners = find_corners(image, (9, 6))
    grid = np.array([(x, y, 1) for y in range(6) for x in range(9)])
    return np.abs(grid @ np.linalg.lstsq(grid, corners, rcond=None)[0] - corners).max()


def run_calibrate(directory, *arguments, status=0):
    command = [BIN / "edge-calibrate", *arguments]
    process = subprocess.run(
        command, cwd=directory, capture_output=True, text=True, timeout=TIMEOUT_S
    )
    assert process.returncode == status and "Traceback" not in process.stderr, process.stderr
    return process.stdout + process.stderr


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    directory = tmp_path_factory.mktemp("camera")
    scenes = {
        "blank": 3 * [np.full(SCENE, 200)],
        "boards": [
            draw_board(x, y) for x, y in [(65, 70), (215, 70), (65, 185), (215, 185), (140, 125)]
        ],
        "raw/good": [draw_surface(seed, 120, *SCENE) for seed in range(3)],
    }
    for name, views in scenes.items():
        (directory / name).mkdir(parents=True)
        for seed, scene in enumerate(views):
            cv2.imwrite(str(directory / name / f"{seed}.bmp"), render_frame(scene, seed))
    tiles = [
        to_model_input(add_sensor_noise(draw_surface(seed, 200, *SCENE)), InputSpec(16, 16, 3))
        for seed in range(9)
    ]
    write_model(directory / "model/model.onnx", picture=fit_quality_limits(tiles))
    steps = [
        "--roi",
        "10,5,385,290",
        "--blank",
        "blank",
        "--chessboard",
        "boards",
        "--scale",
        "12mm",
    ]
    return directory, run_calibrate(
        directory, "camera", "--source", "raw", *steps, "--model", "model"
    )


@pytest.fixture
def site(calibrated, tmp_path):
    return shutil.copytree(calibrated[0], tmp_path / "site")


def test_correction_evens_light_and_removes_distortion(calibrated):
    directory, report = calibrated
    correction = load_correction(directory / "camera.json")
    sheet, unseen = render_frame(np.full(SCENE, 150), 9), render_frame(draw_board(80, 90, 30), 9)
    assert sheet.std() > 15 and correction.apply(sheet).std() < 2
    assert measure_distortion(unseen) > 3 and measure_distortion(correction.apply(unseen)) < 0.5
    assert correction.mm_per_px == pytest.approx(0.5, rel=0.01)
    assert "found the board in 5 of 5" in report
    assert "Exposure: 60% of the training images'" in report and "Add light" in report
    assert read_image(directory / "camera.preview.png").shape[0] > 3 * HEIGHT


def test_corrected_copies_equal_the_stations_input(site):
    cv2.imwrite(str(site / "raw/good/small.png"), np.zeros((9, 9), np.uint8))
    assert "1 of 4 images were left out" in run_calibrate(
        site, "correct", "raw", "copies", status=1
    )
    correction = load_correction(site / "camera.json")
    raw, copy = read_image(site / "raw/good/2.bmp"), read_image(site / "copies/good/2.png")
    np.testing.assert_array_equal(copy, correction.apply(raw))
    raw_finding = open_inspector(site / "model", "cpu", correction=correction).inspect(raw)
    copy_finding = open_inspector(site / "model", "cpu").inspect(copy)
    assert copy_finding.box == (0, 0, *copy.shape[1::-1])
    assert raw_finding.box == msgspec.structs.astuple(correction.camera.effective_region)
    assert raw_finding.defects[0].image_box == copy_finding.box
    assert raw_finding.probabilities == copy_finding.probabilities


def test_update_keeps_the_other_steps_and_the_old_file(site):
    old = load_correction(site / "camera.json").camera
    run_calibrate(site, "camera", "--source", "raw", "--roi", "50,50,200,100", "--blank", "blank")
    new = load_correction(site / "camera.json").camera
    assert (new.lens, new.region.width) == (old.lens, 200)
    assert load_correction(site / "camera.previous.json").camera == old


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("camera --source raw --roi 1,2,3", 2, "Got 1,2,3"),
        ("camera --source raw --roi 300,0,200,100", 1, "outside the 400×300 frame"),
        ("camera --source raw --roi 0,0,200,100", 1, "Give --blank again"),
        ("camera --source raw --chessboard blank", 1, "in 0 images"),
        ("camera --source raw --scale 0.05", 2, "Got --scale 0.05"),
        ("camera --source raw --locate", 1, "--part X,Y,W,H"),
        ("camera --source raw --ignore raw/good/0.bmp", 1, "has grey areas"),
        ("camera --source raw --ignore 0,0,400,300", 1, "hides every pixel"),
        ("camera --source raw --gain 2", 1, "on a recording"),
        ("camera --source camera.preview.png", 1, "was measured at 400×300"),
        ("correct raw raw/copies", 1, "training would see both"),
        ("correct raw blank", 1, "is not empty"),
    ],
)
def test_invalid_input_gives_an_error_and_changes_no_file(site, arguments, status, message):
    def read_files():
        return {path: path.read_bytes() for path in site.rglob("*") if path.is_file()}

    before = read_files()
    assert message in run_calibrate(site, *arguments.split(), status=status)
    assert read_files() == before


@pytest.mark.parametrize(
    ("light", "message"),
    [
        (300 * LIGHT, "pure white"),
        (10 * LIGHT, "too dark"),
        (200 * LIGHT**4, "Even out the light"),
        (np.where(RADIUS2 < 0.005, 150, 200), "a mark or an edge"),
    ],
)
def test_unusable_blank_frames_are_rejected(light, message):
    with pytest.raises(UserError, match=message):
        fit_shading([add_sensor_noise(light)], 8)


def test_comparison_distinguishes_exposure_from_focus():
    def get_advice(light):
        readings = compare_quality(
            [measure_quality(add_sensor_noise(light, noise=1)[..., None])], limits
        )
        return [reading.name for reading in readings if reading.advice]

    limits = fit_quality_limits(
        add_sensor_noise(draw_surface(seed), noise=1)[..., None] for seed in range(20)
    )
    assert get_advice(draw_surface(99)) == []
    assert get_advice(draw_surface(99, 70)) == ["Exposure"]
    assert get_advice(cv2.GaussianBlur(draw_surface(99), (0, 0), 0.8)) == ["Focus"]
