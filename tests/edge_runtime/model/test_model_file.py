"""Model files, the choice of variant, and the replay that guards the first verdict."""

import json

import msgspec
import numpy as np
import onnx
import pytest

from edge_runtime import Inspector, UserError, load_model, open_inspector
from edge_runtime.backends.onnx_runtime import OnnxRuntime
from edge_runtime.inspection.self_test import (
    decode_reference_tile,
    run_self_test,
    summarize_evidence,
)
from edge_runtime.model.model_file import (
    FAST_FILE,
    FP16_FILE,
    INT8_FILE,
    INT8_TRT_FILE,
    MAIN_FILE,
    METADATA_KEY,
)
from edge_runtime.model.variants import load_variant
from tests.support.tiny_model import (
    GAIN,
    build_tiny_graph,
    build_tiny_metadata,
    draw_part,
    write_model,
)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 3, "novelty": 1}, "Upgrade edge-inspect"),
        ({"thresholds": {"pass_at": 0.9, "reject_at": 0.5}}, "missing field `novelty_limit`"),
        ({"novelty": 1}, "unknown field `novelty`"),
        ({"thresholds": {"pass_at": -1}}, "pass_at"),
        ({"temperature": 0}, "temperature"),
        ({"good": "ok"}, "'ok' is not among"),
        ({"classes": 3 * [{"name": "good", "code": 1}]}, "appears twice"),
    ],
)
def test_invalid_metadata_is_rejected(model, changes, message):
    graph = build_tiny_graph()
    metadata = {**msgspec.to_builtins(build_tiny_metadata()), **changes}
    onnx.helper.set_model_props(graph, {METADATA_KEY: json.dumps(metadata)})
    onnx.save(graph, model / MAIN_FILE)
    with pytest.raises(UserError, match=message):
        load_model(model)


@pytest.mark.parametrize("name", msgspec.to_builtins(build_tiny_metadata()))
def test_missing_metadata_field_is_refused(tmp_path, name):
    graph, metadata = build_tiny_graph(), msgspec.to_builtins(build_tiny_metadata())
    del metadata[name]
    onnx.helper.set_model_props(graph, {METADATA_KEY: json.dumps(metadata)})
    onnx.save(graph, tmp_path / MAIN_FILE)
    with pytest.raises(UserError, match=f"missing .*`{name}`"):
        load_model(tmp_path)


def test_foreign_or_truncated_file_is_rejected(model):
    original = (model / MAIN_FILE).read_bytes()
    for content in [build_tiny_graph().SerializeToString(), b"", original[:100], original[:-1]]:
        (model / MAIN_FILE).write_bytes(content)
        with pytest.raises(UserError, match="corrupt or was not written by `trainer fit`"):
            load_model(model)


@pytest.mark.parametrize(
    ("backend", "present", "expected"),
    [
        ("cpu", [FP16_FILE, INT8_FILE, INT8_TRT_FILE, FAST_FILE], INT8_FILE),
        ("cpu", [FP16_FILE, INT8_TRT_FILE, FAST_FILE], MAIN_FILE),
        ("cuda", [FP16_FILE, INT8_FILE, INT8_TRT_FILE], FP16_FILE),
        ("tensorrt", [FP16_FILE, INT8_FILE, INT8_TRT_FILE], INT8_TRT_FILE),
        ("tensorrt", [FP16_FILE, INT8_FILE], FP16_FILE),
        ("tensorrt", [INT8_FILE, FAST_FILE], MAIN_FILE),
    ],
)
def test_load_variant_selects_the_fastest_for_the_backend(model, backend, present, expected):
    for name in present:
        write_model(model / name, parent=load_model(model).digest)
    assert load_variant(model, backend).path.name == expected
    assert load_model(model).path.name == MAIN_FILE
    for name in [MAIN_FILE, *present]:
        assert load_variant(model / name, backend).path.name == name


def test_station_logs_the_selected_and_the_stale_variant(model, parts, infer):
    variant = load_model(write_model(model / INT8_FILE, parent=load_model(model).digest))
    station = infer("--source", parts).finish()
    assert f"Running model/{INT8_FILE} with ONNX Runtime" in station.log
    assert station.messages[0]["model"] == variant.digest

    retrained = load_model(write_model(model / MAIN_FILE, good=None))
    station = infer("--source", parts).finish()
    assert f"Warning: Ignoring model/{INT8_FILE}" in station.log
    assert station.messages[0]["model"] == retrained.digest


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"graph": build_tiny_graph(1.05 * GAIN)}, "does not reproduce the reference outputs"),
        ({"graph": build_tiny_graph(float("nan"))}, "off by nan"),
        ({"graph": build_tiny_graph(novelty_gain=0.4)}, "the novelty is off by 0.2"),
        ({"references": []}, "has no reference images"),
    ],
)
def test_self_test_failure_prevents_opening(model, changes, message):
    write_model(model / MAIN_FILE, **changes)
    with pytest.raises(UserError, match=message):
        open_inspector(model, "cpu")


@pytest.mark.parametrize(
    ("stores_evidence", "corrupt", "message"),
    [
        (True, lambda out: out._replace(evidence=out.evidence[..., ::-1]), "1: the evidence"),
        (False, lambda out: out._replace(evidence=0 * out.evidence), "1: the evidence"),
        (False, lambda out: out._replace(evidence=np.nan * out.evidence), "evidence is off by nan"),
        (False, lambda out: out._replace(logits=out.logits[::-1]), "batch size 4: a logit"),
    ],
)
def test_self_test_checks_evidence_and_batches(tmp_path, stores_evidence, corrupt, message):
    backend, metadata = OnnxRuntime(build_tiny_graph().SerializeToString()), build_tiny_metadata()
    run, references = backend.run, metadata.references
    for index, reference in enumerate(references if stores_evidence else []):
        evidence = summarize_evidence(
            run(decode_reference_tile(reference, metadata)[None]).evidence[0]
        )
        references[index] = msgspec.structs.replace(reference, evidence=evidence)
    model = load_model(write_model(tmp_path / MAIN_FILE, references=references))
    run_self_test(backend, model, frame_count=4)
    backend.run = lambda tiles: corrupt(run(tiles))
    with pytest.raises(UserError, match=message):
        run_self_test(backend, model, frame_count=4)


def test_backend_exception_gives_a_fault(model, monkeypatch):
    inspector = Inspector(load_model(model), "cpu")
    assert inspector.inspect(draw_part("good")).verdict == "pass"

    def run(tiles):
        raise RuntimeError("the device is lost")

    monkeypatch.setattr(inspector.backend, "run", run)
    finding = inspector.inspect(draw_part("good"))
    assert (finding.verdict, finding.reason) == ("fault", "error")


def test_inspect_file_faults_on_an_unreadable_file(model, parts):
    inspector = open_inspector(model, "cpu")
    assert inspector.inspect_file(parts / "part2.png").label == "rust"
    assert inspector.inspect_file(parts / "absent.png").reason == "unreadable"
