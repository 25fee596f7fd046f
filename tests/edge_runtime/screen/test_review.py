"""Review, the summary and the CSV in a browser, with a station whose journal is prepared."""

import csv
import json
import shutil
import subprocess
from contextlib import closing
from datetime import datetime, timedelta, timezone
from xml.etree import ElementTree

import msgspec
import numpy as np
import pytest
from playwright.sync_api import expect

from edge_runtime.client import Search
from edge_runtime.common.images import encode_image, read_image
from edge_runtime.datasets.dataset import load_dataset
from edge_runtime.datasets.masks import read_class_mask
from edge_runtime.errors import UserError
from edge_runtime.protocol.messages import CameraResult, Defect
from edge_runtime.review.decisions import Decisions, get_image_name
from edge_runtime.review.labels import write_labels
from edge_runtime.storage.image_store import EncodedImage
from edge_runtime.storage.result_store import ResultStore
from tests.support.screens import Screen, add_class, create_result, press_decision_key
from tests.support.stations import DIRECTORY_SOURCE, LONG_DEADLINE, Station
from tests.support.tiny_model import TIMEOUT_S, draw_part

HEIGHT, WIDTH = 1200, 1600
IMAGE = draw_part("rust", HEIGHT, WIDTH)
SERIALS = ["007", "1E5", "12345678901234567890", "1.234", "12-05", "=1+1", "Ä;ü,ß"]
MARKED_SEQ, TWO_CAMERAS_SEQ, KEPT_SEQ = 11, 13, 14


def create_defect(label, box):
    return Defect(label=label, box=box, area_px=900, length_px=40, length_mm=1.234, score=3)


def list_result_fields():
    """Seqs 1 to 4 are reviews, 5 to 10 passes, and the others rejects."""
    review = {"verdict": "review", "reason": "unsure", "label": "rust", "context": {"lot": "A7"}}
    defects = [create_defect("rust", (400, 300, 200, 100)), create_defect("rust", (20, 20, 90, 90))]
    reject = {"verdict": "reject", "label": "rust", "confidence": 0.973, "context": {"lot": "B8"}}
    cameras = {
        name: CameraResult(verdict="reject", label=label, model="m", source=name, frame=0)
        for name, label in [("top", "stain"), ("side", "rust")]
    }
    return [
        *(review | {"confidence": confidence} for confidence in (0.7, 0.5, 0.6, 0.8)),
        *({"label": "good", "serial": text, "context": {"lot": "B8"}} for text in SERIALS[1:]),
        reject | {"defects": defects, "serial": SERIALS[0], "rule": "no rust"},
        reject | {"box": (1000, 800, 100, 100), "product": "many classes"},
        reject | {"label": "stain", "camera": "top", "cameras": cameras, "product": "two cameras"},
        reject | {"context": {"lot": "A7"}},
    ]


@pytest.fixture(scope="module")
def station(tmp_path_factory):
    image = EncodedImage(encode_image(IMAGE, ".png"), encode_image(IMAGE[::4, ::4], ".jpg"))
    start_time = datetime.now(timezone.utc) - timedelta(minutes=5)
    with Station(tmp_path_factory.mktemp("line"), *DIRECTORY_SOURCE, *LONG_DEADLINE) as station:
        station.state.mkdir()
        with closing(ResultStore(station.state, 10**9, 10**9)) as store:
            for seq, fields in enumerate(list_result_fields(), 1):
                captured_at = start_time + timedelta(seconds=2 * seq)
                result = create_result(seq, station="line1", captured_at=captured_at, **fields)
                store.append(seq, msgspec.json.encode(result))
                images = dict.fromkeys(result.cameras or [None], image)
                store.image_store.write(result.verdict, seq, images)
            store.keep(KEPT_SEQ, True)
        yield station.start()


@pytest.fixture(scope="module")
def screen(station, tmp_path_factory):
    shifts = "--shifts", f"{datetime.now() - timedelta(hours=1):%H:%M}"
    with Screen(tmp_path_factory.mktemp("screen"), [station.link], *shifts) as screen:
        yield screen


