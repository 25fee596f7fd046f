import os
import re
import shutil
import subprocess
import sys

import pytest

from examples.synthetic import write_dataset
from tests.support.tiny_model import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in list_anchors(target), f"{name}#{anchor}"


def test_api_examples_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_dataset(tmp_path / "photos", count=9, wrong=0, seed=0, side=96)
    write_dataset(tmp_path / "checked", count=3, wrong=0, seed=1, side=96)
    shutil.copy("checked/scratch/scratch_0.png", "part.png")
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL):
        exec(code, {})
    accuracy, finding, drawing = capsys.readouterr().out.splitlines()
    assert float(accuracy) > 0.7
    assert finding.split()[1] == "scratch"
    assert drawing == "(96, 96, 3) ['good', 'pits', 'scratch', 'stain']"


def test_demo_takes_photos_through_to_a_subscriber(tmp_path):
    write_dataset(tmp_path / "my photos/train", count=9, wrong=0, seed=0, side=96)
    write_dataset(tmp_path / "my photos/test", count=2, wrong=0, seed=1, side=96)
    process = subprocess.run(
        [sys.executable, "-m", "examples.demo", "my photos"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    received = process.stdout.partition("subscriber.py received")[2]
    verdicts = re.findall(r"-([a-z]+)_\d+\.png\s+(\w+)", received)
    assert len(verdicts) == 8
    assert {label for label, verdict in verdicts if verdict == "pass"} <= {"good"}
    assert ("scratch", "reject") in verdicts
