"""What can be shown of the TensorRT backend without a GPU."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from edge_runtime import Inspector, load_model
from edge_runtime.backends import tensorrt
from edge_runtime.backends.engine_cache import compute_engine_key, get_cached_engine
from edge_runtime.model.model_file import MAIN_FILE, Thresholds
from tests.support.gpu import SimulatedCuda, run_with_tensorrt_rtx, simulate_tensorrt
from tests.support.processes import BIN
from tests.support.tiny_model import (
    SIDE,
    build_tiny_graph,
    compute_expected_logits,
    compute_expected_novelty,
    draw_part,
    write_model,
)


def test_engine_is_built_once_for_a_graph_whatever_its_thresholds(model, build_without_gpu):
    engine = build_without_gpu(model)
    built = engine.stat()
    assert built.st_size > 1000
    write_model(model / MAIN_FILE, thresholds=Thresholds(0.99, 0.6))
    assert build_without_gpu(model) == engine
    assert engine.stat().st_mtime_ns == built.st_mtime_ns


def test_doctor_builds_the_engine_and_fails_when_it_cannot_run(model, address, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    arguments = ["doctor", "--jsonl", "--backend", "tensorrt", "--model", model]
    ctl = "from edge_runtime.cli.ctl import app; app()"
    done = run_with_tensorrt_rtx(ctl, *arguments, "--publish", address)
    checks = {check["name"]: check for check in map(json.loads, done.stdout.splitlines())}
    assert done.returncode == 1
    assert Path(checks["engine"]["detail"]).is_file()
    assert checks["references"]["verdict"] == "fail"
    assert "Building an engine" in done.stderr


def test_refused_graph_is_explained_and_not_cached(model, build_without_gpu):
    graph = build_tiny_graph()
    graph.graph.node.append(onnx.helper.make_node("NoSuchOp", ["logits"], ["unknown"]))
    graph.graph.output[0].name = "unknown"
    with pytest.raises(RuntimeError, match=r"(?s)TensorRT cannot build.*NoSuchOp"):
        build_without_gpu(write_model(model / MAIN_FILE, graph))
    assert not list(Path(os.environ["XDG_CACHE_HOME"]).rglob("*.engine"))


def test_new_weights_device_or_batch_size_need_a_new_engine(model, monkeypatch):
    monkeypatch.setattr(tensorrt, "_run_builder", lambda *_: b"engine")
    engines = set()
    for gain, device, batch_size in [
        (1, "Orin", 1),
        (2, "Orin", 1),
        (2, "Thor", 1),
        (2, "Thor", 4),
    ]:
        monkeypatch.setattr(tensorrt, "describe_tensorrt", device.__str__)
        monkeypatch.setattr(tensorrt, "get_batch_size", lambda _, size=batch_size: size)
        path = write_model(model / MAIN_FILE, build_tiny_graph(gain))
        engines.add(tensorrt.build_engine(load_model(path)))
    assert len(engines) == 4


@pytest.mark.parametrize("content", [b"", b"eng", b"another machine's engine"])
def test_truncated_or_foreign_engine_is_rebuilt(model, content):
    key = compute_engine_key(load_model(model).content, "device", 1)
    get_cached_engine(key, lambda: b"engine").write_bytes(content)
    rebuilt = get_cached_engine(key, lambda: b"rebuilt")
    assert rebuilt.read_bytes() == b"rebuilt"
    assert list(rebuilt.parent.glob("*.engine")) == [rebuilt]


@pytest.fixture
def cuda(monkeypatch):
    """A simulated device, whose first engine is refused and whose batches hold two tiles."""
    runner = pytest.importorskip("edge_runtime.backends.engine_runner")
    cuda, refused_engines = SimulatedCuda(runner.cuda), [b"refused"]
    module = simulate_tensorrt(cuda)
    monkeypatch.setattr(runner, "cuda", cuda)
    for importer in (runner, tensorrt):
        monkeypatch.setattr(importer, "import_tensorrt", lambda: module)
    monkeypatch.setattr(tensorrt, "describe_tensorrt", lambda: "a simulation")
    monkeypatch.setattr(tensorrt, "_get_logger", lambda: None)
    monkeypatch.setattr(tensorrt, "get_batch_size", lambda _: 2)
    monkeypatch.setattr(
        tensorrt,
        "_run_builder",
        lambda model, *_: refused_engines.pop() if refused_engines else model.content,
    )
    return cuda


def test_runner_allocates_once_and_replays_one_graph_for_each_batch_size(model, cuda):
    backend = tensorrt.TensorRt(load_model(model))
    addresses = set(cuda.allocations)
    tiles = np.random.default_rng(0).integers(0, 256, (5, SIDE, SIDE, 3), np.uint8)
    batches = [tiles[:1], tiles, tiles[::-2, :, ::-1], tiles[3:]]
    for batch, outputs in zip(batches, [backend.run(batch) for batch in batches], strict=True):
        np.testing.assert_allclose(outputs.logits, compute_expected_logits(batch), rtol=1e-4)
        np.testing.assert_allclose(outputs.novelty, compute_expected_novelty(batch), rtol=1e-4)
    assert (set(cuda.allocations), len(cuda.graphs)) == (addresses, 2)
    with pytest.raises(ValueError, match="expected uint8"):
        backend.run(tiles.astype(np.float32))
    del backend
    assert not cuda.allocations


def test_cuda_error_or_lost_output_is_a_fault(model, cuda):
    inspector = Inspector(load_model(model), "tensorrt")
    assert inspector.inspect(draw_part("good")).verdict == "pass"
    cuda.status = cuda.cudaError_t.cudaErrorIllegalAddress
    assert inspector.inspect(draw_part("good")).verdict == "fault"
    cuda.status = cuda.cudaError_t.cudaSuccess
    for graph in cuda.graphs:
        graph.clear()
    assert inspector.inspect(draw_part("good")).verdict == "fault"


def test_tensorrt_bindings_have_what_the_runner_calls():
    code = """
trt = tensorrt.import_tensorrt()
trt.ExecutionContextAllocationStrategy.USER_MANAGED, trt.float32
trt.Runtime.deserialize_cuda_engine
trt.ICudaEngine.device_memory_size_v2, trt.ICudaEngine.get_tensor_dtype
assert "strategy" in trt.ICudaEngine.create_execution_context.__doc__
for name in "set_device_memory set_input_shape set_tensor_address execute_async_v3".split():
    getattr(trt.IExecutionContext, name)
"""
    process = run_with_tensorrt_rtx(code)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ('raise ImportError("libnvinfer.so.10 is missing")', 'pip install ".[tensorrt]"'),
        ('__version__ = "8.6.2"', "TensorRT 8.6.2 is too old"),
        ('__version__ = "10.3.0"', "NVIDIA's driver"),
    ],
    ids=["broken", "old", "no GPU"],
)
def test_unusable_tensorrt_stops_the_station(infer, start, parts, tmp_path, module, message):
    (tmp_path / "tensorrt.py").write_text(module)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    station = infer("--source", parts, "--backend", "auto", env=environment)
    build = start(BIN / "edge-ctl", "build", env=environment)
    for command in (station, build):
        assert message in command.finish(1).log
        assert command.lines == []
