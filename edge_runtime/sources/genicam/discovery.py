"""Finds GenICam cameras through every library that is installed."""

import importlib
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import cast

from edge_runtime.errors import UserError
from edge_runtime.sources.genicam.device import Device, DeviceInfo, Library

EMULATOR_VARIABLE = "PYLON_CAMEMU"
"""The number of cameras that pylon emulates. While it is set, no network or bus is searched."""


def list_cameras() -> list[DeviceInfo]:
    """List each camera once, under the library that would open it."""
    cameras: dict[str, DeviceInfo] = {}
    for library in _import_libraries():
        for camera in library.list_devices():
            cameras.setdefault(camera.serial, camera)
    return list(cameras.values())


def open_device(serial: str) -> Device:
    cameras: list[DeviceInfo] = []
    for library in _import_libraries():
        cameras += library.list_devices()
        if any(camera.serial == serial for camera in cameras):
            return library.open_device(serial)
    raise UserError(
        f"no camera has the serial number {serial}; found: {', '.join(map(str, cameras)) or 'none'}"
        ". Check its power, its cable and, on GigE, that it shares a subnet with this machine"
    )


def _import_libraries() -> Iterator[Library]:
    """Yield the maker's own library first, and import the next only when it is needed."""
    is_installed = False
    for name in ["pylon"] if EMULATOR_VARIABLE in os.environ else ["pylon", "aravis"]:
        with suppress(ImportError):
            library = importlib.import_module(f"{__package__}.{name}")
            is_installed = True
            yield cast(Library, library)
    if not is_installed:
        raise UserError(
            'GenICam cameras need an extra: pip install ".[aravis]" for any maker, with the '
            'system package gir1.2-aravis-0.8, or ".[pylon]" for Basler'
        )
