"""A camera file's corrections lose nothing, and a frame or file that does not fit is refused."""

import json

import cv2
import numpy as np
import pytest

from edge_runtime import UserError, load_correction, open_inspector
from edge_runtime.camera.camera_file import CameraFile, Lens, Region
from edge_runtime.camera.correction import Correction
from tests.support.tiny_model import draw_part

SHADING = cv2.imencode(".png", np.array([[65535, 32768]], np.uint16))[1].tobytes()


def create_correction(**fields):
    return Correction(CameraFile(width=64, height=48, **fields))


@pytest.mark.parametrize("k1", [-0.3, 0.2], ids=["barrel", "pincushion"])
@pytest.mark.parametrize("region", [None, Region(30, 2, 34, 20)])
def test_undistortion_keeps_every_border_pixel(k1, region):
    undistorting = create_correction(lens=Lens(64, (30, 25), k1, 0), region=region)
    inside = np.zeros((48, 64), np.uint8)
    inside[undistorting.camera.effective_region.slices] = 1
    border = np.argwhere(inside - cv2.erode(inside, None, borderValue=0))
    assert len(border) > 100
    for y, x in border:
        frame = np.zeros((48, 64), np.uint8)
        frame[y, x] = 255
        assert undistorting.apply(frame).max() > 40, (x, y)
    assert np.ptp(undistorting.apply(np.full((48, 64), 90, np.uint8))) == 0


@pytest.mark.parametrize(("k1", "k2"), [(-0.6, 0), (-1.5, 0.9), (2, 0)])
def test_lens_that_would_lose_pixels_is_rejected(k1, k2):
    with pytest.raises(UserError, match="would lose pixels"):
        create_correction(lens=Lens(64, (32, 24), k1, k2))


@pytest.mark.parametrize(("bits", "dtype"), [(8, np.uint8), (12, np.uint16)])
@pytest.mark.parametrize("channels", [(), (1,), (3,)])
def test_flat_field_equalizes_light_and_preserves_saturation(bits, dtype, channels):
    flat_field, shape, white = (
        create_correction(shading=SHADING, bits=bits),
        (48, 64, *channels),
        2**bits - 1,
    )
    corrected = flat_field.apply(np.full(shape, 100, dtype))
    assert (corrected[:, 0] == 100).all() and (corrected[:, -1] == 200).all()
    assert (flat_field.apply(np.full(shape, white, dtype)) == white).all()


def test_region_is_inspected_only_in_a_matching_frame(model):
    inspector = open_inspector(
        model, "cpu", correction=create_correction(region=Region(0, 0, 16, 48))
    )
    frame = draw_part("rust")
    frame[:, :16] = draw_part("good")[:, :16]
    assert inspector.inspect(frame).verdict == "pass"
    assert inspector.inspect(frame[:, :40]).reason == "resolution"
    assert inspector.inspect(frame.astype(np.uint16)).reason == "pixel_format"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 2}, "Upgrade edge-inspect"),
        ({"gamma": 2}, "unknown field `gamma`"),
        ({"controls": {"exposure_ms": 5}}, "unknown field `exposure_ms`"),
        ({"region": {"x": 60, "y": 0, "width": 5, "height": 5}}, "outside the 64×48 frame"),
        ({"shading": "AAAA"}, "flat field is corrupt"),
    ],
)
def test_invalid_camera_file_is_rejected(tmp_path, changes, message):
    path = tmp_path / "camera.json"
    path.write_text(json.dumps({"format": 1, "width": 64, "height": 48} | changes))
    with pytest.raises(UserError, match=message):
        load_correction(path)


@pytest.mark.parametrize(("bits", "dtype"), [(8, np.uint8), (12, np.uint16)])
@pytest.mark.parametrize("channels", [(), (1,), (3,)])
def test_ignored_pixels_have_no_effect_and_add_no_edges(bits, dtype, channels):
    mask = cv2.circle(np.zeros((48, 64), np.uint8), (20, 5), 15, 255, -1)
    masked = create_correction(ignore_mask=cv2.imencode(".png", mask)[1].tobytes(), bits=bits)
    frame = np.random.default_rng(0).integers(0, 200, (48, 64, *channels), dtype)
    changed = frame.copy()
    changed[mask > 0] = 255
    np.testing.assert_array_equal(masked.apply(changed), masked.apply(frame))
    np.testing.assert_array_equal(masked.apply(frame)[mask == 0], frame[mask == 0])
    assert (masked.apply(np.full_like(frame, 90)) == 90).all()
