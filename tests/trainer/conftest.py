"""Small synthetic data, and one model trained on it by the real command."""

import shutil
import subprocess

import pytest

from examples.synthetic import write_dataset
from tests.support.commands import QUICK, TRAINER


@pytest.fixture(scope="session")
def surfaces(tmp_path_factory):
    """train/ with 25% wrong labels, and a clean test/. File names hold the true label."""
    root = tmp_path_factory.mktemp("surfaces")
    write_dataset(root / "train", count=48, wrong=0.25, seed=0, side=96)
    write_dataset(root / "test", count=10, wrong=0, seed=1, side=96)
    (root / "train" / "pits" / "broken.JPG").write_bytes(b"not an image")
    (root / "train" / "pits" / "Thumbs.db").write_bytes(b"")
    return root


@pytest.fixture(scope="session")
def few(tmp_path_factory):
    root = tmp_path_factory.mktemp("few")
    write_dataset(root, count=10, wrong=0, seed=2, side=48)
    return root


@pytest.fixture(scope="session")
def fitted(surfaces, tmp_path_factory):
    """The default method's model directory, and what the command printed."""
    out = tmp_path_factory.mktemp("fitted") / "model"
    done = subprocess.run(
        [TRAINER, "fit", surfaces, "--out", out, *QUICK], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return out, done


@pytest.fixture
def model(fitted, tmp_path):
    """A mutable copy of that directory."""
    return shutil.copytree(fitted[0], tmp_path / "model")
