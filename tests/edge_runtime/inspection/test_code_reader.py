"""Serial numbers from codes. OpenCV encodes the QR codes, independently of the reader."""

import cv2
import numpy as np
import pytest

from edge_runtime.errors import FrameError
from tests.support.tiny_model import add_sensor_noise

zxingcpp = pytest.importorskip("zxingcpp")
from edge_runtime.inspection.code_reader import read_serial  # noqa: E402


def draw_code(text, symbology="qr", angle=20):
    if symbology == "qr":
        modules = cv2.QRCodeEncoder.create().encode(text)
    else:
        modules = np.array(zxingcpp.create_barcode(text, zxingcpp.DataMatrix).to_image())
    code = cv2.resize(modules, None, fx=5, fy=5, interpolation=cv2.INTER_NEAREST)
    code = np.pad(code, 60, constant_values=255)
    rotation = cv2.getRotationMatrix2D((len(code) / 2, len(code) / 2), angle, 1)
    code = cv2.warpAffine(code, rotation, code.shape, borderValue=255)
    return add_sensor_noise(60 + 0.5 * code)


@pytest.mark.parametrize("symbology", ["qr", "data matrix"])
def test_serial_is_read_in_every_pixel_format(symbology):
    grey = draw_code("007-A/b=1", symbology)
    for image in (grey, 255 - grey, np.dstack(3 * [grey]), 16 * grey.astype(np.uint16)):
        assert read_serial(image) == "007-A/b=1"


def test_missing_occluded_ambiguous_or_long_code_is_a_fault():
    first, second = draw_code("A1"), draw_code("A2")
    occluded = first.copy()
    occluded[: len(first) // 2] = 187
    for image in (first[:40], occluded, np.hstack([first, second]), draw_code(300 * "x", angle=0)):
        with pytest.raises(FrameError) as raised:
            read_serial(image)
        assert raised.value.reason == "unreadable_code"
    assert read_serial(np.hstack([first, first])) == "A1"
