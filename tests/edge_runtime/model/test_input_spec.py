import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_runtime.errors import FrameError
from edge_runtime.model.input_spec import InputSpec, to_model_input

sides = st.integers(1, 200)
specs = st.builds(InputSpec, st.integers(1, 48), st.integers(1, 48), st.sampled_from([1, 3]))


@given(sides, sides, st.sampled_from([(), (1,), (3,)]), specs, st.integers(0, 255))
def test_model_input_has_spec_shape_and_keeps_brightness(rows, columns, depth, spec, level):
    tile = to_model_input(np.full((rows, columns, *depth), level, np.uint8), spec)
    np.testing.assert_array_equal(tile, np.full(spec.shape, level, np.uint8), strict=True)


@given(sides, sides, st.integers(8, 48), st.integers(8, 48), st.booleans(), st.data())
def test_resize_keeps_one_pixel_scratch(rows, columns, height, width, is_horizontal, data):
    image = np.zeros((rows, columns), np.uint8)
    lines = image if is_horizontal else image.T
    lines[data.draw(st.integers(0, len(lines) - 1))] = 255
    assert to_model_input(image, InputSpec(height, width, 1)).any()


@given(st.integers(8, 16), st.floats(0, 1))
def test_uint16_is_scaled_by_recorded_bits(bits, fraction):
    full_scale = 2**bits - 1
    value = round(fraction * full_scale)
    tile = to_model_input(np.full((2, 2), value, np.uint16), InputSpec(2, 2, 1, bits))
    assert abs(int(tile[0, 0, 0]) - 255 * value / full_scale) <= 0.501


def test_bgr_converts_to_rgb_or_grey():
    blue = np.full((4, 4, 3), (255, 0, 0), np.uint8)
    assert to_model_input(blue, InputSpec(2, 2, 3))[0, 0].tolist() == [0, 0, 255]
    assert to_model_input(blue, InputSpec(2, 2, 1))[0, 0].tolist() == [29]


@pytest.mark.parametrize(
    ("image", "bits", "message"),
    [
        (np.zeros((4, 4), np.uint16), None, "the model takes uint8"),
        (np.full((4, 4), 4096, np.uint16), 12, "takes 12-bit images"),
        (np.zeros((4, 4), np.float32), 12, "float32"),
        (np.zeros((4, 4, 4), np.uint8), None, "need grey or BGR"),
        (np.zeros((0, 4), np.uint8), None, "need grey or BGR"),
    ],
)
def test_unsupported_pixel_format_is_rejected(image, bits, message):
    with pytest.raises(FrameError, match=message):
        to_model_input(image, InputSpec(2, 2, 1, bits))
