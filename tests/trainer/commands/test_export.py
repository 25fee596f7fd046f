import json
import shutil

import pytest

from calibration.manifest import read_manifest
from calibration.recalibration import recalibrate
from calibration.request import Request
from edge_runtime import load_model
from edge_runtime.model.variants import load_variant
from tests.support.commands import TINY, run_trainer
from trainer.commands import export
from trainer.families.classifier import recipe


@pytest.fixture(scope="module")
def exported(fitted, tmp_path_factory):
    directory = shutil.copytree(fitted[0], tmp_path_factory.mktemp("exported") / "model")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(recipe.RECIPES, "student", (14, 120, 1e-3))
        return directory, {o.model.path.name: o for o in export.export(directory, fast=True)}


def test_export_writes_exactly_the_variants_that_pass(exported, surfaces):
    directory, outcomes = exported
    passed = {name for name, outcome in outcomes.items() if not outcome.objections}
    assert {path.name for path in directory.glob("*.onnx")} == passed
    assert passed >= {"model.fp16.onnx", "model.int8-trt.onnx", "model.fast.onnx"}
    for name in passed - {"model.onnx"}:
        assert load_model(directory / name).metadata.parent == load_model(directory).digest
        variant, main = (load_model(directory / file).metadata for file in (name, "model.onnx"))
        assert variant.thresholds.novelty_limit != main.thresholds.novelty_limit
        result = json.loads(run_trainer("evaluate", directory / name, surfaces, "--json").stdout)
        assert (result["accuracy"] >= 0.95, result["defects_passed"]) == (True, 0)


def test_gate_excludes_fitted_and_calibration_images(exported):
    directory, outcomes = exported
    splits = [record.split for record in read_manifest(directory).images]
    train_count, validation_count = splits.count("train"), splits.count("choose")
    assert outcomes["model.int8.onnx"].images == train_count + validation_count - (
        train_count // 4 + 1
    )
    assert outcomes["model.fast.onnx"].images - validation_count in (
        train_count // 7,
        train_count // 7 + 1,
    )


@pytest.mark.parametrize("suffix", ["", ".fp16", ".int8-trt", ".fast"])
def test_tensorrt_builds_every_variant_meant_for_it(exported, build_without_gpu, suffix):
    assert build_without_gpu(exported[0] / f"model{suffix}.onnx").stat().st_size > 100_000


def test_manifest_has_no_absolute_path_and_images_are_found_by_pixels(model, surfaces, own_folders):
    assert surfaces.name not in (model / "manifest.json").read_text()
    assert "--data" in run_trainer("export", model, status=1).stderr
    table = run_trainer("export", model, "--data", surfaces).stdout
    assert all(word in table for word in ("Agreement", "model.fp16.onnx", "model.int8-trt.onnx"))


def test_export_never_undoes_site_calibration(model, surfaces):
    request, fp16_path = Request(0.2, verified=True), model / "model.fp16.onnx"
    recalibrate(model, surfaces, request)
    calibrated = fp16_path.read_bytes()
    assert "calibrated on site" in run_trainer("export", model).stderr
    assert fp16_path.read_bytes() == calibrated
    assert load_variant(model, "tensorrt").path == fp16_path
    assert load_model(model / "model.int8-trt.onnx").metadata.thresholds.pass_at == 1
    recalibrate(model, surfaces, request)
    chosen = load_variant(model, "tensorrt")
    assert chosen.path.name == "model.int8-trt.onnx"
    assert chosen.metadata.calibration["claim"] == "bound"


def test_export_keeps_variant_that_was_calibrated_alone(model, surfaces, monkeypatch):
    monkeypatch.setattr(export, "int8_variant", lambda gate, *_: export.fp16_variant(gate))
    (result,) = recalibrate(model / "model.fp16.onnx", surfaces, Request())
    assert "calibrated on site and is kept" in run_trainer("export", model).stdout
    assert result.model.path.read_bytes() == result.model.content


def test_fit_refuses_max_escape_with_too_few_parts(few, tmp_path):
    options = "--max-escape", "0.1%", "--verified", "--steps", 3, *TINY
    result = run_trainer("fit", few, "--out", tmp_path / "model", *options, status=1)
    assert "at least 2995 defective parts, and there are 30" in result.stderr
    assert not (tmp_path / "model" / "model.onnx").exists()


def test_engine_without_tensorrt_names_the_extra(model):
    if shutil.which("nvidia-smi"):
        pytest.skip("this machine has a GPU")
    assert "tensorrt" in run_trainer("export", model, "--engine", status=1).stderr
