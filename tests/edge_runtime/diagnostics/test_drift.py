"""Drift alarms: none on a steady line, raised once by a persistent change, and cleared."""

import cv2
import numpy as np
import pytest

from edge_runtime.diagnostics.drift import DriftDetector
from edge_runtime.inspection.verdicts import create_fault
from edge_runtime.protocol.messages import Finding
from tests.support.tiny_model import draw_part, write_model

NAMES = ["good", "rust", "stain"]


def generate_findings(
    count, seed=0, mix=(0.9, 0.08, 0.02), novelty=1.0, brightness=120, frames_per_part=1
):
    rng = np.random.default_rng(seed)
    for _ in range(count // frames_per_part):
        label = NAMES[rng.choice(3, p=mix)]
        finding = Finding(
            verdict="pass" if label == "good" else "reject",
            label=label,
            novelty=novelty * rng.lognormal(0, 0.3),
            brightness=rng.normal(brightness, 15),
        )
        yield from [finding] * frames_per_part


def collect_changes(drift, findings):
    return [(c.alarm, c.raised) for finding in findings for c in drift.observe_finding(finding)]


@pytest.mark.parametrize(
    "options", [{"mix": (1, 0, 0)}, {"mix": (0.6, 0.3, 0.1)}, {"frames_per_part": 5}], ids=str
)
def test_steady_line_raises_no_alarm(options):
    assert collect_changes(DriftDetector(NAMES, 20), generate_findings(8000, **options)) == []


@pytest.mark.parametrize(
    ("alarm", "shift"),
    [
        ("novelty", {"novelty": 1.4}),
        ("brightness", {"brightness": 100}),
        ("brightness", {"brightness": 140}),
        ("class_mix", {"mix": (0.7, 0.08, 0.22)}),
    ],
)
def test_persistent_shift_is_raised_once_and_cleared(alarm, shift):
    drift = DriftDetector(NAMES, 20)
    assert (
        collect_changes(
            drift,
            [
                *generate_findings(1000),
                *generate_findings(100, 1, **shift),
                *generate_findings(300, 2),
            ],
        )
        == []
    )
    assert collect_changes(drift, generate_findings(300, 3, **shift)) == [(alarm, True)]
    assert collect_changes(drift, generate_findings(1500, 4, **shift)) == []
    assert collect_changes(drift, generate_findings(500, 5)) == [(alarm, False)]


def test_faults_do_not_affect_reject_run():
    drift, [good], [bad] = (
        DriftDetector(NAMES, 4),
        generate_findings(1, mix=(1, 0, 0)),
        generate_findings(1, mix=(0, 1, 0)),
    )
    assert collect_changes(drift, [bad, bad, bad, good, bad, bad, bad, create_fault("dark")]) == []
    assert collect_changes(drift, [bad, bad, good, bad, bad, bad, bad]) == [("rejects", True)]
    assert collect_changes(drift, 9 * [create_fault("dark")]) == []
    assert collect_changes(drift, 4 * [good]) == [("rejects", False)]


def test_reject_run_alarm_needs_good_class(infer, ctl, parts, model):
    watch = ctl("watch", "--count", 6)
    options = ["--source", parts, "--reject-run", 2]
    infer(*options, "--wait-for-subscribers", 1).finish()
    alarms = [(m["alarm"], m["state"], m["seq"]) for m in watch.finish().messages if "alarm" in m]
    assert alarms == [("rejects", "raised", 3), ("rejects", "cleared", 4)]

    write_model(model / "model.onnx", good=None)
    assert "Alarm" not in infer(*options).finish().log


def test_drift_alarm_persists_until_relearn(infer, ctl, tmp_path):
    for name, count, image in [
        ("day", 1000, draw_part("good")),
        ("dusk", 250, draw_part("good") - [0, 40, 0]),
    ]:
        (tmp_path / name).mkdir()
        content = cv2.imencode(".png", image.astype(np.uint8))[1].tobytes()
        for index in range(count):
            (tmp_path / name / f"{index}.png").write_bytes(content)
    assert "Alarm" not in infer("--source", "day").finish().log

    watch, station = ctl("watch", "--heartbeats"), infer("--source", "dusk", "--loop", "--fps", 500)
    watch.wait_for_message(state="running", alarms=["brightness"])
    station.wait_for_message(frame=400)
    station.process.terminate()
    assert station.finish().log.count("Alarm brightness raised") == 1
    assert "Alarm brightness cleared" in infer("--source", "dusk", "--relearn").finish().log
