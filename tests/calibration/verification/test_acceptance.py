import json
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import cv2
import msgspec
import numpy as np
import pytest
from typer.testing import CliRunner

from calibration import recalibrate, verify
from calibration.cli import app
from calibration.manifest import (
    ImageRecord,
    Manifest,
    compute_group_digest,
    compute_pixel_digest,
    write_manifest,
)
from calibration.request import Request
from calibration.stats.binomial import estimate_rate
from calibration.verification.acceptance import measure_longest_defect
from edge_runtime import read_image
from edge_runtime.camera.camera_file import CameraFile
from edge_runtime.common.csv_tables import write_table
from tests.support.rendered_parts import Spot, render_part
from tests.support.spot_model import create_spot_model
from tests.support.tiny_model import draw_part, write_model

MARKUP_CLASS = "<script>dent"


@pytest.fixture
def site(tmp_path):
    """20 good and 20 rusty parts, with 3 and 2 errors, and 10 of a class that the model lacks."""
    write_model(tmp_path / "model" / "model.onnx")
    random = np.random.default_rng(0)
    appearances = {
        "good": ["rust"] * 2 + ["good"] * 17,
        "rust": ["good"] * 2 + ["rust"] * 18,
        MARKUP_CLASS: ["stain"] * 10,
    }
    for label, names in appearances.items():
        (tmp_path / "data" / label).mkdir(parents=True)
        for index, name in enumerate(names):
            image = draw_part(name) + random.integers(0, 9, (48, 64, 3), np.uint8)
            cv2.imwrite(str(tmp_path / "data" / label / f"{index}.png"), image)
    (tmp_path / "data" / "good" / "truncated.png").write_bytes(b"\x89PNG")
    return tmp_path


def write_records(model_directory, records):
    settings = {"backbone": "", "blocks": None, "method": "", "seed": 0, "flips": True}
    manifest = Manifest(graph="", request=Request(), calibrated="", images=records, **settings)
    write_manifest(model_directory, manifest)


def run_verify(site, *options, status=0):
    arguments = "verify", site / "model", site / "data", *options
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def test_verify_counts_equal_the_stations(site):
    model_content = (site / "model" / "model.onnx").read_bytes()
    result = json.loads(run_verify(site, "--json", "--report", site / "report.html").stdout)
    output = subprocess.check_output(
        [
            *(Path(sys.executable).with_name("edge-infer"), "--model", site / "model", "--jsonl"),
            *("--source", site / "data", "--state", site / "state"),
            *("--publish", "tcp://127.0.0.1:*", "--control", "tcp://127.0.0.1:*"),
        ]
    )
    results = map(json.loads, output.splitlines())
    expected = Counter((Path(r["source"]).parent.name == "good", r["verdict"]) for r in results)
    assert result["counts"]["escapes"] == expected[False, "pass"] == 2
    assert result["counts"]["false_rejects"] == {"reject": 2, "review": 0, "fault": 1}
    assert (expected[True, "reject"], expected[True, "fault"]) == (2, 1)
    for key, rate in (
        ("escape_rate", estimate_rate(2, 30)),
        ("false_reject_rate", estimate_rate(3, 20)),
    ):
        assert result[key] == {"value": rate.value, "low": rate.low, "high": rate.high}
    detected_counts = {name: entry["detected"] for name, entry in result["classes"].items()}
    assert detected_counts == {"rust": 18, "stain": 0, MARKUP_CLASS: 10}
    assert result["classes"]["stain"]["detection_rate"] is None

    page = (site / "report.html").read_text()
    assert page.count("data:image/jpeg") == 4
    assert all(image["path"] in page for image in result["escapes"] + result["false_rejects"])
    assert result["model"] in page and MARKUP_CLASS not in page
    assert [path.read_bytes() for path in (site / "model").iterdir()] == [model_content]


def test_limits_set_exit_status_and_missing_part_count(site):
    assert "Accepted" in run_verify(site, "--max-escape", "20%", "--max-false-reject", 0.4).stdout
    assert "it takes 94 more" in run_verify(site, "--max-escape", "5%", status=1).stdout
    assert "Not accepted" in run_verify(site, "--max-false-reject", "30%", status=1).stdout


