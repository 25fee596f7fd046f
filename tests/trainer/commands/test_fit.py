import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import timm
import torch

from calibration.manifest import read_manifest
from edge_runtime import Inspector, load_model
from examples.synthetic import draw_surface
from tests.support.commands import TINY, TRAINER, get_true_label, run_trainer
from tests.support.tiny_model import TIMEOUT_S
from trainer.commands.fit import OUTPUT_FILES
from trainer.training.backbone import load_backbone


def test_station_classifies_held_out_images_despite_wrong_labels(fitted, surfaces, tmp_path):
    station = subprocess.run(
        [
            *(TRAINER.with_name("edge-infer"), "--model", fitted[0], "--source", surfaces / "test"),
            *("--state", tmp_path, "--publish", "tcp://127.0.0.1:*", "--jsonl"),
            *("--control", "tcp://127.0.0.1:*"),
        ],
        capture_output=True,
        check=True,
    )
    results = [json.loads(line) for line in station.stdout.splitlines()]
    assert len(results) == 40
    assert sum(result["label"] == get_true_label(result["source"]) for result in results) >= 39
    passed = [get_true_label(result["source"]) for result in results if result["verdict"] == "pass"]
    assert set(passed) == {"good"}


def test_unknown_defects_and_blank_frames_never_pass(fitted):
    inspector, random = Inspector(load_model(fitted[0])), np.random.default_rng(5)
    for index in range(10):
        image = draw_surface("good", random, 96)
        for x in range(4 + index, 96, 16):
            cv2.rectangle(image, (x, 20 + index), (x + 6, 70), 200, 1)
        finding = inspector.inspect(image)
        assert (finding.verdict, finding.reason) == ("review", "unfamiliar")
    for level in (3, 140, 253):
        blank = random.normal(level, 0.5, (96, 96)).clip(0, 255).astype(np.uint8)
        assert inspector.inspect(blank).verdict == "fault"


def test_fit_writes_all_files_and_deletes_cache(fitted):
    out, process = fitted
    assert {path.name for path in out.iterdir()} == {
        *("model.onnx", "model.fp16.onnx", "weights.safetensors"),
        *("manifest.json", "report.html", "suspects.csv"),
    }
    assert list(out.parent.iterdir()) == [out]
    assert process.stdout == ""
    assert process.stderr.index("broken.JPG") < process.stderr.index("Training")
    assert "agrees with PyTorch" in process.stderr


