import shutil
import subprocess
import sys

import cv2
import msgspec
import numpy as np
import pytest
from typer.testing import CliRunner

from calibration.cli import app
from calibration.manifest import ImageRecord, Manifest, compute_pixel_digest, read_manifest
from calibration.model_calibration import calibrate_on_sample
from calibration.recalibration import recalibrate
from calibration.request import Request
from calibration.sample import Sample, get_calibration_sample
from edge_runtime import Inspector, UserError, load_model, open_inspector, read_image
from edge_runtime.inspection.verdicts import Observation, compute_probabilities
from edge_runtime.model.model_file import Thresholds
from tests.support.tiny_model import add_sensor_noise, draw_part, write_model


@pytest.fixture
def site(tmp_path):
    """A model with a variant, and 20 different images of each class."""
    main = write_model(tmp_path / "model" / "model.onnx")
    write_model(main.with_name("model.int8.onnx"), parent=load_model(main).digest)
    random = np.random.default_rng(0)
    for label in ("good", "rust", "stain"):
        (tmp_path / "data" / label).mkdir(parents=True)
        for index in range(20):
            image = draw_part(label) + random.integers(0, 9, (48, 64, 3), np.uint8)
            cv2.imwrite(str(tmp_path / "data" / label / f"{index}.png"), image)
    return tmp_path


def run_thresholds(site, *options, status=0):
    arguments = ["thresholds", str(site / "model"), str(site / "data"), *options]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_calibration_imports_neither_torch_nor_scipy():
    code = "import sys; from calibration import *; assert not {'torch', 'scipy'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_recalibration_updates_every_variant(site):
    output = run_thresholds(site, "--max-escape", "10%", "--verified")
    assert output.count("At most 10% of defective parts escape, at 95% confidence.") == 2
    inspector = open_inspector(site / "model", "cpu")
    assert inspector.model.path.name == "model.int8.onnx"
    assert inspector.model.metadata.calibration["claim"] == "bound"
    assert inspector.inspect_file(site / "data/good/3.png").verdict == "pass"
    assert cv2.imread(str(site / "model" / "calibration.png")).std() > 0


def test_refused_recalibration_leaves_model_unchanged(site):
    before = (site / "model" / "model.onnx").read_bytes()
    assert "at least 2995 defective parts" in run_thresholds(
        site, "--max-escape", "0.001", status=1
    )
    (site / "data" / "good").rename(site / "good")
    assert "no 'good' parts" in run_thresholds(site, status=1)
    shutil.rmtree(site / "data")
    shutil.copytree(site / "good", site / "data" / "good")
    assert "no defective parts" in run_thresholds(site, status=1)
    assert (site / "model" / "model.onnx").read_bytes() == before


def test_copies_and_training_images_do_not_count(site):
    shutil.copytree(site / "data" / "rust", site / "data" / "rust" / "again")
    seen_digests = [
        compute_pixel_digest(read_image(path)) for path in (site / "data" / "stain").iterdir()
    ]
    images = [ImageRecord("", digest, "train", 0, "stain", True) for digest in seen_digests]
    settings = {"backbone": "", "blocks": None, "method": "", "seed": 0, "flips": True}
    manifest = Manifest(graph="", request=Request(), calibrated="", images=images, **settings)
    (site / "model" / "manifest.json").write_bytes(msgspec.json.encode(manifest))
    output = run_thresholds(site)
    assert "Escapes: 0 of 20 defective parts" in output
    assert "These are estimates" in output


def test_frames_of_one_part_count_once(site):
    for index in range(20):
        frame = add_sensor_noise(read_image(site / "data/rust/0.png"), index, 0.5)
        cv2.imwrite(str(site / "data" / "rust" / f"{index + 1}.png"), frame)
    record = recalibrate(site / "model", site / "data", Request(0.1, verified=True))[0].record
    assert (record.defective_parts, record.claim, record.escape.value) == (21, None, 0)


