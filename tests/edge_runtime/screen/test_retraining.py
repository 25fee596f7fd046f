"""A defect that the model never saw is reviewed, learned, deployed and rejected."""

import json
import shutil

import cv2
import numpy as np
from playwright.sync_api import expect

from calibration.manifest import read_manifest
from examples.synthetic import draw_surface, write_dataset
from tests.support.commands import run_trainer
from tests.support.processes import BIN, RunningProcess
from tests.support.screens import (
    Screen,
    add_class,
    press_decision_key,
    wait_for_images,
    wait_for_word,
)
from tests.support.stations import DIRECTORY_SOURCE, LONG_DEADLINE, Station

SIDE, REVIEW_COUNT = 48, 8
SMALL_NETWORK = "--blocks", 3, "--size", 75, "--steps", 6, "--method", "plain", "--device", "cpu"
NEW_CLASS = "chatter"
"""It sorts first, so a model trained without the running one's codes would renumber every class."""


def draw_chatter(random):
    image = draw_surface("good", random, SIDE)
    centre = [int(value) for value in random.integers(16, 32, 2)]
    for radius in (4, 9, 14, 19):
        cv2.circle(image, centre, radius, [90], 1, cv2.LINE_AA)
    return image


def test_new_defect_is_reviewed_learned_and_rejected(page, tmp_path):
    data, old, new = tmp_path / "data", tmp_path / "old", tmp_path / "new"
    write_dataset(data, count=20, wrong=0, seed=0, side=SIDE)
    shutil.rmtree(data / "stain")
    (data / "good").rename(data / "fine")
    run_trainer("fit", data, "--out", old, "--good", "fine", *SMALL_NETWORK)

    random, station = (
        np.random.default_rng(1),
        Station(tmp_path, *DIRECTORY_SOURCE, *LONG_DEADLINE, "--model", old),
    )
    images = [draw_chatter(random) for _ in range(REVIEW_COUNT + 1)]
    images += [draw_surface(label, random, SIDE) for label in ("scratch", "good")]
    for index, image in enumerate(images):
        cv2.imwrite(str(tmp_path / f"parts/{index}.png"), image)

    with station, Screen(tmp_path, [station.link]) as screen:
        codes = station.start().client.status().classes
        page.goto(screen.url)
        wait_for_word(page, "READY")
        assert {station.client.trigger(n).reason for n in range(REVIEW_COUNT)} == {"unfamiliar"}
        wait_for_word(page, "REVIEW")
        wait_for_images(station, REVIEW_COUNT)

        page.get_by_role("link", name="Review", exact=True).tap()
        expect(page.locator("#waiting")).to_have_text(f"{REVIEW_COUNT} waiting")
        assert page.locator(".classes .primary").count() == 0, "a blind guess is not offered"
        add_class(page, NEW_CLASS)
        for _ in range(REVIEW_COUNT - 1):
            press_decision_key(page, str(len(codes) + 1))
        expect(page.get_by_text("Nothing is waiting")).to_be_visible()
        page.goto("about:blank")

        labels = [BIN / "edge-ctl", "labels", "--state", screen.state]
        RunningProcess(labels, tmp_path / "labels.log", cwd=tmp_path).finish()
        table = tmp_path / "reviewed/labels.csv"
        run_trainer(
            "fit", data, "--corrections", table, "--codes-from", old, "--out", new, *SMALL_NETWORK
        )
        added = [r for r in read_manifest(new).images if r.path.startswith(str(table.parent))]
        assert [(r.label, r.trusted) for r in added] == [(NEW_CLASS, True)] * REVIEW_COUNT

        evaluation = json.loads(
            run_trainer("evaluate", new, table, "--against", old, "--json").stdout
        )
        changes = evaluation["comparison"]["changes"]
        assert len(changes) == REVIEW_COUNT
        assert {(c["running"]["verdict"], c["new"]["label"]) for c in changes} == {
            ("review", NEW_CLASS)
        }

        (status,) = station.ctl("deploy", new).messages
        assert status["classes"] == codes | {NEW_CLASS: max(codes.values()) + 1}
        page.goto(screen.url)
        expect(page.locator(".yield")).to_be_visible()
        unseen = station.client.trigger(100)
        assert (unseen.verdict, unseen.label) == ("reject", NEW_CLASS)
        wait_for_word(page, "REJECT")
        expect(page.locator("#verdict strong")).to_have_text(NEW_CLASS)
        scratched, good = station.client.trigger(101), station.client.trigger(102)
        assert (scratched.verdict, scratched.code) == ("reject", codes["scratch"])
        assert (good.verdict, good.code) == ("pass", codes["fine"])