def test_suspects_list_planted_labels(fitted, surfaces):
    with (fitted[0] / "suspects.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    planted = {str(p) for p in surfaces.glob("train/*/*.png") if get_true_label(p) != p.parent.name}
    assert len(planted) == 48
    assert len(planted ^ {row["path"] for row in rows}) <= 2
    assert sum(row["likely_label"] != get_true_label(row["path"]) for row in rows) <= 1


def test_test_directory_is_excluded_from_training(fitted):
    splits = {(r.split, "/test/" in r.path) for r in read_manifest(fitted[0]).images}
    assert splits == {("train", False), ("choose", False), ("calibrate", False), ("test", True)}


def test_onnx_graph_accepts_any_batch_and_evidence_averages_to_logits(fitted):
    graph = onnx.load(fitted[0] / "model.onnx")
    onnx.checker.check_model(graph, full_check=True)
    assert (graph.ir_version, graph.opset_import[0].version) == (8, 17)
    tiles = np.stack(
        [draw_surface("pits", np.random.default_rng(n), 96)[..., None] for n in range(3)]
    )
    session = onnxruntime.InferenceSession(fitted[0] / "model.onnx")
    logits, evidence = session.run(["logits", "evidence"], {"tiles": tiles})
    assert evidence.shape == (3, 4, 9, 9)
    np.testing.assert_allclose(evidence.mean((2, 3)), logits, atol=1e-3)


def test_fine_tuning_changes_only_top_block(fitted):
    trained = safetensors.torch.load_file(fitted[0] / "weights.safetensors")
    start = load_backbone("inception_v3", "pretrained", 0).copy_trunk(3).state_dict()
    moved = {k.split(".")[0] for k, v in start.items() if not v.equal(trained[f"trunk.{k}"])}
    assert moved == {"10"}


@pytest.mark.parametrize("method", ["progressive", "density-peaks", "total-variation", "plain"])
def test_each_method_learns_from_random_weights(method, tmp_path):
    random = np.random.default_rng(0)
    for name, level in (("dark", 60), ("light", 180)):
        (tmp_path / "data" / name).mkdir(parents=True)
        for index in range(20):
            image = random.normal(level, 20, (32, 32)).clip(0, 255).astype(np.uint8)
            cv2.imwrite(str(tmp_path / "data" / name / f"{index}.png"), image)
    out = tmp_path / "model"
    stderr = run_trainer(
        "fit", tmp_path / "data", "--out", out, "--method", method, "--steps", 60, *TINY
    )
    assert "nothing passes" in stderr.stderr
    assert (
        json.loads(run_trainer("evaluate", out, tmp_path / "data", "--json").stdout)["accuracy"]
        == 1
    )


def test_interrupted_fit_resumes_to_identical_model(few, tmp_path):
    options = "--method", "plain", "--steps", "150", "--batch-size", "8", *TINY
    uninterrupted, out = tmp_path / "uninterrupted", tmp_path / "model"
    run_trainer("fit", few, "--out", uninterrupted, *options)
    run_trainer("fit", few, "--out", out, *options, "--seed", 1, "--steps", 5)
    previous = (out / "model.onnx").read_bytes()
    (out / "notes.txt").write_text("mine")

    with subprocess.Popen([TRAINER, "fit", few, "--out", out, *options]) as run:
        deadline = time.monotonic() + TIMEOUT_S
        while len(list(tmp_path.glob(".model.work/*/*/*.safetensors"))) < 2:  # After pretraining.
            assert run.poll() is None and time.monotonic() < deadline
            time.sleep(0.005)
        run.send_signal(signal.SIGKILL)
    assert (out / "model.onnx").read_bytes() == previous

    assert "Training: resuming at step" in run_trainer("fit", few, "--out", out, *options).stderr
    assert (
        (out / "model.onnx").read_bytes() == (uninterrupted / "model.onnx").read_bytes() != previous
    )
    assert (out / "notes.txt").read_text() == "mine"


def test_distributed_training_matches_single_process(few, tmp_path):
    """With frozen statistics and cached layers, shared gradients equal those of a full batch."""
    torch.manual_seed(0)
    weights = tmp_path / "start.safetensors"
    safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), weights)
    options = *TINY, "--weights", str(weights), "--steps", "12", "--method", "plain"
    run_trainer("fit", few, "--out", tmp_path / "one", *options)
    launch = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
    process = subprocess.run(
        [
            *(sys.executable, *launch, "--nproc-per-node", "2"),
            *("-m", "trainer", "fit", few, "--out", tmp_path / "two", *options),
        ],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=3 * TIMEOUT_S,
    )
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("Wrote") == 1
    one, two = (
        safetensors.torch.load_file(tmp_path / name / "weights.safetensors")
        for name in ("one", "two")
    )
    # The novelty's axes are eigenvectors, whose signs a rounding error can turn.
    one, two = ({k: v for k, v in each.items() if "novelty" not in k} for each in (one, two))
    torch.testing.assert_close(one, two, atol=1e-4, rtol=1e-3)


def test_transformer_backbone_trains_and_exports(few, tmp_path):
    options = "--backbone", "test_vit", "--weights", "random", "--steps", 3, "--batch-size", 4
    run_trainer("fit", few, "--out", tmp_path, *options)
    assert load_model(tmp_path).metadata.input.shape == (160, 160, 1)


def test_input_spec_records_pixel_format_of_single_image(few, tmp_path):
    data = shutil.copytree(few, tmp_path / "data")
    deep = draw_surface("pits", np.random.default_rng(0), 50)[..., None] * np.array(
        [14, 15, 16], np.uint16
    )
    for index in range(60):
        shutil.copy(data / "good" / "good_0.png", data / "good" / f"copy {index}.png")
    cv2.imwrite(str(data / "pits" / "Grübchen 1.TIF"), deep)
    run_trainer("fit", data, "--out", tmp_path / "model", *TINY, "--steps", 3)
    model = load_model(tmp_path / "model")
    assert (model.metadata.input.channels, model.metadata.input.bits) == (3, 12)
    assert Inspector(model).inspect(deep).label
    assert Inspector(model).inspect(deep * 16).verdict == "fault"


def test_refit_keeps_plc_codes_and_deletes_stale_variants(few, tmp_path):
    data, out = shutil.copytree(few, tmp_path / "data"), tmp_path / "model"
    (data / "pits").rename(tmp_path / "pits")
    run_trainer("fit", data, "--out", out, *TINY, "--steps", 3)
    (out / "model.int8.onnx").write_bytes(b"old")
    (tmp_path / "pits").rename(data / "pits")
    run_trainer("fit", data, "--out", out, *TINY, "--steps", 3)
    codes = {info.name: info.code for info in load_model(out).metadata.classes}
    assert codes == {"good": 1, "scratch": 2, "stain": 3, "pits": 4}
    assert not (out / "model.int8.onnx").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--good", "fine"], "'fine'; the classes are good, pits"),
        (["--backbone", "nonesuch"], "timm has no network 'nonesuch'"),
        (["--weights", "nowhere.safetensors"], "--weights nowhere.safetensors is neither"),
        (["--weights", __file__], "does not hold weights for test_resnet"),
        (["--blocks", "3"], "applies to inception_v3 only"),
        (["--max-escape", "5"], "a share between 0 and 1"),
        (["--auditor", "missing", "--steps", "1"], "--auditor missing is neither"),
        (["--ordinal"], "Cannot tell the order"),
        (["--backbone", "inception_v3"], "cannot take 32×32 images"),
    ],
)
def test_invalid_option_is_named_in_error(few, tmp_path, options, message):
    assert (
        message
        in run_trainer("fit", few, "--out", tmp_path / "m", *TINY, *options, status=1).stderr
    )
    assert not (tmp_path / "m").exists()


def test_audit_runs_auditor_and_finds_planted_label(few, tmp_path):
    data = shutil.copytree(few, tmp_path / "data")
    (data / "pits" / "pits_0.png").rename(data / "stain" / "pits_0.png")
    stderr = run_trainer("audit", data, "--out", tmp_path / "audit", "--size", 96).stderr
    assert "Running the auditor" in stderr
    with (tmp_path / "audit" / "suspects.csv").open(encoding="utf-8-sig") as file:
        suspects = [(row["path"], row["likely_label"]) for row in csv.DictReader(file)]
    assert suspects == [(str(data / "stain" / "pits_0.png"), "pits")]


def test_invalid_data_is_named_in_error(few, tmp_path):
    def get_error():
        return run_trainer(
            "fit", tmp_path / "data", "--out", tmp_path / "m", *TINY, status=1
        ).stderr

    assert "does not exist" in get_error()
    shutil.copytree(few / "pits", tmp_path / "data" / "pits")
    assert "only the class 'pits'" in get_error()
    (tmp_path / "data" / "rust").mkdir()
    assert "'rust' is empty" in get_error()
    (tmp_path / "data" / "rust" / "1.png").write_bytes(b"")
    assert "'rust' has no readable image" in get_error()


@pytest.mark.parametrize("name", OUTPUT_FILES)
def test_fit_refuses_to_overwrite_foreign_file(few, tmp_path, name):
    (tmp_path / name).write_text("user content")
    assert name in run_trainer("fit", few, "--out", tmp_path, *TINY, status=1).stderr
    assert (tmp_path / name).read_text() == "user content"


@pytest.mark.parametrize("name", ["report.html", "suspects.csv"])
def test_foreign_file_beside_earlier_output_is_kept(few, model, tmp_path, name):
    for command, directory in (("fit", model), ("audit", tmp_path)):
        (directory / name).write_text("user content")
        assert name in run_trainer(command, few, "--out", directory, status=1).stderr
        assert (directory / name).read_text() == "user content"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_training_is_deterministic(surfaces, tmp_path):
    for name in "ab":
        run_trainer("fit", surfaces, "--out", tmp_path / name, "--device", "cuda")
    assert load_model(tmp_path / "a").digest == load_model(tmp_path / "b").digest
    result = run_trainer("evaluate", tmp_path / "a", surfaces, "--json", "--backend", "cpu")
    assert json.loads(result.stdout)["accuracy"] >= 0.95