def open_page(page, screen, path):
    page.goto(f"{screen.url}/1/")
    expect(page.locator("#verdict .word")).to_have_text("READY")
    page.goto(f"{screen.url}/1/{path}")
    return page


def get_shown_seq(page):
    return int(page.locator("dt:text-is('No.') + dd").inner_text())


def list_votes(screen, seq):
    with Decisions(screen.state) as decisions:
        return [(d.reviewer, d.label) for d in decisions.get_effective() if d.result.seq == seq]


def post_form(page, screen, path, **form):
    return page.request.post(f"{screen.url}/1/{path}", form=form, headers={"Origin": screen.url})


def test_two_reviewers_get_own_images_votes_and_undo(create_page, screen, station, tmp_path):
    first = open_page(create_page(), screen, "review/review")
    second = open_page(create_page(1920, 1080), screen, "review/review")
    for page, name in [(first, "Shift Ä"), (second, "Shift B")]:
        page.get_by_label("Your name").fill(name)
        page.keyboard.press("Escape")
        page.reload()
    assert (get_shown_seq(first), get_shown_seq(second)) == (2, 3)
    press_decision_key(first, "Enter")
    assert get_shown_seq(first) == 1
    add_class(first, " -Dent;=1+1 ")
    expect(first.locator(".classes button")).to_have_text(
        ["1good", "2rustEnter", "3stain", "4-Dent;=1+1"]
    )

    number = first.locator("[name=decision]").input_value()
    assert post_form(second, screen, "results/1/undo", decision=number).status == 409
    assert second.locator(".undo").count() == 0
    expect(first.locator(".undo")).to_be_enabled()
    button = first.locator(".undo").bounding_box()
    with first.expect_navigation():
        first.locator(".undo").tap()
    first.touchscreen.tap(button["x"] + 20, button["y"] + 20)
    expect(first.locator(".undo")).to_be_enabled()
    assert get_shown_seq(first) == 1
    assert (list_votes(screen, 1), list_votes(screen, 2)) == ([], [("Shift Ä", "rust")])

    with second.context.new_page() as tab:
        tab.goto(f"{screen.url}/1/results/2")
        press_decision_key(tab, "3")
        expect(tab.get_by_role("status")).to_have_text("Shift Ä chose rust; both count")
    first.goto(f"{screen.url}/1/results/3")
    press_decision_key(first, "2")
    press_decision_key(second, "0")
    assert list_votes(screen, 3) == [("Shift Ä", "rust"), ("Shift B", None)]
    assert {2, 3} <= {hit.result.seq for hit in station.client.search(Search(kept=True)).hits}

    dataset = load_dataset(write_labels(screen.state, tmp_path, product=""))
    votes = dict(
        zip((path.name[:2] for path in dataset.paths), dataset.label_counts.tolist(), strict=True)
    )
    assert list(dataset.classes) == ["rust", "stain"]
    assert (votes["2-"], votes["3-"]) == ([1, 1], [1, 0])
    assert (read_image(dataset.paths[0]) == IMAGE).all()


