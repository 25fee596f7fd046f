"""A station's settings, from its command line, station.toml and the environment."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from edge_runtime.backends.base import BackendName
from edge_runtime.common.files import read_limited
from edge_runtime.errors import UserError
from edge_runtime.protocol.messages import DEFAULT_CONTROL, DEFAULT_PUBLISH, Name, format_topic

FORMAT = 1
MAX_FILE_BYTES = 2**20
TRIGGER_DEADLINE_MS = 1000
DAY_MS = 86_400_000
FILE_KEYS = ("model", "camera_file", "rules")

NotNegative = Annotated[int, Meta(ge=0, le=DAY_MS)]
Positive = Annotated[int, Meta(ge=1, le=DAY_MS)]
CameraName = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_-]{1,32}\Z")]


class InspectionFiles(Struct, frozen=True, forbid_unknown_fields=True):
    model: Path | None = None
    camera_file: Path | None = None
    rules: Path | None = None


class Product(InspectionFiles, frozen=True):
    cameras: dict[CameraName, InspectionFiles] = {}


class Camera(InspectionFiles, frozen=True):
    camera: str | None = None
    source: str | None = None
    trigger_delay_ms: NotNegative | None = None
    read_code: bool = False


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """docs/station.md describes each."""

    format: Annotated[int, Meta(ge=1, le=FORMAT)] = FORMAT
    camera: str | None = None
    source: str | None = None
    camera_file: Path | None = None
    model: Path = Path("model")
    rules: Path | None = None
    read_code: bool = False
    collect: bool = False
    cameras: Annotated[dict[CameraName, Camera], Meta(max_length=16)] = {}
    products: Annotated[dict[Name, Product], Meta(max_length=64)] = {}
    station: str = "station"
    state: Path | None = None
    backend: BackendName = "auto"
    threads: Annotated[int, Meta(ge=0, le=1024)] = 0
    publish: str = DEFAULT_PUBLISH
    control: str = DEFAULT_CONTROL
    keys: Path | None = None
    encrypt_results: bool = False
    metrics: str | None = None
    jsonl: bool = False
    wait_for_subscribers: NotNegative = 0
    fps: Annotated[float, Meta(ge=0.001)] | None = None
    loop: bool = False
    triggered: bool = False
    trigger_delay_ms: NotNegative | None = None
    trigger_window_ms: Positive | None = None
    trigger_queue: Annotated[int, Meta(ge=1, le=1000)] = 8
    ignore_timestamps: bool = False
    continuous: bool = False
    deadline_ms: Positive | None = None
    camera_timeout_ms: Annotated[int, Meta(ge=100, le=DAY_MS)] = 800
    hang_timeout_ms: Annotated[int, Meta(ge=100, le=DAY_MS)] = 20_000
    journal_mb: Positive = 4000
    archive_mb: Positive = 5000
    archive_passes: NotNegative = 100
    reject_run: Positive = 20
    relearn: bool = False

    @property
    def max_delay_ms(self) -> int:
        return max(camera.trigger_delay_ms or 0 for camera in self.get_cameras().values())

    @property
    def effective_deadline_ms(self) -> int | None:
        """A trigger always has a deadline, and a free-running frame only if one is given."""
        default_ms = self.max_delay_ms + TRIGGER_DEADLINE_MS if self.triggered else None
        return self.deadline_ms or default_ms

    def get_cameras(self) -> dict[str, Camera]:
        """Return each camera by name. Without [cameras] there is one, whose name is empty."""
        unnamed = Camera(camera=self.camera, source=self.source, read_code=self.read_code)
        default_delay = {"trigger_delay_ms": self.trigger_delay_ms}
        return {
            name: msgspec.structs.replace(camera, **default_delay)
            if camera.trigger_delay_ms is None
            else camera
            for name, camera in (self.cameras or {"": unnamed}).items()
        }

    def resolve_files(self, product: str, camera: str) -> tuple[Path, Path | None, Path | None]:
        """Return the model, camera file and rules, each from the most specific table with one."""
        product_table = self.products.get(product, Product())
        tables = [product_table.cameras.get(camera), product_table, self.cameras.get(camera), self]
        model, camera_file, rules = (
            next(filter(None, (getattr(table, key, None) for table in tables)), None)
            for key in FILE_KEYS
        )
        return model or self.model, camera_file, rules


DEFAULTS = Settings()


def load_settings(
    path: Path | None, command_line: Mapping[str, Any], environment: Mapping[str, Any]
) -> Settings:
    """The command line overrides the file at `path`, and the file overrides the environment."""
    file_values = _read_settings_file(path) if path else {}
    explicit_keys = {*file_values, *command_line}
    if file_values.get("products") and (keys := explicit_keys & {*FILE_KEYS}):
        raise UserError(f"{path} has products, so give `{min(keys)}` in each product's table.")
    if file_values.get("cameras") and (keys := explicit_keys & {"camera", "source", "read_code"}):
        raise UserError(f"{path} has cameras, so give `{min(keys)}` in a camera's table.")
    values: dict[str, Any] = {}
    for layer in (environment, file_values, command_line):
        if {"camera", "source", "cameras"} & {*layer}:
            values |= {"camera": None, "source": None}
        values |= layer
    settings = Settings(**values)
    for product in settings.products:
        if problem := _find_product_conflict(settings, product):
            raise UserError(f"{path}: {problem}")
    return settings


def convert_settings(values: Mapping[str, Any], directory: Path = Path()) -> dict[str, Any]:
    """Validate `values` and resolve paths against `directory`. Raises msgspec.ValidationError."""

    def convert_path(_: type, value: object) -> Path:
        if not isinstance(value, str | Path):
            raise TypeError("Expected a path in quotes")
        return directory / Path(value).expanduser()

    settings = msgspec.convert(values, Settings, dec_hook=convert_path)
    return {name: getattr(settings, name) for name in values}


def find_conflict(settings: Settings) -> str | None:
    """Return why these settings cannot run together, or None."""
    s, deadline_ms, delay_ms = settings, settings.effective_deadline_ms, settings.max_delay_ms
    format_topic("result", s.station)
    addresses = [camera.camera or camera.source for camera in s.cameras.values()]
    for name, camera in s.get_cameras().items():
        if bool(camera.camera) == bool(camera.source):
            options = "--camera 0 or --source DIRECTORY/VIDEO/URL/PIPELINE"
            return f"Give either {f'camera or source in [cameras.{name}]' if name else options}."
        address = camera.camera or camera.source or ""
        is_recording = os.path.isfile(address) or os.path.isdir(address)  # noqa: PTH112, PTH113
        if addresses.count(address) > 1 and not is_recording:
            return f"[cameras.{name}] has the same `camera` or `source` as another table."
    has_windows = s.triggered or len(s.cameras) > 1
    conflicts = {
        "--continuous and --fps are for one free-running camera, without --triggered.": (
            has_windows and (s.continuous or s.fps)
        ),
        f"--trigger-delay-ms ({delay_ms}) needs --triggered.": delay_ms and not has_windows,
        f"--trigger-window-ms ({s.trigger_window_ms}) needs --triggered.": (
            s.trigger_window_ms and not has_windows
        ),
        f"--deadline-ms ({deadline_ms}) must exceed --trigger-delay-ms ({delay_ms}).": (
            deadline_ms and deadline_ms <= delay_ms
        ),
        f"--hang-timeout-ms ({s.hang_timeout_ms}) must exceed --deadline-ms ({deadline_ms}) "
        f"minus --trigger-delay-ms ({delay_ms}).": (
            deadline_ms and s.hang_timeout_ms <= deadline_ms - delay_ms
        ),
        "--encrypt-results needs --keys; `edge-ctl keys DIRECTORY` creates them.": (
            s.encrypt_results and not s.keys
        ),
        "--collect runs no model, so it cannot have products.": s.collect and s.products,
    }
    return next((text for text, applies in conflicts.items() if applies), None)


def _find_product_conflict(settings: Settings, name: str) -> str | None:
    product = settings.products[name]
    if unknown := product.cameras.keys() - settings.cameras.keys():
        return f"[products.{name}.cameras.{min(unknown)}] has no table [cameras.{min(unknown)}]."
    for camera_name, camera in settings.get_cameras().items():
        override = product.cameras.get(camera_name, InspectionFiles())
        table = f"[products.{name}.cameras.{camera_name}]" if camera_name else f"[products.{name}]"
        for key in FILE_KEYS:
            if getattr(override, key):
                continue
            count = bool(getattr(product, key)) + bool(getattr(camera, key))
            if count > 1:
                tables = f"[products.{name}] and [cameras.{camera_name}]"
                return f"{tables} both have `{key}`. Give it in {table}."
            if count == 0 and key == "model":
                return f"{table} needs `model`."
            if count == 0 and key == "camera_file" and settings.camera_file:
                return (
                    f"EDGE_INSPECT_CAMERA_FILE ({settings.camera_file}) does not apply to "
                    f"products. Give `camera_file` in {table}, or unset the variable."
                )
    return None


def _read_settings_file(path: Path) -> dict[str, Any]:
    try:
        values = msgspec.toml.decode(read_limited(path, MAX_FILE_BYTES).decode("utf-8-sig"))
        _normalize_address(values, path.parent)
        # One table at a time, because msgspec's message does not name a dictionary's key.
        for key in ("cameras", "products"):
            for name, table in values[key].items() if isinstance(values.get(key), dict) else ():
                if key == "cameras" and isinstance(table, dict):
                    _normalize_address(table, path.parent)
                try:
                    convert_settings({key: {name: table}})
                except msgspec.ValidationError as error:
                    message = str(error).replace("[...]", f".{name}", 1)
                    raise msgspec.ValidationError(message.replace("`key`", repr(name))) from error
        return convert_settings(values, path.parent)
    except FileNotFoundError as error:
        raise UserError(f"No settings file at {path}.") from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        reason = str(error).replace("$.", "")
        raise UserError(f"{path}: {reason}. docs/operations.md describes the file.") from error


def _normalize_address(table: dict[str, Any], directory: Path) -> None:
    """Accept a camera index without quotes, and a recording's path relative to `directory`."""
    if type(table.get("camera")) is int:
        table["camera"] = str(table["camera"])
    source = table.get("source")
    if source and isinstance(source, str) and os.path.exists(directory / source):  # noqa: PTH110
        table["source"] = str(directory / source)
