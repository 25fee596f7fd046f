"""Fixtures for every package's tests."""

import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.gpu import run_with_tensorrt_rtx

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["PYLON_CAMEMU"] = "0"  # Discovery then uses the emulator, never the network.

settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("repeatable")

BUILD = """
from edge_runtime import load_model
print(tensorrt.build_engine(load_model(sys.argv[1])))
"""


@pytest.fixture
def own_folders(tmp_path_factory, monkeypatch):
    """Keep stations' state and engines out of the user's home."""
    for variable in ("XDG_STATE_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(variable, str(tmp_path_factory.mktemp("home")))


@pytest.fixture
def build_without_gpu(own_folders):
    """A function that builds a model file with `build_engine` and returns the engine's path.

    It raises RuntimeError, with TensorRT's reasons, if the graph is refused.
    """

    def build(model_path: Path) -> Path:
        done = run_with_tensorrt_rtx(BUILD, model_path)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return Path(done.stdout.strip())

    return build
