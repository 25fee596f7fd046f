"""GenICam cameras: Basler's emulator, and Aravis's fake GigE camera on a private network."""

import sys
import time
from contextlib import closing
from dataclasses import replace
from functools import partial

import cv2
import numpy as np
import pytest

from edge_runtime import UserError
from edge_runtime.camera.controls import Controls
from edge_runtime.sources.driver import DriverConfig, open_driver
from edge_runtime.sources.genicam.device import Buffer
from edge_runtime.sources.genicam.driver import count_missing_frames
from edge_runtime.sources.genicam.pixel_formats import decode_buffer, parse_pixel_format
from edge_runtime.sources.live_source import LiveSource
from edge_runtime.sources.target import parse_target
from tests.support.emulator import create_emulator_controls
from tests.support.gige import EXPOSURE_REGISTER, SERIAL, GigENetwork
from tests.support.processes import wait_until

EMULATOR = "genicam:0815-0000"
TIMEOUT_S = 20
COLOURS = [(40 + 20 * index, 120, 220) for index in range(8)]


@pytest.fixture
def image_directory(tmp_path, monkeypatch):
    pytest.importorskip("pypylon")
    monkeypatch.setenv("PYLON_CAMEMU", "1")
    for index, colour in enumerate(COLOURS):
        cv2.imwrite(str(tmp_path / f"{index}.png"), np.full((48, 64, 3), colour, np.uint8))
    return tmp_path


def open_emulator(image_directory, timeout_s=TIMEOUT_S, **controls):
    target = parse_target(EMULATOR, create_emulator_controls(image_directory, **controls))
    return closing(open_driver(DriverConfig(target, "timestamps", timeout_s)))


def wait_for_frame(source, condition=lambda frame: True):
    deadline = time.monotonic() + TIMEOUT_S
    while not ((frame := source.read_frame(0.1)) and condition(frame)):
        assert time.monotonic() < deadline
    return frame


def wait_until_ready(source):
    deadline = time.monotonic() + TIMEOUT_S
    while not source.is_ready:
        source.read_idle_frame(0.05)
        assert time.monotonic() < deadline


@pytest.mark.parametrize(
    "pixel_format",
    [
        *["Mono8", "Mono10", "Mono12", "Mono16", "RGB8Packed", "BGR8Packed", "BGRA8Packed"],
        *["RGB16Packed", "BayerRG8", "BayerGB10", "BayerGR12", "BayerBG16"],
    ],
)
def test_pixel_formats_give_the_same_image(image_directory, pixel_format):
    with open_emulator(image_directory, pixel_format=pixel_format) as driver:
        image = driver.read_frame().image
    expected = np.full((48, 64, 3), COLOURS[0], np.uint8)
    if pixel_format.startswith("Mono"):
        expected = expected @ [0.125, 0.625, 0.25]  # The luma weights of pylon.
    assert (image.dtype, image.shape) == (np.uint8, expected.shape)
    np.testing.assert_allclose(image, expected, atol=4)


def test_row_padding_is_dropped_and_short_buffer_is_incomplete():
    buffer = Buffer(np.array([4095, 0, 7, 0, 2048, 7], "<u2").tobytes(), 1, 2, 2, row_padding=2)
    assert decode_buffer(buffer, parse_pixel_format("Mono12")).tolist() == [[255, 0], [0, 128]]
    assert decode_buffer(buffer._replace(height=3), parse_pixel_format("Mono12")) is None


@pytest.mark.parametrize("name", ["Mono12Packed", "Mono12p", "BayerRG12Packed", "YUV422_8"])
def test_unsupported_pixel_format_is_rejected(name):
    with pytest.raises(UserError, match=f"{name} is not supported"):
        parse_pixel_format(name)


@pytest.mark.parametrize(
    ("previous_id", "frame_id", "expected"),
    [(0, 1, 0), (5, 8, 2), (65535, 1, 0), (65534, 2, 2), (65535, 65536, 0), (900, 1, 1)],
)
def test_missing_frames_are_counted_across_the_wrap(previous_id, frame_id, expected):
    assert count_missing_frames(previous_id, frame_id) == expected


def test_controls_are_read_back(image_directory):
    requested = {"gain": 3.0, "frame_rate": 50.0, "offset_x": 16}
    options = {"features": ["ReverseX=True"], "trigger_source": "Line2"}
    with open_emulator(image_directory, **options, **requested) as driver:
        actual = driver.controls.get_set_values()
        assert driver.read_frame() is None
    assert {name: actual[name] for name in requested} == pytest.approx(requested, rel=0.01)
    assert actual["trigger_source"] == "Line2"


@pytest.mark.parametrize(
    ("controls", "message"),
    [
        ({"exposure": 1e12}, "rejected ExposureTime=1e"),
        ({"features": ["Gama=1"]}, "no feature Gama"),
        ({"trigger_source": "Line9"}, "Line9 is invalid; expected one of Software, Line1"),
    ],
)
def test_invalid_control_is_named(image_directory, controls, message):
    with pytest.raises(UserError, match=message):
        open_emulator(image_directory, **controls)


