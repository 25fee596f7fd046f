"""From good parts alone to a model that names and measures a defect, by review and retraining.

    python -m benchmarks.screen_retraining [DIRECTORY]

A browser names each stopped part, and marks it with the true box plus 2 px where the model has
measured none. It needs Playwright and `chromium` on PATH.
"""

import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from playwright.sync_api import sync_playwright

from benchmarks.commands import measure
from tests.support.rendered_parts import render_part, sample_spots
from tests.support.screens import Screen, add_class, wait_for_images
from tests.support.stations import DIRECTORY_SOURCE, LONG_DEADLINE, Station

SIDE = 192
GOOD_COUNT, REVIEW_COUNT, TEST_COUNT = 60, 24, 40
DEFECT_CLASS = "pore"


def review_rejects(screen: Screen, boxes_by_seq: dict[int, Sequence[int]]) -> None:
    """Name each image, and draw its true box where the model has not measured one."""
    to_screen = """(svg, [x, y, width, height]) => [[x, y], [x + width, y + height]]
        .map(([x, y]) => new DOMPoint(x, y).matrixTransform(svg.getScreenCTM()))
        .map(({x, y}) => [x, y])"""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_default_timeout(120_000)
        for queue in ("review", "reject"):
            page.goto(f"{screen.url}/1/review/{queue}")
            while page.locator(".editor").count():
                page.wait_for_selector(".tools:enabled")
                if page.locator("[name=boxes]").first.input_value() == "[]":
                    box = boxes_by_seq[int(page.inner_text("dt:text-is('No.') + dd"))]
                    start, end = page.locator(".editor svg").evaluate(to_screen, box)
                    page.mouse.move(*start)
                    page.mouse.down()
                    page.mouse.move(*end)
                    page.mouse.up()
                add_class(page, DEFECT_CLASS)


def measure_retraining(directory: Path) -> None:
    rng = np.random.default_rng(0)
    photos, first, second, reviewed = (directory / n for n in ("photos", "1", "2", "reviewed"))
    (photos / "good").mkdir(parents=True)
    for seed in range(GOOD_COUNT):
        cv2.imwrite(str(photos / f"good/{seed}.png"), render_part(SIDE, seed=seed)[0])
    measure("trainer", "fit", photos, "--out", first)

    station = Station(directory, *DIRECTORY_SOURCE, *LONG_DEADLINE, "--model", first)
    has_defect = [True] * REVIEW_COUNT + [True, False] * (TEST_COUNT // 2)
    spots = [sample_spots(rng, SIDE, int(is_defective)) for is_defective in has_defect]
    boxes_by_seq = {}
    for index, part_spots in enumerate(spots):
        image, mask = render_part(SIDE, part_spots, seed=GOOD_COUNT + index)
        boxes_by_seq[index + 1] = cv2.boundingRect(cv2.dilate(mask, np.ones((5, 5), np.uint8)))
        cv2.imwrite(str(directory / f"parts/{index}.png"), image)

    with station, Screen(directory, [station.link]) as screen:
        client = station.start().client
        stopped = [r for r in map(client.trigger, range(REVIEW_COUNT)) if r.verdict != "pass"]
        wait_for_images(station, len(stopped))
        review_rejects(screen, boxes_by_seq)
        measure("edge-ctl", "labels", "--state", screen.state, "--out", reviewed)
        options = "--corrections", reviewed / "labels.csv", "--codes-from", first
        measure("trainer", "fit", photos, *options, "--out", second)
        client.deploy(second)
        results = [client.trigger(index) for index in range(TEST_COUNT)]

    defective = list(zip(results[::2], spots[REVIEW_COUNT::2], strict=True))
    errors_px = [
        abs(result.defects[0].length_px - spot.length)
        for result, [spot] in defective
        if result.defects and result.defects[0].length_px
    ]
    named_count = sum(r.verdict == "reject" and r.label == DEFECT_CLASS for r, _ in defective)
    print(f"The first model stopped {len(stopped)} of {REVIEW_COUNT} defective parts.")
    print(f"The second rejects {named_count} of {len(defective)} new ones as {DEFECT_CLASS},")
    print(f"passes {sum(r.verdict == 'pass' for r, _ in defective)} of them,")
    print(f"measures {len(errors_px)} with a median length error of {np.median(errors_px):.1f} px,")
    print(f"and passes {sum(r.verdict == 'pass' for r in results[1::2])} of as many good parts.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        measure_retraining(Path(sys.argv[1] if sys.argv[1:] else temporary_directory).absolute())
