import json
import os
import re
import shutil
import subprocess

import cv2
import pytest

from edge_runtime.common.csv_tables import write_table
from tests.support.commands import TINY, TRAINER, run_trainer
from tests.support.rendered_parts import Spot, render_part
from tests.support.spot_model import create_spot_model


def test_evaluate_uses_test_subset(fitted, surfaces):
    result = json.loads(run_trainer("evaluate", fitted[0], surfaces, "--json").stdout)
    assert (result["images"], result["seen_in_training"], result["defects_passed"]) == (40, 0, 0)
    assert result["accuracy_interval"][0] < 0.95 <= result["accuracy"]


def test_evaluate_matches_by_name_and_counts_faults_as_wrong(fitted, surfaces, tmp_path):
    shutil.copytree(surfaces / "test" / "scratch", tmp_path / "SCRATCH")
    (tmp_path / "SCRATCH" / "cut.png").write_bytes(b"")
    result = json.loads(run_trainer("evaluate", fitted[0], tmp_path, "--json").stdout)
    assert result["accuracy"] == pytest.approx(10 / 11)
    assert result["classes"]["pits"]["sensitivity"] is None
    (tmp_path / "SCRATCH").rename(tmp_path / "dent")
    assert "'dent'" in run_trainer("evaluate", fitted[0], tmp_path, status=1).stderr


def test_evaluate_counts_escapes_and_warns_of_training_images(fitted, surfaces):
    result = run_trainer("evaluate", fitted[0], surfaces / "train", "--json")
    assert "were trained on" in result.stderr
    assert 8 <= json.loads(result.stdout)["defects_passed"] <= 12  # Mislabelled good parts.
    lines = run_trainer("evaluate", fitted[0], surfaces / "train").stdout.splitlines()
    assert [line.split(":")[0] for line in lines[:2]] == ["Escapes", "False rejects"]
    assert json.loads(result.stdout)["escapes"][0]["path"] in "".join(lines)
    assert lines[-1].startswith("Not yet proven")


def test_score_keeps_order_and_continues_after_missing_file(fitted, surfaces):
    files = [
        surfaces / "test" / name for name in ("stain/stain_1.png", "no.png", "pits/pits_0.png")
    ]
    lines = run_trainer("score", fitted[0], *files, "--jsonl", status=1).stdout.splitlines()
    results = [json.loads(line) for line in lines]
    assert [result["source"] for result in results] == list(map(str, files))
    assert [result["label"] for result in results] == ["stain", None, "pits"]
    assert "score" not in results[0]


def test_watch_rescores_saved_file(fitted, surfaces, tmp_path):
    image_path = shutil.copy(surfaces / "test/stain/stain_1.png", tmp_path / "image_path.png")
    command = ["timeout", "90", TRAINER, "score", fitted[0], image_path, "--jsonl", "--watch"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
        try:
            assert json.loads(watcher.stdout.readline())["label"] == "stain"
            shutil.copy(surfaces / "test/pits/pits_1.png", tmp_path / "new").replace(image_path)
            assert json.loads(watcher.stdout.readline())["label"] == "pits"
        finally:
            watcher.terminate()


def test_ordinal_model_gives_expected_grade(few, tmp_path):
    grades = {"good": "10", "pits": "2", "stain": "1"}
    rows = [(str(p), grade) for name, grade in grades.items() for p in (few / name).iterdir()]
    write_table(tmp_path / "grades.csv", ("path", "label"), rows)
    model_directory = tmp_path / "model"
    run_trainer(
        "fit",
        tmp_path / "grades.csv",
        "--out",
        model_directory,
        "--ordinal",
        "--steps",
        5,
        *TINY,
    )
    result = json.loads(
        run_trainer("score", model_directory, few / "pits" / "pits_0.png", "--jsonl").stdout
    )
    assert list(result["probabilities"]) == ["1", "2", "10"]
    expected = sum(int(grade) * p for grade, p in result["probabilities"].items())
    assert result["score"] == pytest.approx(expected, abs=1e-4)
    assert (
        "Mean absolute error"
        in run_trainer("evaluate", model_directory, tmp_path / "grades.csv").stdout
    )


def test_score_escapes_file_name_that_stdout_cannot_encode(fitted, surfaces, tmp_path):
    image = shutil.copy(surfaces / "test/pits/pits_0.png", tmp_path / "\u5212\u75d5.png")
    environment = os.environ | {"PYTHONIOENCODING": "iso-8859-1"}
    output = subprocess.check_output([TRAINER, "score", fitted[0], image], env=environment)
    assert rb"\u5212\u75d5.png: reject" in output


def test_score_applies_rules_and_prints_defect_sizes(tmp_path):
    (model := tmp_path / "model.onnx").write_bytes(create_spot_model().content)
    (rules := tmp_path / "rules.toml").write_text('[[rule]]\nname = "long"\nmin_length_px = 20')
    cv2.imwrite(path := str(tmp_path / "part.png"), render_part(160, [Spot(70, 70, 10)], seed=1)[0])
    assert ": reject" in run_trainer("score", model, path).stdout
    output = run_trainer("score", model, path, "--rules", rules).stdout
    assert re.search(r": pass.*by the rule 'long'\n  pore: (9|10|11) px long", output)
