"""Authentication, cross-site protection and start-up errors."""

import socket
from urllib.request import urlopen

import pytest

from edge_runtime.client import Link
from edge_runtime.errors import UserError
from edge_runtime.protocol.keys import create_keys
from edge_runtime.review.decisions import Decisions
from edge_runtime.screen.app import create_app
from edge_runtime.screen.auth import MAX_FAILURES_PER_MINUTE
from edge_runtime.screen.context import ScreenContext
from edge_runtime.screen.settings import Settings, parse_shifts
from edge_runtime.screen.station_proxy import StationProxy
from tests.support import stations
from tests.support.processes import BIN, RunningProcess, hide_module, wait_until
from tests.support.screens import Screen, create_result, wait_for_images, wait_for_word

SHIFTS = parse_shifts("06:00")
SAME_ORIGIN = {"Origin": "http://localhost"}
PASSWORD = "twelve sheep"


@pytest.fixture
def absent_link(tmp_path):
    return Link(f"ipc://{tmp_path}/results", f"ipc://{tmp_path}/control")


@pytest.fixture
def decisions(tmp_path):
    with Decisions(tmp_path) as decisions:
        decisions.add_decision(create_result(1), "rust", b"png")
        yield decisions


@pytest.fixture
def password_file(tmp_path):
    (tmp_path / "password").write_text(f"{PASSWORD}\r\n", encoding="utf-8-sig")
    return tmp_path / "password"


@pytest.fixture
def create_client(absent_link, decisions, tmp_path, monkeypatch):
    monkeypatch.setattr(StationProxy, "_run_subscriber", lambda _, subscriber: subscriber.close())

    def create_client(**settings):
        context = ScreenContext([absent_link], decisions, Settings(shifts=SHIFTS, **settings))
        return create_app(context, tmp_path).test_client()

    return create_client


@pytest.mark.parametrize(
    "settings", [{"host": "0.0.0.0"}, {"host": "::"}, {"allowed_names": ("a",)}]
)
def test_remote_access_requires_a_password(settings):
    with pytest.raises(UserError, match="needs a password"):
        Settings(shifts=SHIFTS, **settings)


@pytest.mark.parametrize("origin", [None, "null", "http://other.example", "http://localhost:81"])
def test_cross_site_post_is_refused(create_client, decisions, origin):
    def post_undo(headers):
        return (
            create_client()
            .post("/1/results/1/undo", data={"decision": 1}, headers=headers)
            .status_code
        )

    assert post_undo({"Origin": origin} if origin else {}) == 403
    assert decisions.get_effective()
    assert post_undo(SAME_ORIGIN) == 303
    assert not decisions.get_effective()


def test_cross_site_link_is_allowed_and_embedding_is_not(create_client):
    for destination, status in [("document", 200), ("image", 403), ("iframe", 403)]:
        headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": destination}
        assert create_client().get("/1/", headers=headers).status_code == status


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("[::1]:8080", 200),
        ("Panel.example:8080", 200),
        ("rebound.example:8080", 400),
        ("127.0.0.1.rebound.example", 400),
    ],
)
def test_host_header_must_be_allowed(create_client, password_file, host, status):
    client = create_client(password_file=password_file, allowed_names=("panel.example",))
    assert client.get("/sign-in", headers={"Host": host}).status_code == status


def test_every_route_requires_the_password(create_client, password_file, decisions):
    client = create_client(password_file=password_file)
    station = client.application.extensions["context"].stations[0]
    values = {"station": station, "seq": 1, "kind": "heat", "verdict": "review"}
    routes = client.application.url_map
    for rule in routes.iter_rules():
        if rule.endpoint not in ("static", "sign_in"):
            method = "POST" if "POST" in rule.methods else "GET"
            path = routes.bind("").build(rule.endpoint, values, method)
            response = client.open(path, method=method, headers=SAME_ORIGIN, data={"decision": 1})
            assert response.location.startswith("/sign-in")
    assert decisions.get_effective()