@pytest.mark.parametrize(("pointer", "size"), [("touch", (1024, 600)), ("mouse", (1920, 1080))])
def test_edited_boxes_are_exported_as_masks(create_page, screen, tmp_path, pointer, size):
    page = open_page(create_page(*size), screen, f"results/{MARKED_SEQ}")
    devtools = page.context.new_cdp_session(page)

    def drag_pointer(*image_points):
        to_screen = """(svg, points) => points.map(([x, y]) =>
            new DOMPoint(x, y).matrixTransform(svg.getScreenCTM())).map(({x, y}) => ({x, y}))"""
        start, end = page.locator(".editor svg").evaluate(to_screen, image_points)
        if pointer == "touch":
            for kind, points in [("Start", [start]), ("Move", [end]), ("End", [])]:
                event = {"type": f"touch{kind}", "touchPoints": points}
                devtools.send("Input.dispatchTouchEvent", event)
        else:
            page.mouse.move(**start)
            page.mouse.down()
            page.mouse.move(**end)
            page.mouse.up()

    expect(page.locator(".editor rect")).to_have_count(2)
    expect(page.locator(".defects li").first).to_have_text("rust 1.23 mm")
    drag_pointer([60, 60], [60, 60])
    page.get_by_role("button", name="Delete").click()
    drag_pointer([500, 350], [600, 450])
    for _ in range(2):
        page.get_by_label("Zoom in").click()
    assert int(page.inner_text(".editor figcaption").partition("%")[0]) >= 100
    drag_pointer([520, 530], [600, 570])
    page.get_by_label("The defect in this box").select_option("stain")
    press_decision_key(page, "2")

    dataset = load_dataset(write_labels(screen.state, tmp_path, product=""))
    [row] = [n for n, path in enumerate(dataset.paths) if path.name.startswith(f"{MARKED_SEQ}-")]
    mask = read_class_mask(dataset.masks[row], (HEIGHT, WIDTH), dataset.classes)
    for label, expected in [("rust", [400, 500, 499, 699]), ("stain", [530, 520, 569, 599])]:
        pixels = np.argwhere(mask == list(dataset.classes).index(label))
        assert [*pixels.min(0), *pixels.max(0)] == pytest.approx(expected, abs=4)
    expect(page.locator(".editor text")).to_have_text(["", "stain"])
    press_decision_key(page, "u")


@pytest.mark.parametrize(
    ("form", "status"),
    [
        ({"label": " . "}, 400),
        ({"label": "a\x07"}, 400),
        ({"image": "4-00.png"}, 404),
        ({"boxes": json.dumps([{"label": "", "box": [1, 0, WIDTH, 1]}])}, 400),
        ({"boxes": json.dumps([{"label": "Good", "box": [0, 0, 1, 1]}])}, 400),
    ],
)
def test_invalid_decision_is_not_stored(browser, screen, station, form, status):
    valid = {"label": "rust", "image": get_image_name(station.read_journal(3)[0])}
    with browser.new_context() as context:
        response = post_form(context, screen, "results/4/decide", **valid | form)
        assert (response.status, "not saved" in response.text()) == (status, True)
    assert list_votes(screen, 4) == []


def test_review_continues_with_slow_or_failed_images(page, screen):
    page.route("**/original?*", lambda _: None)
    page.goto(f"{screen.url}/1/review/reject", wait_until="domcontentloaded")
    expect(page.locator(".classes button").first).to_be_enabled()
    expect(page.locator(".notice")).to_contain_text("1 saved picture has no decision here")

    page.route("**/results/*/*", lambda route: route.abort())
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("cannot be loaded")
    expect(page.locator(".classes button").first).to_be_disabled()
    image_name = page.locator("[name=image]").first.input_value()
    press_decision_key(page, "s")
    assert page.locator("[name=image]").first.input_value() != image_name


def test_long_class_list_shows_that_it_scrolls(page, screen, station):
    with Decisions(screen.state) as decisions:
        for index in range(30):
            other = create_result(100 + index, station="line1", product="many classes")
            decisions.add_decision(other, f"class {index}", b"png")
    open_page(page, screen, "results/12")
    expect(page.locator(".editor rect.hint")).to_have_count(1)
    assert page.locator("[name=boxes]").first.input_value() == "[]"
    while page.inner_text(".scroll") == "▼ More":
        page.locator(".scroll").tap()
    expect(page.get_by_role("button", name="class 29")).to_be_in_viewport()