def test_software_trigger_faults_incomplete_extra_and_late_frames(image_directory, monkeypatch):
    with open_emulator(image_directory) as driver:
        device = driver._device
        assert tuple(driver.read_frame().image[0, 0]) == COLOURS[0]
        device.write_feature("ForceFailedBufferCount", "1")
        device.execute_command("ForceFailedBuffer")
        frame = driver.read_frame()
        assert (frame.image, frame.fault) == (None, "lost_frame")
        assert driver.read_frame().image is not None

        def wait_for_buffer():
            wait_until(lambda: device._camera.NumReadyBuffers.Value, "a buffer is ready")

        device.wait_for_trigger_ready(TIMEOUT_S)
        device.execute_command("TriggerSoftware")
        wait_for_buffer()
        frame = driver.read_frame()
        assert (frame.image, frame.fault) == (None, "extra_frame")

        with monkeypatch.context() as patch:  # The frame arrives just after the timeout.
            patch.setattr(device, "pop_buffer", lambda timeout_s: timeout_s and wait_for_buffer())
            assert driver.read_frame().fault == "lost_frame"
        assert not device._camera.NumReadyBuffers.Value
        assert driver.read_frame().image is not None


def test_duplicate_incomplete_buffer_does_not_shift_frames(image_directory, monkeypatch):
    """The third trigger's frame is still in transit when the fourth is sent."""
    pixels = bytes(64 * 48 * 3)
    buffers = [Buffer(pixels, 1, 64, 48), Buffer(None), Buffer(None), Buffer(pixels, 3, 64, 48)]
    with open_emulator(image_directory) as driver:
        monkeypatch.setattr(driver._device, "pop_buffer", lambda wait_s: wait_s and buffers.pop(0))
        has_image = [driver.read_frame().image is not None for _ in range(4)]
    assert has_image == [True, False, False, False]


def test_hardware_trigger_brackets_the_exposure_time(image_directory, monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    with open_emulator(image_directory, trigger_source="Line1") as driver:
        arrivals = [1000 + 0.005 * index for index in range(1, 200)] + [1001.5]
        buffers = [Buffer(bytes(64 * 48 * 3), index, 64, 48) for index in range(200)]

        def pop_buffer(timeout_s):
            now[0] = min(max(now[0], arrivals[0]), now[0] + timeout_s)
            if arrivals[0] <= now[0]:
                return arrivals.pop(0) and buffers.pop(0)

        monkeypatch.setattr(driver._device, "pop_buffer", pop_buffer)
        for frame in [driver.read_frame() for _ in range(199)]:  # Faster than the poll interval.
            assert 0.05 < frame.captured - frame.exposed < frame.max_wait_s
        now[0] += 3  # The process stalls while the last frame arrives.
        assert driver.read_frame().exposed < 1001.5


def test_source_exposes_one_frame_for_each_request(image_directory):
    controls = create_emulator_controls(image_directory)
    with closing(LiveSource(EMULATOR, controls, TIMEOUT_S, "timestamps")) as source:
        wait_until_ready(source)
        for index in range(20):
            assert source.read_idle_frame(0.001) is None
            start_time = time.monotonic()
            frame = source.read_frame(TIMEOUT_S, start_time)
            assert start_time <= frame.exposed <= frame.captured <= time.monotonic()
            assert tuple(frame.image[0, 0]) == COLOURS[index % len(COLOURS)]
            assert (frame.number, frame.is_frozen) == (index, False)


def test_unknown_serial_lists_the_cameras(image_directory):
    with pytest.raises(UserError, match=r"found: genicam:0815-0000 \(Basler Emulation"):
        open_driver(DriverConfig(parse_target("genicam:4711"), "newest", 1))


def test_gige_camera_survives_packet_loss_and_a_pulled_link(tmp_path, monkeypatch):
    """The fake camera's first pixel advances by one level for each frame at this exposure."""
    controls = Controls(64, 48, "Mono8", exposure=10_000, frame_rate=200)
    with GigENetwork(tmp_path) as network:
        monkeypatch.setattr(sys, "executable", str(network.python))
        with closing(LiveSource(f"genicam:{SERIAL}", controls, 1.0, "timestamps")) as source:
            wait_until_ready(source)
            read_reply = partial(wait_for_frame, source, lambda frame: frame.live)
            first_level = int(read_reply().image[0, 0])
            network.set_packet_loss(0.1)
            frames = [read_reply() for _ in range(12)]
            network.set_packet_loss(1)
            frames.append(read_reply())
            network.set_packet_loss(0)
            frames.append(read_reply())
            assert [frame.image is None for frame in frames[-2:]] == [True, False]
            for index, frame in enumerate(frames, 1):
                if frame.image is None:
                    assert frame.fault == "lost_frame"
                else:
                    assert frame.image[0, 0] == (first_level + index) % 255

            source.apply_controls(replace(controls, trigger_source="Line0"))
            wait_until_ready(source)
            assert source.read_frame(1.2) is None
            for packet_loss in (0, 1, 0):
                network.set_packet_loss(packet_loss)
                network.pulse_trigger_line()
                time.sleep(0.05)
            before, lost, after = (wait_for_frame(source) for _ in range(3))
            assert (lost.image, lost.fault, lost.number) == (None, "lost_frame", before.number + 1)
            assert after.image[0, 0] == (int(before.image[0, 0]) + 2) % 255

            network.set_link("down")
            assert wait_for_frame(source).fault == "no_frame"
            assert not source.is_ready
            network.evaluate(f"camera.write_register({EXPOSURE_REGISTER}, 5000)")
            network.set_link("up")
            wait_until_ready(source)
            network.pulse_trigger_line()
            frame = wait_for_frame(source, lambda frame: frame.image is not None)
            assert frame.controls.exposure == 10_000