def test_faulted_images_set_no_limit_and_are_no_evidence(site):
    before = recalibrate(site / "model", site / "data", Request())[0]
    for index, label in enumerate(["good", "stain", "rust"]):
        cv2.imwrite(
            str(site / "data" / label / f"white{index}.png"),
            np.full((48, 64), 250 + index, np.uint8),
        )
    after = recalibrate(site / "model", site / "data", Request())[0]
    assert after.model.metadata.thresholds == before.model.metadata.thresholds
    assert (after.record.defective_parts, after.record.counts.false_rejects["fault"]) == (40, 1)
    assert "white2.png: flat" in "".join(after.format_figures())


def test_good_only_model_is_recalibrated_without_defects_or_on_unknown_ones(site):
    write_model(site / "model" / "model.onnx", calibration={"defective_parts": 0})
    shutil.rmtree(site / "data" / "rust")
    (site / "data" / "stain").rename(site / "dent")
    record = recalibrate(site / "model", site / "data", Request())[0].record
    assert (record.good_parts, record.escape) == (20, None)
    (site / "dent").rename(site / "data" / "dent")
    record = recalibrate(site / "model", site / "data", Request())[0].record
    assert (record.defective_parts, record.counts.escapes) == (20, 0)


def test_out_of_fold_outputs_set_threshold_and_anomalies_are_counted_apart(site):
    def create_record(name, split, label, **fields):
        return ImageRecord(str(site / "data" / name), "", split, hash(name), label, True, **fields)

    records = [
        create_record("good/0.png", "calibrate", "good"),
        create_record("absent", "train", "rust", logits=[6.0, 0.0, -9.0]),
        create_record("suspect", "train", "stain", given_label="good", logits=[0.0, 0.0, 9.0]),
        create_record("rust/0.png", "choose", "stain", given_label="rust"),
        create_record("in-sample", "train", "rust"),
    ]
    sample = get_calibration_sample(records, "good")
    result = calibrate_on_sample(load_model(site / "model"), sample, Request())
    assert (sample.labels, result.record.counts.escapes) == (["good", "rust", "stain", "rust"], 0)
    assert (result.record.defective_parts, result.record.suspect_stops) == (2, 1)
    assert "false rejects are 1 of 2 good parts" in "".join(result.format_figures())
    metadata = result.model.metadata
    expected = compute_probabilities(records[1].logits, metadata.temperature)[0]
    assert metadata.thresholds.pass_at == expected > 0.9


def test_out_of_fold_defect_is_stopped_by_the_model_file_too(site):
    paths = [site / "data" / "good" / f"{index}.png" for index in range(2)]
    out_of_fold = {1: Observation([0.0, 5.0, 0.0], 1.0)}
    sample = Sample(paths, ["good", "rust"], np.arange(2), out_of_fold=out_of_fold)
    model = calibrate_on_sample(load_model(site / "model"), sample, Request()).model
    assert Inspector(model).inspect_file(paths[1]).verdict != "pass"


def test_fewer_defects_never_loosen_thresholds(site):
    previous = Thresholds(0.99999, 0.5, 1.2)
    record = {"defective_parts": 50}
    main = write_model(site / "model" / "model.onnx", thresholds=previous, calibration=record)
    exported = Thresholds(1.0, 0.5, 1.2)
    write_model(
        main.with_name("model.int8.onnx"), parent=load_model(main).digest, thresholds=exported
    )
    for _ in range(2):
        for result in recalibrate(site / "model", site / "data", Request()):
            metadata = result.model.metadata
            assert (metadata.temperature, metadata.thresholds.pass_at) == (1, previous.pass_at)
            assert metadata.thresholds.novelty_limit <= previous.novelty_limit
            assert "rest on 50 defective parts" in "".join(result.format_figures())
    bounded = recalibrate(site / "model", site / "data", Request(0.1))[0].model.metadata
    assert bounded.thresholds.pass_at < previous.pass_at


def test_faulted_defect_alone_does_not_permit_recalibration(site):
    shutil.rmtree(site / "data" / "stain")
    for path in (site / "data" / "rust").iterdir():
        path.write_bytes(b"")
    assert "no defective parts that can be inspected" in run_thresholds(site, status=1)


def test_manifest_of_later_format_asks_for_upgrade(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format": 3}')
    with pytest.raises(UserError, match=r"format 3.*Upgrade edge-inspect"):
        read_manifest(tmp_path)
