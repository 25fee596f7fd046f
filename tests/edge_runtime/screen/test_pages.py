"""The live, results and history pages in a browser, with a real station."""

import csv
import io
import signal
from datetime import datetime, timedelta

import cv2
import msgspec
import pytest
import zmq
from playwright.sync_api import expect

from edge_runtime.client import Link
from edge_runtime.errors import UserError
from edge_runtime.model.model_file import ClassInfo
from edge_runtime.review.decisions import Decisions
from edge_runtime.screen.results_csv import PAGE_SIZE
from edge_runtime.screen.station_proxy import StationProxy
from tests.support.processes import wait_until
from tests.support.screens import (
    Screen,
    wait_for_images,
    wait_for_word,
)
from tests.support.stations import DIRECTORY_SOURCE, LONG_DEADLINE, Station
from tests.support.tiny_model import draw_part, write_model

MARKUP = '=<img src=x onerror="alert(1)">'
"""The station's name, a class, a file's name and a lot."""
PART_COUNT = 24
"""Good, rusty, of the class MARKUP, and so on, with trigger ids from 1."""


@pytest.fixture(scope="module")
def station(tmp_path_factory):
    directory = tmp_path_factory.mktemp("line")
    with Station(
        directory, *DIRECTORY_SOURCE, *LONG_DEADLINE, "--reject-run", 2, name=MARKUP
    ) as station:
        classes = [ClassInfo("good", 1), ClassInfo("rust", 2), ClassInfo(MARKUP, 3)]
        write_model(directory / "model/model.onnx", classes=classes)
        (directory / "parts/2.png").rename(directory / f"parts/2{MARKUP}.png")
        faint = cv2.addWeighted(draw_part("rust"), 0.6, draw_part("stain"), 0.4, 0)
        cv2.imwrite(str(directory / "parts/1.png"), faint)
        station.start()
        for trigger_id in range(1, PART_COUNT + 1):
            station.client.trigger(trigger_id, context={"lot": MARKUP if trigger_id <= 3 else 7})
        wait_for_images(station, 1 + PART_COUNT * 2 // 3)
        yield station


@pytest.fixture(scope="module")
def screen(station):
    absent = Link(f"ipc://{station.directory}/absent", f"ipc://{station.directory}/absent-control")
    unresponsive = Link(station.link.publish, absent.control)
    shifts = "--shifts", f"{datetime.now() - timedelta(hours=1):%H:%M}"
    with Screen(station.directory, [station.link, absent, unresponsive], *shifts) as screen:
        yield screen


def open_page(page, screen, path):
    page.goto(f"{screen.url}/1/")
    expect(page.locator("h1")).to_have_text(MARKUP)
    return page.goto(f"{screen.url}/1/{path}")


def inspect_until(station, label):
    while station.client.trigger(0).label != label:
        pass


def test_search_finds_results_and_escapes_names(page, screen, station):
    open_page(page, screen, "results")
    hits = page.locator(".hit")
    expect(hits).to_have_count(12)
    page.get_by_text("Older").tap()
    expect(hits.last).to_contain_text("Trigger 2")

    minute = f"{station.read_journal(4)[0].captured_at.astimezone():%Y-%m-%dT%H:%M}"
    for fields, triggers in [
        ({"From": minute, "Until": minute, "Trigger id": "5"}, [5]),
        ({"Trigger id": "4"}, [4]),
        ({"Context": f"LOT={MARKUP.upper()}", "Class": "RUST"}, [2]),
        ({"Context": f"lot={MARKUP}"}, [3, 2]),
        ({"Until": "2001-01-01T00:00"}, []),
        ({"Context": f"lot={MARKUP}", "Class": MARKUP, "From": "2001-01-01T00:00"}, [3]),
    ]:
        page.goto(f"{screen.url}/1/results")
        for label, text in fields.items():
            page.get_by_label(label).fill(text)
        with page.expect_navigation():
            page.get_by_role("button", name="Search", exact=True).tap()
        expect(hits.locator("span:last-child")).to_have_text([f"Trigger {n}" for n in triggers])

    hits.tap()
    expect(page.locator(".classes button").first).to_be_enabled()
    assert page.inner_text(".about").count(MARKUP) == 4  # Class, probability, lot and file.
    assert page.locator("img[src=x]").count() == 0
    page.get_by_text("Back").tap()
    expect(hits).to_have_count(1)


def test_download_uses_the_typed_search_and_the_shift_at_click_time(page, screen, station):
    def download_rows(title):
        with page.expect_download() as download:
            page.get_by_text(title).tap()
        assert download.value.suggested_filename.startswith("results_img_srcx_")
        return list(csv.DictReader(io.StringIO(download.value.path().read_text("utf-8-sig"))))

    open_page(page, screen, "results")
    page.get_by_label("Trigger id").fill("3")
    [row] = download_rows("This search")
    assert row["label"] == row["station"] == row["lot"] == f"'{MARKUP}"
    assert not any(cell.startswith("=") for cell in row.values())

    assert str(datetime.now().year) not in page.inner_html("footer")
    for _ in range(PAGE_SIZE + 1):
        last = station.client.trigger(0)
    rows = download_rows("This shift") + download_rows("Last shift")
    assert [int(row["seq"]) for row in rows] == list(range(last.seq, 0, -1))


@pytest.mark.parametrize(
    ("path", "status", "message"),
    [
        ("1/results?trigger_id=x", 400, "not a whole number"),
        ("1/results?since=yesterday", 400, "not a time"),
        ("1/results?trigger_id=9999999999999999", 400, "up to 15 digits"),
        ("1/results?context==A7", 400, "before its = sign"),
        ("1/results?since=2030-01-02&until=2030-01-01", 400, "earlier than From"),
        ("1/results?context=A7", 200, "Looked for reject or review, lot=A7."),
        ("1/results?verdict=fault", 200, "Show the parts with other verdicts"),
        ("1/summary?at=0001-01-02", 400, "no results from"),
        pytest.param(f"1/results/{'9' * 5000}", 404, "part number was not found", id="huge"),
        ("1/results?cursor=x", 400, "cursor"),
        ("1/results.csv?verdict=fine", 400, "no verdict"),
        ("1/results/999999", 404, "no result 999999"),
        ("1/results/..%2F..%2Fjournal.db/original", 404, "not found"),
        ("static/..%2Fapp.py", 404, "not found"),
        ("2/results", 503, "not running"),
        ("4/", 404, "not found"),
    ],
)
def test_invalid_or_empty_request_is_explained(browser, screen, path, status, message):
    with browser.new_context() as context:
        get = context.request.get
        wait_until(lambda: get(f"{screen.url}/1/results").ok, "the station is received")
        response = get(f"{screen.url}/{path}")
        assert response.status == status
        assert message in response.text()


def test_proxy_refuses_a_foreign_control_socket_and_remembers_the_name(station, tmp_path):
    """Its images would be shown, and labelled, under this station's name."""
    heartbeat = msgspec.structs.replace(station.client.status().heartbeat, run="another")
    with zmq.Context.instance().socket(zmq.PUB) as publisher, Decisions(tmp_path) as decisions:
        publisher.bind(address := f"ipc://{tmp_path}/p")
        crossed = StationProxy(1, Link(address, station.link.control), [], decisions)

        def is_received():
            publisher.send_multipart([b"heartbeat/x/", msgspec.json.encode(heartbeat)])
            return crossed.heartbeat

        wait_until(is_received, "the heartbeat is received")
        with pytest.raises(UserError, match="in the same order"):
            crossed.get_client()
        wait_until(lambda: decisions.get_station_name(address), "the name is stored")
        publisher.unbind(address)
        assert StationProxy(1, Link(address, station.link.control), [], decisions).name == MARKUP


def test_live_page_and_overview_follow_each_station(page, screen, station):
    page.goto(screen.url)
    expect(page.locator("#name-1")).to_have_text(MARKUP)
    wait_for_word(page, "NO SIGNAL", "#verdict-2")
    expect(page.locator("#figures-3")).to_contain_text("does not answer")
    expect(page.locator("#figures-1 .yield")).to_be_visible()
    page.locator(".card > a").first.tap()
    expect(page.locator("#figures .yield")).to_be_visible()
    inspect_until(station, MARKUP)
    wait_for_word(page, "REJECT")
    expect(page.locator("#verdict strong")).to_have_text(MARKUP)
    expect(page.locator("#alarms")).to_contain_text("Many rejects in a row Check the process")
    passes = station.client.status().verdicts["pass"]
    expect(page.locator(".counts dd")).to_have_text([str(passes), str(2 * passes), "0", "0"])
    expect(page.locator(".yield b")).to_have_text("33.3%")
    expect(page.locator(".picture img")).to_have_js_property("naturalWidth", 64)
    assert page.locator("img[src=x]").count() == 0


@pytest.mark.parametrize(
    ("process_name", "word"), [("station", "NO SIGNAL"), ("screen", "NO CONNECTION")]
)
def test_pass_is_removed_when_either_process_hangs(page, screen, station, process_name, word):
    open_page(page, screen, "")
    expect(page.locator("#figures .yield")).to_be_visible()
    inspect_until(station, "good")
    wait_for_word(page, "PASS")
    process = {"station": station, "screen": screen}[process_name].running.process
    process.send_signal(signal.SIGSTOP)
    try:
        wait_for_word(page, word)
        assert "PASS" not in page.inner_text("body")
        assert page.is_hidden(".picture")
    finally:
        process.send_signal(signal.SIGCONT)
    wait_for_word(page, "READY")


def test_reject_and_its_image_survive_a_screen_restart(page, screen, station):
    inspect_until(station, "rust")
    seq = station.client.status().heartbeat.seq
    screen.restart()
    page.goto(f"{screen.url}/1/")
    wait_for_word(page, "REJECT")
    expect(page.locator("figcaption")).to_contain_text(f"No. {seq}")

    hide_page = """Object.defineProperty(document, "hidden", {value: true});
        document.dispatchEvent(new Event("visibilitychange"))"""
    page.evaluate(hide_page)
    assert page.inner_text("#verdict") == "…"


def test_history_shows_who_deployed_and_what_inspected_a_result(page, screen, station, tmp_path):
    before = station.client.trigger(0)
    classes = [ClassInfo("good", 1), ClassInfo("rust", 2), ClassInfo(MARKUP, 3)]
    model = write_model(tmp_path / "new.onnx", classes=classes, temperature=2)
    station.ctl("deploy", model, "--by", "Quality", "--reason", MARKUP)
    after = station.client.trigger(0)
    open_page(page, screen, "history")
    expect(page.locator("summary b")).to_have_text(["New model", "Started with new settings"])
    expect(page.locator("summary").first).to_contain_text(MARKUP)
    for result, title in [(before, "Started"), (after, "Quality")]:
        page.goto(f"{screen.url}/1/results/{result.seq}")
        page.get_by_role("link", name=result.model).tap()
        expect(page.locator("summary")).to_contain_text(title)
        expect(page.locator("dt:text-is('Model') + dd")).to_have_text(result.model)
