"""station.toml, and how it combines with the command line."""

import re
from pathlib import Path

import pytest
from typer.main import get_command

from edge_runtime import UserError
from edge_runtime.cli import infer
from edge_runtime.station.settings import DEFAULTS, Camera, Settings, find_conflict, load_settings
from tests.support.tiny_model import ROOT


@pytest.fixture
def load_text(tmp_path):
    def load_text(text, command_line=None, environment=None):
        (tmp_path / "station.toml").write_text(text, encoding="utf-8-sig")
        return load_settings(tmp_path / "station.toml", command_line or {}, environment or {})

    return load_text


def test_command_line_overrides_file_and_file_overrides_environment(load_text, tmp_path):
    text = 'camera = 0\nmodel = "m"\nthreads = 2'
    settings = load_text(text, {"source": "parts"}, {"model": Path("/model"), "publish": "ipc://a"})
    assert settings == Settings(source="parts", model=tmp_path / "m", threads=2, publish="ipc://a")
    assert load_text(text).camera == "0"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dead_line_ms = 5", "unknown field `dead_line_ms`"),
        ("deadline_ms = 0", ">= 1 - at `deadline_ms`"),
        ("model = 5", "path in quotes - at `model`"),
        ('[products.hinge]\nmodle = "m"', "`modle` - at `products.hinge`"),
        ('model = "m"\n[products.hinge]\nmodel = "m"', "give `model` in each product"),
        ("camera = ", "line 1|end of document"),
        pytest.param("camera = " + 10_000 * "[", "recursion|nested", id="nesting"),
        ('[cameras."a/b"]\ncamera = 0', "'a/b'"),
        ("[cameras.top]\nkamera = 0", "`kamera` - at `cameras.top`"),
        ("camera = 0\n[cameras.top]\ncamera = 1", "give `camera` in a camera's table"),
        ("[products.hinge]", "needs `model`"),
        ('[products.hinge.cameras.top]\nmodel = "m"', "has no table .cameras.top"),
        ('cameras.top.model = "a"\nproducts.hinge.model = "b"', "both have `model`"),
        ("format = 2", "at `format`"),
    ],
)
def test_invalid_key_is_named(load_text, text, message):
    with pytest.raises(UserError, match=message):
        load_text(text)


def test_camera_file_variable_is_not_ignored_beside_products(load_text):
    text, environment = '[products.hinge]\nmodel = "m"\n', {"camera_file": Path("camera.json")}
    with pytest.raises(UserError, match=r"EDGE_INSPECT_CAMERA_FILE.*products\.hinge"):
        load_text(text, environment=environment)
    assert load_text(text + 'camera_file = "c.json"', environment=environment).products


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"triggered": True, "continuous": True}, "free-running"),
        ({"trigger_delay_ms": 5}, "needs --triggered"),
        ({"triggered": True, "trigger_delay_ms": 50, "deadline_ms": 50}, "(50) must exceed"),
        ({"deadline_ms": 60_000}, "--hang-timeout-ms"),
        ({"cameras": {"a": Camera()}}, "camera or source in [cameras.a]"),
        ({"cameras": {"a": Camera(camera="0"), "b": Camera(camera="0")}}, "same `camera`"),
        (
            {"cameras": dict.fromkeys("ab", Camera(source="rtsp://top"))},
            "same `camera` or `source`",
        ),
        ({"encrypt_results": True}, "needs --keys"),
    ],
)
def test_conflicting_settings_are_rejected(changes, message):
    assert message in find_conflict(Settings(camera="0", **changes))


def test_every_setting_is_a_documented_option():
    options = {option.name: option.default for option in get_command(infer.app).params}
    manual = (ROOT / "docs/station.md").read_text()
    for name in set(Settings.__struct_fields__) - {"format", "products", "cameras"}:
        assert options[name] == getattr(DEFAULTS, name)
        assert f"`--{name.replace('_', '-')}" in manual


def test_documented_settings_files_are_valid(load_text):
    pages = "".join(path.read_text() for path in ROOT.glob("docs/*.md"))
    texts = re.findall(r"```toml\n(station = .*?)```", pages, re.DOTALL)
    assert len(texts) >= 1
    for text in texts:
        assert find_conflict(load_text(text)) is None


def test_camera_files_come_from_most_specific_table(load_text, tmp_path):
    settings = load_text(
        """
        triggered = true
        trigger_delay_ms = 10
        cameras.top = {camera = 0, camera_file = "top.json"}
        cameras.side = {camera = 1, trigger_delay_ms = 300}
        products.hinge = {model = "hinge", cameras.side = {model = "side", rules = "side.toml"}}
        """
    )
    assert settings.resolve_files("hinge", "top") == (
        tmp_path / "hinge",
        tmp_path / "top.json",
        None,
    )
    assert settings.resolve_files("hinge", "side") == (
        tmp_path / "side",
        None,
        tmp_path / "side.toml",
    )
    assert [camera.trigger_delay_ms for camera in settings.get_cameras().values()] == [10, 300]
    assert (settings.effective_deadline_ms, find_conflict(settings)) == (1300, None)
