"""Installing as a user does, into new environments outside the checkout: `make test-install`."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from examples.synthetic import write_dataset
from tests.support.tiny_model import ROOT

pytestmark = pytest.mark.install

PACKAGES = "calibration", "edge_runtime", "export", "trainer"


def run_process(directory, *command, status=0, **variables):
    environment = {**os.environ, **variables}
    environment.pop("PYTHONPATH", None)
    process = subprocess.run(
        list(map(str, command)), cwd=directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode == status, process.stdout + process.stderr
    return process


def install_requirement(directory, name, requirement):
    run_process(directory, sys.executable, "-m", "venv", name)
    pins = "--constraint", ROOT / "constraints.txt"
    run_process(directory, f"{name}/bin/pip", "install", "--no-compile", *pins, requirement)
    return directory / name / "bin"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Holds `source`, a git repository of the working tree's files, and the wheel built from it."""
    home = tmp_path_factory.mktemp("home")
    for name in (*PACKAGES, "pyproject.toml", "README.md", "LICENSE"):
        (home / "source").mkdir(exist_ok=True)
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, home / "source" / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        else:
            shutil.copy(ROOT / name, home / "source")
    author = "-c", "user.name=test", "-c", "user.email=test@localhost"
    for command in (["init"], ["add", "."], [*author, "commit", "--message", "Source"]):
        run_process(home / "source", "git", *command)
    run_process(home, sys.executable, "-m", "pip", "wheel", "--no-deps", "./source")
    yield home
    shutil.rmtree(home)


def test_wheel_holds_every_template_and_page_file(home):
    tracked = run_process(home / "source", "git", "ls-files", *PACKAGES).stdout.split()
    with zipfile.ZipFile(next(home.glob("*.whl"))) as wheel:
        assert set(tracked) - set(wheel.namelist()) == set()


def test_workstation_without_internet_trains_for_a_station_without_pytorch(home):
    from huggingface_hub import hf_hub_download

    weights = hf_hub_download("timm/inception_v3.tv_in1k", "model.safetensors")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(home / "nothing")}
    write_dataset(home / "photos", count=20, wrong=0, seed=0, side=96)

    trainer = (
        install_requirement(home, "workstation", f"{next(home.glob('*.whl'))}[train]") / "trainer"
    )
    fit = trainer, "fit", "photos", "--blocks", 3, "--steps", 12
    assert "give it as --weights" in run_process(home, *fit, status=1, **offline).stderr
    run_process(home, *fit, "--weights", weights, **offline)
    assert "model.int8-trt.onnx" in run_process(home, trainer, "export", "model", **offline).stdout

    line = install_requirement(
        home, "line", f"edge-inspect[cpu] @ git+file://localhost{home / 'source'}"
    )
    assert (
        "No module named"
        in run_process(home, line / "python", "-c", "import torch", status=1).stderr
    )
    sockets = "--publish", "ipc://results", "--control", "ipc://control", "--state", "state"
    station = run_process(
        home, line / "edge-infer", "--source", "photos/scratch", "--jsonl", *sockets
    )
    labels = [json.loads(result)["label"] for result in station.stdout.splitlines()]
    assert len(labels) == 20
    assert labels.count("scratch") >= 18
    assert "[train]" in run_process(home, line / "trainer", "fit", "photos", status=1).stderr
