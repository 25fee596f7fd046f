"""What commit 2616e34 stored opens whole, and gives the same verdicts.

tests/stored_formats/generate.py wrote the archive with that commit.
"""

import hashlib
import json
import os
import shutil
from collections import Counter
from datetime import timedelta

import pytest

import edge_runtime
from calibration.manifest import read_manifest
from edge_runtime.client import Client, NoReply, Search
from edge_runtime.datasets.dataset import load_dataset
from tests.support.processes import BIN, RunningProcess, find_free_port, wait_until
from tests.support.tiny_model import ROOT, TIMEOUT_S


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Unpack the archive into the working directory, and return what the release reported."""
    shutil.unpack_archive(ROOT / "tests/stored_formats/2616e34.zip", tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads((tmp_path / "expected.json").read_text())


@pytest.fixture
def client(expected, tmp_path):
    """A client of a station that runs on the stored settings and state directory."""
    # deployments.json identifies the configured model by the digest of its absolute path.
    old_digest, new_digest = (
        hashlib.sha256(os.fsencode(f"{root}/classifier/model.onnx")).hexdigest()[:16]
        for root in ("/tmp/stored-formats", tmp_path.resolve())
    )
    deployments = tmp_path / "state/deployments.json"
    assert old_digest in deployments.read_text()
    deployments.write_text(deployments.read_text().replace(old_digest, new_digest))

    publish, control = (f"tcp://127.0.0.1:{find_free_port()}" for _ in range(2))
    options = "--config", "station.toml", "--publish", publish, "--control", control
    station = RunningProcess([BIN / "edge-infer", *options], tmp_path / "station.log")

    def is_ready():
        assert station.process.poll() is None, station.log
        try:
            with Client(control, timeout_s=1) as probe:
                return probe.status().heartbeat.ready
        except NoReply:
            return False

    try:
        wait_until(is_ready, "the station is ready")
        with Client(control, timeout_s=TIMEOUT_S) as client:
            yield client
    finally:
        station.end()


@pytest.mark.parametrize("name", ["classifier", "patches", "corrected"])
def test_model_gives_the_released_findings(expected, name):
    if name == "corrected":
        correction = edge_runtime.load_correction("camera.json")
        assert correction.digest == expected["camera_file"]
        path = f"state/models/{expected['deployed']}.onnx"
        inspector = edge_runtime.open_inspector(path, "cpu", correction=correction)
    else:
        inspector = edge_runtime.open_inspector(name, "cpu")
    for file_name, released in expected[name].items():
        finding = inspector.inspect_file(f"line/{file_name}")
        for field in ("verdict", "reason", "label", "code"):
            assert getattr(finding, field) == released[field], file_name
        assert finding.probabilities == pytest.approx(released["probabilities"], abs=0.01)


def test_manifest_keeps_every_image(expected):
    images = read_manifest(edge_runtime.load_model("classifier").path.parent).images
    assert len({image.digest for image in images}) == 160
    assert {image.label for image in images} == {"good", "pits", "scratch", "stain"}
    assert {image.split for image in images} == {"train", "choose", "calibrate"}


def test_state_directory_keeps_journal_archive_deployments_and_drift(client, expected, tmp_path):
    [drift_path] = tmp_path.glob("state/drift-*.json")
    baseline = json.loads(drift_path.read_text())["baseline"]
    assert baseline

    results = list(client.replay())
    assert [result.verdict for result in results] == expected["verdicts"]
    assert all(result.context == {"lot": "A7"} for result in results)
    margin = timedelta(minutes=1)
    buckets = client.counts(results[0].captured_at - margin, results[-1].captured_at + margin)
    counts = sum((Counter(bucket.verdicts) for bucket in buckets), Counter())
    assert counts == Counter(expected["verdicts"])
    [hit] = client.search(Search(kept=True, context={"lot": "A7"})).hits
    assert hit.result.seq == expected["kept"]
    assert client.image(expected["kept"])[1].startswith(b"\x89PNG")

    assert client.status().heartbeat.product == "hinge"
    assert client.select("bracket").heartbeat.model == expected["deployed"]
    result = client.trigger(1)
    assert (result.seq, result.verdict) == (len(results) + 1, expected["verdicts"][0])
    assert result.camera_file == expected["camera_file"]
    assert json.loads(drift_path.read_text())["baseline"] == baseline
    assert client.rollback().heartbeat.model == edge_runtime.load_model("classifier").digest


def test_decisions_export_the_released_labels(expected, tmp_path):
    RunningProcess(
        [BIN / "edge-ctl", "labels", "--state", "screen"], tmp_path / "labels.log"
    ).finish()
    dataset = load_dataset(tmp_path / "reviewed/labels.csv")
    labels = {
        path.name.partition("-")[0]: dataset.classes[label_counts.argmax()]
        for path, label_counts in zip(dataset.paths, dataset.label_counts, strict=True)
    }
    assert labels == expected["labels"]
