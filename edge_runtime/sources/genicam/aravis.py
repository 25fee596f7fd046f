"""GigE Vision and USB3 Vision cameras of any maker, through Aravis."""

from contextlib import suppress
from typing import Any

import gi

from edge_runtime.sources.genicam.device import BUFFER_COUNT, Buffer, DeviceInfo

try:
    gi.require_version("Aravis", "0.8")
except ValueError as error:
    raise ImportError(str(error)) from error

from gi.repository import Aravis, GLib


def list_devices() -> list[DeviceInfo]:
    Aravis.update_device_list()
    return [
        DeviceInfo(
            Aravis.get_device_serial_nbr(index),
            f"{Aravis.get_device_vendor(index)} {Aravis.get_device_model(index)}",
            "Aravis",
        )
        for index in range(Aravis.get_n_devices())
    ]


def open_device(serial: str) -> "AravisDevice":
    """Open a camera that the last call of `list_devices` found."""
    indices = {Aravis.get_device_serial_nbr(i): i for i in range(Aravis.get_n_devices())}
    return AravisDevice(Aravis.Camera.new(Aravis.get_device_id(indices[serial])))


class AravisDevice:
    is_emulator = False

    def __init__(self, camera: Any) -> None:
        self._camera, self._device = camera, camera.get_device()
        self._device.set_range_check_policy(Aravis.RangeCheckPolicy.ENABLE)
        self._stream: Any = None
        with suppress(GLib.Error):  # It may still be streaming to a host that disconnected.
            camera.stop_acquisition()

    def has_feature(self, name: str) -> bool:
        return bool(self._device.is_feature_available(name))

    def read_feature(self, name: str) -> str:
        return str(self._device.get_feature(name).get_value_as_string())

    def list_choices(self, name: str) -> list[str]:
        if not isinstance(self._device.get_feature(name), Aravis.GcEnumeration):
            return []
        return list(self._device.dup_available_enumeration_feature_values_as_strings(name))

    def write_feature(self, name: str, value: str) -> None:
        self._device.get_feature(name).set_value_from_string(value)

    def execute_command(self, name: str) -> None:
        self._device.execute_command(name)

    def wait_for_trigger_ready(self, timeout_s: float) -> None:
        """Aravis has no such query. An ignored trigger is reported as a lost frame."""

    def start_acquisition(self) -> None:
        # A new GigE stream has a new UDP port, so no packet of an earlier frame reaches it.
        self._stream = self._camera.create_stream(None, None)
        payload_size = self._camera.get_payload()
        if self._camera.is_gv_device():  # The default socket buffer is smaller than one frame.
            self._stream.props.socket_buffer = Aravis.GvStreamSocketBuffer.AUTO
        for _ in range(BUFFER_COUNT):
            self._stream.push_buffer(Aravis.Buffer.new_allocate(payload_size))
        self._camera.start_acquisition()

    def stop_acquisition(self) -> None:
        if self._stream is not None:
            self._camera.stop_acquisition()
            self._stream = None

    def pop_buffer(self, timeout_s: float) -> Buffer | None:
        if (buffer := self._stream.timeout_pop_buffer(round(1e6 * timeout_s))) is None:
            return None
        try:
            if buffer.get_status() != Aravis.BufferStatus.SUCCESS:
                return Buffer(None)
            size = buffer.get_image_width(), buffer.get_image_height()
            return Buffer(
                buffer.get_data(), buffer.get_frame_id(), *size, buffer.get_image_padding()[0]
            )
        finally:
            self._stream.push_buffer(buffer)

    def close(self) -> None:
        if self._camera.is_gv_device():  # Otherwise it stays locked until its heartbeat timeout.
            self._device.leave_control()