def test_faulted_defects_do_not_meet_max_escape(site):
    for index in range(100):
        (site / "data" / "rust" / f"truncated{index}.png").write_bytes(b"")
    result = verify(site / "model", site / "data", max_escape=0.1)
    assert (result.counts.defective_parts, result.accepted) == (130, False)


def test_training_parts_are_excluded_and_groups_and_masks_are_used(site):
    paths = [site / "data" / "rust" / f"{index}.png" for index in range(20)]
    records = [
        ImageRecord("a/b", compute_pixel_digest(read_image(paths[19])), "train", 0, "", True)
    ]
    write_records(site / "model", records)
    rows = []
    for index, path in enumerate(paths):
        mask = cv2.line(np.zeros((48, 64), np.uint8), (0, 9), (3 * index + 1, 9), 255)
        cv2.imwrite(mask_path := str(site / f"mask{index}.png"), mask)
        rows.append(
            (str(path), "rust", f"part{index if index < 16 else index // 2 * 2}", mask_path)
        )
    write_table(site / "labels.csv", ("path", "label", "group", "mask"), rows)
    result = verify(site / "model", site / "labels.csv", site / "report.html")
    assert (result.seen_in_training, result.images, result.counts.defective_parts) == (1, 18, 17)
    assert (result.agreement.repeated_parts, result.false_reject_rate) == (1, None)
    assert 5 < result.detection_limit.length_px < 11


def test_verify_and_recalibration_apply_rules_and_camera_file(tmp_path):
    (model := tmp_path / "model.onnx").write_bytes(create_spot_model().content)
    (rules := tmp_path / "rules.toml").write_text('[[rule]]\nname = "long"\nmin_length_mm = 1')
    camera = CameraFile(width=160, height=160, mm_per_px=0.05)
    (camera_file := tmp_path / "camera.json").write_bytes(msgspec.json.encode(camera))
    rows = []
    for index, (label, length) in enumerate([("good", 9), ("good", 11), ("pore", 28)]):
        image = render_part(160, [Spot(70, 70, length)], seed=1)[0]
        cv2.imwrite(path := str(tmp_path / f"{index}.png"), image)
        rows.append((path, label, f"part{index}"))
    write_table(table := tmp_path / "labels.csv", ("path", "label", "group"), rows)
    assert verify(model, table).counts.false_reject_count == 2
    result = verify(model, table, camera_file=camera_file, rules=rules)
    (calibrated,) = recalibrate(model, table, Request(), camera_file=camera_file, rules=rules)
    assert result.counts == calibrated.record.counts
    assert (result.counts.false_reject_count, result.counts.escapes) == (0, 0)
    assert result.rules and result.camera_file


def test_verify_excludes_parts_that_set_the_thresholds_or_share_a_training_group(site):
    shutil.move(site / "data" / MARKUP_CLASS, site / "other")
    recalibrate(site / "model", site / "data", Request())
    (site / "data" / "good" / "truncated.png").unlink()
    assert "used to train or calibrate" in run_verify(site, status=1).stderr

    record = ImageRecord("a/b", "", "train", 0, "", True, group_digest=compute_group_digest("p0"))
    write_records(site / "model", [record])
    rows = [(f"other/{index}.png", "stain", f"P{index}") for index in range(3)]
    write_table(site / "labels.csv", ("path", "label", "group"), rows)
    result = verify(site / "model", site / "labels.csv")
    assert (result.seen_in_training, result.counts.defective_parts) == (1, 2)


def test_defect_length_is_longest_extent_of_one_region():
    mask = np.zeros((60, 60), np.uint8)
    mask[55:, 55:] = 1
    assert measure_longest_defect(cv2.line(mask, (0, 0), (30, 40), 1) > 0) == 51


def test_report_never_replaces_another_file(site):
    result = run_verify(site, "--report", site / "model" / "model.onnx", status=1)
    assert "is no acceptance report" in result.stderr
