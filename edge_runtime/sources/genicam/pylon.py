"""Basler cameras and Basler's emulator, through pypylon."""

import os
from typing import Any

from pypylon import genicam, pylon

from edge_runtime.sources.genicam.device import BUFFER_COUNT, Buffer, DeviceInfo
from edge_runtime.sources.genicam.discovery import EMULATOR_VARIABLE

EMULATOR_CLASS = "BaslerCamEmu"


def list_devices() -> list[DeviceInfo]:
    if (transport := _get_transport()) is None:  # PYLON_CAMEMU=0 loads no emulator.
        return []
    return [
        DeviceInfo(info.GetSerialNumber(), f"{info.GetVendorName()} {info.GetModelName()}", "pylon")
        for info in transport.EnumerateDevices()
    ]


def open_device(serial: str) -> "PylonDevice":
    transport = _get_transport()
    infos = {info.GetSerialNumber(): info for info in transport.EnumerateDevices()}
    return PylonDevice(pylon.InstantCamera(transport.CreateDevice(infos[serial])))


def _get_transport() -> Any:
    factory = pylon.TlFactory.GetInstance()
    return factory.CreateTl(EMULATOR_CLASS) if EMULATOR_VARIABLE in os.environ else factory


class PylonDevice:
    def __init__(self, camera: Any) -> None:
        self._camera = camera
        # The default configuration would overwrite the camera's settings on opening.
        camera.RegisterConfiguration(None, pylon.RegistrationMode_ReplaceAll, pylon.Cleanup_None)
        camera.Open()
        camera.MaxNumBuffer.Value = BUFFER_COUNT
        self._nodes = camera.GetNodeMap()
        self.is_emulator = camera.GetDeviceInfo().GetDeviceClass() == EMULATOR_CLASS

    def has_feature(self, name: str) -> bool:
        try:
            return bool(genicam.IsAvailable(self._nodes.GetNode(name)))
        except genicam.LogicalErrorException:
            return False

    def read_feature(self, name: str) -> str:
        node = self._nodes.GetNode(name)
        node.ToString(False, True)  # IgnoreCache refreshes the value, but this text is rounded.
        return str(node.Value)

    def list_choices(self, name: str) -> list[str]:
        return list(getattr(self._nodes.GetNode(name), "Symbolics", ()))

    def write_feature(self, name: str, value: str) -> None:
        self._nodes.GetNode(name).FromString(value)

    def execute_command(self, name: str) -> None:
        self._nodes.GetNode(name).Execute()

    def wait_for_trigger_ready(self, timeout_s: float) -> None:
        if self._camera.CanWaitForFrameTriggerReady():
            timeout_ms = round(1000 * timeout_s)
            self._camera.WaitForFrameTriggerReady(timeout_ms, pylon.TimeoutHandling_Return)

    def start_acquisition(self) -> None:
        self._camera.StartGrabbing(pylon.GrabStrategy_OneByOne)

    def stop_acquisition(self) -> None:
        self._camera.StopGrabbing()

    def pop_buffer(self, timeout_s: float) -> Buffer | None:
        timeout_ms = round(1000 * timeout_s)
        with self._camera.RetrieveResult(timeout_ms, pylon.TimeoutHandling_Return) as result:
            if not result.IsValid():
                return None
            if not result.GrabSucceeded():
                return Buffer(None)
            size = result.GetWidth(), result.GetHeight(), result.GetPaddingX()
            return Buffer(result.GetBuffer(), result.GetBlockID(), *size)

    def close(self) -> None:
        self._camera.Close()
