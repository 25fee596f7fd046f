"""Writes a camera file's controls to GenICam features, and reads them back."""

import math
import re
from contextlib import suppress

from edge_runtime.camera.controls import RELATIVE_TOLERANCE, Controls
from edge_runtime.errors import UserError
from edge_runtime.sources.genicam.device import Device

FEATURE_NAMES = {
    "exposure": ("ExposureTime", "ExposureTimeAbs"),
    "gain": ("Gain", "GainRaw"),
    "frame_rate": ("AcquisitionFrameRate", "AcquisitionFrameRateAbs"),
}
"""Each control's current feature name, and its name on older GigE cameras."""
MANUAL_SWITCHES = {
    "exposure": ("ExposureAuto", "Off"),
    "gain": ("GainAuto", "Off"),
    "frame_rate": ("AcquisitionFrameRateEnable", "true"),
}


class FeatureWriter:
    """Verifies each write, and appends the feature's previous value to `undo_log`."""

    def __init__(self, device: Device, undo_log: list[tuple[str, str]]) -> None:
        self._device, self._undo_log = device, undo_log

    def apply_controls(self, controls: Controls, trigger_source: str) -> None:
        """Named features go first, as binning or a user set changes the range of the others."""
        values = controls.get_set_values()
        self._write_if_present("TriggerSelector", "FrameStart")
        for assignment in values.get("features", ()):
            name, separator, value = (text.strip() for text in assignment.partition("="))
            self._write(name, value if separator else None)
        self._write_if_present("AcquisitionMode", "Continuous")
        if controls.pixel_format:
            self._write("PixelFormat", controls.pixel_format)
        for size, offset, offset_feature in [
            ("width", "offset_x", "OffsetX"),
            ("height", "offset_y", "OffsetY"),
        ]:
            if size in values:  # The size's maximum shrinks with the offset.
                self._write_if_present(offset_feature, "0")
                self._write(size.title(), str(values[size]))
            if offset in values:
                self._write(offset_feature, str(values[offset]))
        for control, names in FEATURE_NAMES.items():
            if control in values:
                self._write_if_present(*MANUAL_SWITCHES[control])
                name = next(filter(self._device.has_feature, names), names[0])
                self._write(name, f"{values[control]:.12g}")
        self._write_if_present("TriggerSelector", "FrameStart")
        if trigger_source == "Off":
            self._write_if_present("TriggerMode", "Off")
        else:
            self._write("TriggerSource", trigger_source)
            self._write("TriggerMode", "On")

    def restore_features(self) -> None:
        """Undo every write in reverse order, which also restores each selector."""
        while self._undo_log:
            with suppress(Exception):  # A camera that was replaced may reject a value.
                self._device.write_feature(*self._undo_log.pop())

    def _write_if_present(self, name: str, value: str) -> None:
        if self._device.has_feature(name):
            self._write(name, value)

    def _write(self, name: str, value: str | None) -> None:
        """Write a value, or execute a command if `value` is None."""
        if not self._device.has_feature(name):
            raise UserError(f"the camera has no feature {name}; correct the camera file")
        if (choices := self._device.list_choices(name)) and value not in choices:
            raise UserError(f"{name}={value} is invalid; expected one of {', '.join(choices)}")
        try:
            if value is None:
                return self._device.execute_command(name)
            previous = _normalize_value(self._device.read_feature(name))
            if previous != (value := _normalize_value(value)):
                self._undo_log.append((name, previous))
                self._device.write_feature(name, value)
            actual = _normalize_value(self._device.read_feature(name))
        except Exception as error:
            action = f"executing {name}" if value is None else f"{name}={value}"
            detail = re.split(r" : \w+Exception thrown", str(error))[0]  # Omits C++ source lines.
            raise UserError(f"the camera rejected {action}: {detail}") from error
        if actual != value and not _is_close(actual, value):
            raise UserError(f"{name} is {actual} instead of {value}; correct the camera file")


def read_controls(device: Device) -> Controls:
    def read_number(*names: str) -> float | None:
        name = next(filter(device.has_feature, names), None)
        return None if name is None else float(device.read_feature(name))

    is_triggered = device.has_feature("TriggerMode") and device.read_feature("TriggerMode") == "On"
    return Controls(
        width=int(device.read_feature("Width")),
        height=int(device.read_feature("Height")),
        pixel_format=device.read_feature("PixelFormat"),
        exposure=read_number(*FEATURE_NAMES["exposure"]),
        gain=read_number(*FEATURE_NAMES["gain"]),
        frame_rate=read_number(*FEATURE_NAMES["frame_rate"]),
        offset_x=int(read_number("OffsetX") or 0),
        offset_y=int(read_number("OffsetY") or 0),
        trigger_source=device.read_feature("TriggerSource") if is_triggered else "Off",
    )


def _normalize_value(value: str) -> str:
    return value.lower() if value.lower() in ("true", "false") else value


def _is_close(actual: str, expected: str) -> bool:
    booleans = {"true": "1", "false": "0"}
    try:
        numbers = [float(booleans.get(text, text)) for text in (actual, expected)]
    except ValueError:
        return False
    return math.isclose(*numbers, rel_tol=RELATIVE_TOLERANCE)
