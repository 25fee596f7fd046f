import csv
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from edge_runtime import load_model
from edge_runtime.common.csv_tables import write_table
from edge_runtime.datasets.dataset import load_dataset
from tests.support.commands import get_true_label, run_trainer
from trainer.report.page import list_corrections

MARKUP_CLASS = '=<img src=x onerror="alert(1)">, ü'


@pytest.fixture(scope="module")
def page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        yield browser.new_context(offline=True).new_page()
        browser.close()


def read_suspects(directory):
    with (directory / "suspects.csv").open(encoding="utf-8-sig") as file:
        return {row["path"]: row for row in csv.DictReader(file)}


def save_corrections(page, path):
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(path)


def test_training_report_leads_with_observed_errors_and_works_offline(fitted, page):
    page.goto((fitted[0] / "report.html").as_uri())
    counts = load_model(fitted[0]).metadata.calibration["counts"]
    assert page.inner_text(".figures p b") == f"0 of {counts['defective_parts']}"
    assert page.inner_text(".conclusion") in fitted[1].stderr
    assert "tier" not in page.inner_text("body")
    page.click("text=Details for the engineer")
    text = page.inner_text("body")
    for expected in ("Inspectors call", "Sensitivity", "tier 3", "not be read", "relabelled"):
        assert expected in text
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.locator("article").count() == len(read_suspects(fitted[0])) > 40


def test_corrections_survive_reload_second_round_and_copy_of_data(surfaces, page, tmp_path):
    data = shutil.copytree(surfaces, tmp_path / "data")
    paths = sorted(path.relative_to(data) for path in data.glob("train/*/*.png"))
    rows = [(str(p), MARKUP_CLASS if p.parent.name == "stain" else p.parent.name) for p in paths]
    rows += [(f"test/pits/pits_{index}.png", "") for index in range(3)]
    duplicate = str(shutil.copy(data / "train/pits/pits_40.png", data / "duplicate.png"))
    write_table(data / "labels.csv", ("path", "label"), [*rows, ("duplicate.png", "good")])
    output, corrections = tmp_path / "audit", tmp_path / "corrections.csv"
    audit = "audit", data / "labels.csv", "--out", output, "--work", tmp_path / "work"
    run_trainer(*audit)
    suspects = read_suspects(output)
    assert suspects[suspects[duplicate]["duplicate_of"]]["duplicate_of"] == duplicate
    assert f"'{MARKUP_CLASS}" in {row["likely_label"] for row in suspects.values()}

    def find_card(path):
        return page.locator(f"article[data-path='{Path(path).relative_to(data)}']")

    page.goto((output / "report.html").as_uri())
    assert page.locator("img[src=x]").count() == 0
    assert page.is_disabled("#save")
    kept = next(path for path in suspects if get_true_label(path) == "scratch")
    changed = next(path for path in suspects if get_true_label(path) == "stain")
    find_card(kept).locator("button").first.click()
    find_card(changed).locator("button").last.click()
    page.reload()
    save_corrections(page, corrections)
    run_trainer(*audit, "--corrections", corrections)
    assert not {kept, changed} & set(read_suspects(output))

    page.reload()
    find_card(data / "test/pits/pits_0.png").locator("select").select_option("pits")
    save_corrections(page, corrections)
    dataset = load_dataset(data.rename(tmp_path / "moved") / "labels.csv", [corrections])
    trusted = dataset.select_rows(dataset.trusted.nonzero()[0])
    labels = [trusted.classes[index] for index in trusted.label_counts.argmax(1)]
    assert dict(zip((path.name for path in trusted.paths), labels, strict=True)) == {
        Path(kept).name: suspects[kept]["given_label"].lstrip("'"),
        Path(changed).name: MARKUP_CLASS,
        "pits_0.png": "pits",
    }


def test_earlier_corrections_keep_their_masks_and_classes(few, tmp_path):
    for index, name in enumerate(["image", "pits", "stain"]):
        cv2.imwrite(str(tmp_path / f"{name}.png"), 255 * np.eye(48, k=index, dtype=np.uint8))
    header = "path", "label", "group", "mask"
    rows = [("image.png", label, "part", f"{label}.png") for label in ("pits", "stain")]
    write_table(tmp_path / "reviewed.csv", header, rows)
    expected = load_dataset(few, [tmp_path / "reviewed.csv"])
    write_table(tmp_path / "saved.csv", header, list_corrections(expected))
    actual = load_dataset(few, [tmp_path / "saved.csv"])
    assert (actual.masks, actual.groups) == (expected.masks, expected.groups)
    assert [len(actual.masks[row]) for row in np.flatnonzero(actual.trusted)] == [2]
