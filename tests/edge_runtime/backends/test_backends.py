"""The contract that every backend keeps. One that this machine cannot run is skipped by name."""

import os
import subprocess
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

from edge_runtime import Inspector, UserError, load_model
from edge_runtime.backends.factory import open_backend, resolve_backend
from edge_runtime.backends.gpu import describe_gpu
from edge_runtime.backends.onnx_runtime import CPU, CUDA, describe_onnx_runtime, has_cuda
from edge_runtime.backends.tensorrt import describe_tensorrt
from tests.support.tiny_model import (
    BGR,
    SIDE,
    compute_expected_logits,
    compute_expected_novelty,
    draw_part,
)

TILES = np.random.default_rng(0).integers(0, 256, (5, SIDE, SIDE, 3), np.uint8)


@pytest.fixture(params=["cpu", "cuda", "tensorrt"])
def name(request):
    try:
        if request.param == "cuda":
            describe_onnx_runtime(cuda=True)
            describe_gpu()
        elif request.param == "tensorrt":
            describe_tensorrt()
    except UserError as error:
        pytest.skip(f"the {request.param} backend cannot run here: {error}")
    return request.param


@pytest.fixture
def backend(name, model):
    return open_backend(load_model(model), name)


def test_outputs_are_right_for_any_batch_and_memory_layout(backend):
    for tiles in [TILES[:1], TILES, TILES[::-2, :, ::-1, ::-1], TILES[4:]]:
        logits, novelty, _ = backend.run(tiles)
        np.testing.assert_allclose(novelty, compute_expected_novelty(tiles), atol=0.01)
        assert logits.dtype == novelty.dtype == np.float32
        np.testing.assert_allclose(logits, compute_expected_logits(tiles), atol=0.01)


def test_caller_owns_the_result(backend):
    first = backend.run(TILES[:1])
    kept = [output.copy() for output in first]
    backend.run(TILES[1:2])
    np.testing.assert_equal(list(first), kept)


def test_invalid_tiles_raise_and_leave_the_backend_usable(backend):
    for tiles in [TILES.astype(np.float32), TILES[:, :8], TILES[..., :1]]:
        with pytest.raises(Exception, match=r"uint8|invalid dimensions"):
            backend.run(tiles)
    np.testing.assert_allclose(backend.run(TILES).logits, compute_expected_logits(TILES), atol=0.01)


def test_references_replay_and_parts_are_judged(name, model):
    inspector = Inspector(load_model(model), name)
    assert [inspector.inspect(draw_part(label)).label for label in BGR] == list(BGR)


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize(
    ("listed", "message"), [([CPU], "has no CUDA provider"), ([CUDA, CPU], "CUDA did not start")]
)
def test_cuda_never_falls_back_to_the_cpu(model, monkeypatch, listed, message):
    if has_cuda():
        pytest.skip("this ONNX Runtime has CUDA")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: listed)
    with pytest.raises(UserError, match=message):
        open_backend(load_model(model), "auto" if CUDA in listed else "cuda")


def test_tensorrt_is_the_default_where_it_is_installed(monkeypatch):
    installed = SimpleNamespace(__spec__=ModuleSpec("tensorrt", None))
    monkeypatch.setitem(sys.modules, "tensorrt", installed)
    assert resolve_backend("auto") == "tensorrt"
    assert resolve_backend("cpu") == "cpu"


def test_python_api_disables_telemetry_before_onnx_runtime_loads():
    code = (
        "import os, sys, edge_runtime; "
        "print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    )
    environment = {key: value for key, value in os.environ.items() if not key.startswith("ORT_")}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"1 False\n"