def test_session_survives_a_restart_and_ends_when_the_file_changes(create_client, password_file):
    def sign_in(password):
        return client.post("/sign-in", data={"password": password}, headers=SAME_ORIGIN).status_code

    first, client = (create_client(password_file=password_file) for _ in range(2))
    first.post("/sign-in", data={"password": PASSWORD}, headers=SAME_ORIGIN)
    client.set_cookie("screen-8080", first.get_cookie("screen-8080").value)
    assert client.get("/1/").status_code == 200
    password_file.write_text("another one")
    assert client.get("/1/").status_code == 303
    assert (sign_in(PASSWORD), sign_in("another one")) == (403, 303)
    password_file.write_text("")
    assert (client.get("/1/").status_code, sign_in("")) == (503, 503)


@pytest.mark.parametrize("next_path", ["//other.example", "/\\other.example", "http://a.example"])
def test_sign_in_redirects_only_to_own_pages(create_client, password_file, next_path):
    response = create_client(password_file=password_file).post(
        "/sign-in",
        query_string={"next": next_path},
        data={"password": PASSWORD},
        headers=SAME_ORIGIN,
    )
    assert response.location == "/"


def test_failed_sign_ins_are_rate_limited(create_client, password_file):
    client, attempts = (
        create_client(password_file=password_file),
        ["wröng"] * MAX_FAILURES_PER_MINUTE + [PASSWORD],
    )
    responses = [
        client.post("/sign-in", data={"password": word}, headers=SAME_ORIGIN) for word in attempts
    ]
    assert [response.status_code for response in responses] == [403] * MAX_FAILURES_PER_MINUTE + [
        429
    ]


def test_browser_signs_in_and_returns_to_its_page(page, absent_link, password_file, tmp_path):
    with Screen(tmp_path, [absent_link], "--password-file", password_file) as screen:
        page.goto(f"{screen.url}/1/?panel=2")
        for password in (PASSWORD, "another one"):
            password_file.write_text(password)
            page.get_by_label("Password").fill(password)
            page.keyboard.press("Enter")
            wait_for_word(page, "NO SIGNAL")
            assert page.url == f"{screen.url}/1/?panel=2"
        screen.running.process.terminate()
        screen.running.finish()
        wait_for_word(page, "NO CONNECTION")


@pytest.mark.parametrize(
    ("program", "message"),
    [([BIN / "edge-ctl"], "Give a free --port"), (hide_module("flask", "ctl"), '".[screen]"')],
)
def test_start_failure_names_its_cause(absent_link, tmp_path, program, message):
    sockets = "--publish", absent_link.publish, "--control", absent_link.control
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        options = "--state", tmp_path, "--port", occupied.getsockname()[1]
        running = RunningProcess([*program, "screen", *sockets, *options], tmp_path / "log")
        assert message in running.finish(1).log


def test_station_with_keys_and_encrypted_results_is_displayed(tmp_path):
    station_keys, keys = create_keys(tmp_path / "keys")
    options = [
        *stations.DIRECTORY_SOURCE,
        *stations.LONG_DEADLINE,
        "--keys",
        station_keys,
        "--encrypt-results",
    ]
    with stations.Station(tmp_path, *options, keys=keys) as station:
        station.launch()
        with Screen(tmp_path, [station.link], "--keys", keys, "--encrypted") as screen:

            def fetch_page(path):
                with urlopen(f"{screen.url}/1/{path}") as response:
                    return response.read()

            station.wait_for_heartbeat(ready=True)
            wait_until(
                lambda: b"Waiting for a part" in fetch_page("now"), "the heartbeat is received"
            )
            assert [station.client.trigger(n).verdict for n in (1, 2)] == ["pass", "reject"]
            wait_until(lambda: b"REJECT" in fetch_page("now"), "the result is shown")
            wait_for_images(station, 2)
            assert fetch_page("results/2/original").startswith(b"\x89PNG")