def test_each_camera_is_labelled_corrected_and_exported_separately(page, screen, tmp_path):
    open_page(page, screen, f"results/{TWO_CAMERAS_SEQ}")
    for camera, label in [("top", "stain"), ("side", "rust")]:
        page.get_by_role("link", name=camera).tap()
        expect(page.locator(".about h2 b")).to_have_text(f"{label} ({camera})")
        add_class(page, f"{camera} dent")
    page.get_by_label("Your name").fill("Shift C")
    add_class(page, "side crack")
    assert [vote[1] for vote in list_votes(screen, TWO_CAMERAS_SEQ)] == ["top dent", "side crack"]
    with pytest.raises(UserError, match=r"'side', 'top'\. Choose one with --camera"):
        write_labels(screen.state, tmp_path, product="two cameras")
    table = write_labels(screen.state, tmp_path, product="two cameras", camera="side")
    assert [row["label"] for row in csv.DictReader(table.read_text().splitlines())] == [
        "side crack"
    ]


def test_summary_gives_yield_pareto_and_map_by_shift_and_lot(page, screen):
    open_page(page, screen, "summary")
    expect(page.locator("#shifts .row").nth(1).locator("*")).to_contain_text(["14", "4", "42.8%"])
    expect(page.locator(".pareto div")).to_have_text(["rust375%", "stain1100%"])
    page.get_by_role("link", name="B8").tap()
    expect(page.locator("#lots [aria-current] *")).to_have_text(["B8", "9", "3", "66.6%"])
    expect(page.locator(".pareto div")).to_have_text(["rust267%", "stain1100%"])
    svg = page.locator(".maps svg").first
    expect(svg).to_have_attribute("viewBox", f"0 0 {WIDTH} {HEIGHT}")
    centres = [path.get_attribute("d") for path in svg.locator("path").all()]
    assert centres == ["M500.0 350.0h0", "M65.0 65.0h0"]
    page.locator("#shifts .row").nth(2).tap()
    expect(page.locator(".pareto")).to_contain_text("No rejects")


@pytest.mark.parametrize(("locale", "language_id"), [("en-US", 1033), ("de-DE", 1031)])
def test_libreoffice_reads_numbers_and_text_unchanged(
    create_page, screen, tmp_path_factory, locale, language_id
):
    if not (soffice := shutil.which("soffice")):
        pytest.skip("needs LibreOffice (soffice) on PATH")
    page = open_page(create_page(locale=locale), screen, "results?verdict=all")
    with page.expect_download() as download:
        page.get_by_text("This search").tap()
    directory = tmp_path_factory.mktemp("spreadsheet")
    download.value.save_as(directory / "results.csv")
    # The import dialog's defaults: split at comma, semicolon and tab; double quotes; UTF-8.
    import_filter = (
        f"--infilter=CSV:{'59' if locale == 'de-DE' else '44/59/9'},34,76,1,,{language_id}"
    )
    profile = f"-env:UserInstallation={(tmp_path_factory.getbasetemp() / 'office').as_uri()}"
    command = [soffice, profile, "--headless", import_filter, "--convert-to", "fods", "results.csv"]
    subprocess.run(command, cwd=directory, check=True, capture_output=True, timeout=TIMEOUT_S)

    header, *rows = read_spreadsheet(directory / "results.fods")
    rows = [dict(zip(header, row, strict=False)) for row in rows]
    assert [row["seq"] for row in rows] == list(range(14, 0, -1))
    assert {row["serial"].removeprefix("'") for row in rows} == {"", *SERIALS}
    [row] = [row for row in rows if row["seq"] == MARKED_SEQ]
    assert (row["confidence"], row["max_length_mm"], row["defect_count"]) == (0.973, 1.234, 2)
    assert (row["rule"], json.loads(row["defects"])[1]["box"]) == ("no rust", [20, 20, 90, 90])


def read_spreadsheet(path):
    """Return the rows of a flat ODF file: floats for number cells, and otherwise text."""
    rows = []
    for row in ElementTree.parse(path).iterfind(".//{*}table-row"):
        rows.append([])
        for cell in row:
            attributes = {name.partition("}")[2]: value for name, value in cell.attrib.items()}
            assert "formula" not in attributes
            text = "".join(cell.itertext()).strip()
            value = float(attributes["value"]) if "value" in attributes else text
            rows[-1] += [value] * int(attributes.get("number-columns-repeated", 1))
    return rows
