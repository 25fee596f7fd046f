"""Write 2616e34.zip: every format that commit 2616e34 stores, from synthetic images.

This script uses that commit's modules, so run it with a checkout of it on PYTHONPATH:

    PYTHONPATH=CHECKOUT python tests/stored_formats/generate.py
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import msgspec
import safetensors.torch
import timm
import torch

import edge_runtime
import trainer
from edge_runtime.client import Client, NoReply
from edge_runtime.review.decisions import Decisions
from examples.synthetic import write_set

ARCHIVE = Path(__file__).resolve().with_name("2616e34")
ROOT = Path("/tmp/stored-formats")
"""The manifest and deployments.json depend on absolute paths, so the test knows this one."""
BIN = Path(sys.executable).parent
CONTROL = f"ipc://{ROOT}/control"
TRIGGER_COUNT = 1010
"""Enough frames for a drift baseline."""
SETTINGS = """\
station = "line1"
source = "line"
loop = true
state = "state"
backend = "cpu"
threads = 1
triggered = true
deadline_ms = 15000

[products.bracket]
model = "classifier"
camera_file = "camera.json"

[products.hinge]
model = "patches"
"""


@timm.models.register_model
def fixture_resnet(pretrained=False, **options):
    return timm.create_model("test_resnet", pretrained, channels=(8, 8, 16, 16), **options)


def train_models():
    write_set(Path("photos"), count=40, wrong=0, seed=0, side=64)
    options = {"backbone": "fixture_resnet", "device": "cpu"}
    trainer.fit("photos", "classifier", trainer.Settings(weights="random", size=64, **options))
    torch.manual_seed(0)
    safetensors.torch.save_model(timm.create_model("fixture_resnet"), "backbone.safetensors")
    settings = trainer.Settings(weights="backbone.safetensors", evidence="patches", **options)
    trainer.fit("photos", "patches", settings)
    shutil.copytree("classifier", "deployed")
    write_set(Path("checked"), count=10, wrong=0, seed=2, side=64)
    subprocess.run([BIN / "edge-calibrate", "thresholds", "deployed", "checked"], check=True)


def run_station():
    Path("station.toml").write_text(SETTINGS)
    addresses = ["--publish", f"ipc://{ROOT}/publish", "--control", CONTROL]
    station = subprocess.Popen([BIN / "edge-infer", "--config", "station.toml", *addresses])
    with Client(CONTROL, timeout_s=30) as client, Decisions(Path("screen")) as decisions:
        while True:
            try:
                if client.status().heartbeat.ready:
                    break
            except NoReply:
                pass
        client.deploy(ROOT / "deployed")
        client.set_context({"lot": "A7"})
        results = [client.trigger(index) for index in range(TRIGGER_COUNT)]
        client.select("hinge")
        time.sleep(5)
        first, second, third = [result for result in results if result.verdict == "reject"][:3]
        for result, label in [(first, "pits"), (second, None), (third, "good"), (third, "dent")]:
            decisions.decide(result, label, client.image(result.seq)[1])
        decisions.decide(first, "stain", client.image(first.seq)[1])
        decisions.undo(5)
        client.keep(first.seq)
        expected = {
            "deployed": results[0].model,
            "camera_file": results[0].camera_file,
            "verdicts": [result.verdict for result in results],
            "kept": first.seq,
            "labels": {first.seq: "pits", third.seq: "dent"},
        }
    station.terminate()
    station.wait()
    return expected


def inspect_images(model, camera_file=None):
    correction = camera_file and edge_runtime.load_correction(camera_file)
    inspector = edge_runtime.open_inspector(model, "cpu", correction=correction)
    return {path.name: inspector.inspect_file(path) for path in sorted(Path("line").glob("*.png"))}


def main():
    ROOT.mkdir()
    os.chdir(ROOT)
    train_models()
    write_set(Path("test"), count=3, wrong=0, seed=1, side=64)
    Path("line").mkdir()
    for path in Path("test").glob("*/*.png"):
        path.rename(Path("line", path.name))
    Path("blank").mkdir()
    shutil.copy("line/good_0.png", "blank")
    blank = edge_runtime.read_image("blank/good_0.png") // 64 + 180
    Path("blank/good_0.png").write_bytes(edge_runtime.images.encode(blank, ".png"))
    camera = ["camera", "--source", "line", "--roi", "0,0,64,64", "--blank", "blank"]
    subprocess.run([BIN / "edge-calibrate", *camera], check=True)
    expected = run_station() | {
        "classifier": inspect_images("classifier"),
        "patches": inspect_images("patches"),
        "corrected": inspect_images("deployed", "camera.json"),
    }
    Path("expected.json").write_bytes(msgspec.json.encode(expected))
    for name in ("photos", "checked", "test", "blank", "deployed"):
        shutil.rmtree(name)
    for pattern in ("*.safetensors", "*.html", "*.fp16.onnx", "*.preview.png", "calibration.png"):
        for path in ROOT.rglob(pattern):
            path.unlink()
    for path in Path("state/archive").glob("*/*"):
        if int(path.stem) > 12:
            path.unlink()
    shutil.make_archive(str(ARCHIVE), "zip", ROOT)
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    main()
