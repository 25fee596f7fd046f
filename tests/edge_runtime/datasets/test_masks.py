import base64
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_runtime import UserError
from edge_runtime.datasets.dataset import load_dataset
from edge_runtime.datasets.masks import RELATIVE, MaskFile, Polygon, Region, RunLength, read_mask
from tests.support.annotation_formats import HEIGHT, WIDTH, write_file, write_images

SIZE = HEIGHT, WIDTH
IDS = np.zeros(SIZE, np.uint8)
IDS[5:15, 5:15], IDS[20:30, 45:55] = 1, 2
DEFECTS = (IDS > 0).astype(np.uint8)
OUTLINED = np.where(cv2.dilate(DEFECTS, np.ones((5, 5))) > DEFECTS, 255, IDS).astype(np.uint8)
ENCODINGS = {
    "binary": DEFECTS * 255,
    "ids": IDS,
    "16-bit ids": np.array([0, 1, 4000], np.uint16)[IDS],
    "a class at 255": np.array([0, 1, 255], np.uint8)[IDS],
    "colours": np.array([[0, 0, 0], [32, 12, 48], [83, 50, 250]], np.uint8)[IDS],
    "coloured background": np.array([[84, 1, 68], [140, 145, 33], [0, 0, 0]], np.uint8)[IDS],
    "white background": 255 - DEFECTS * 255,
    "outline": OUTLINED,
    "white on transparent": np.dstack([DEFECTS * 0 + 255] * 3 + [DEFECTS * 255]),
    "black on transparent": np.dstack([DEFECTS * 0] * 3 + [DEFECTS * 90]),
    "opaque alpha": np.dstack([DEFECTS * 255] * 3 + [DEFECTS * 0 + 255]),
}


def read_shape(shape, size=SIZE):
    return read_mask((Region("pit", shape, Path("labels")),), size)


@pytest.mark.parametrize("name", ENCODINGS)
def test_mask_image_keeps_every_defect(tmp_path, name):
    cv2.imwrite(str(tmp_path / "mask.png"), ENCODINGS[name])
    np.testing.assert_array_equal(read_shape(MaskFile(tmp_path / "mask.png")), DEFECTS)


def test_jpeg_ringing_is_no_defect_and_a_dim_class_is_one(tmp_path):
    cv2.imwrite(str(tmp_path / "mask.jpg"), np.array([0, 60, 255], np.uint8)[IDS])
    np.testing.assert_array_equal(read_shape(MaskFile(tmp_path / "mask.jpg")), DEFECTS)


def test_masks_of_several_rows_are_united(tmp_path):
    write_images(tmp_path)
    for value in (1, 2):
        cv2.imwrite(str(tmp_path / f"{value}.png"), np.uint8(value == IDS))
    write_file(tmp_path / "t.csv", "path,label,mask\na.png,pit,1.png\na.png,pit,2.png\n")
    [mask] = load_dataset(tmp_path / "t.csv").masks
    np.testing.assert_array_equal(read_mask(mask, SIZE), DEFECTS)


@given(st.tuples(*[st.floats(0, 1)] * 4))
def test_no_box_within_the_image_vanishes(corners):
    assert read_shape(Polygon.from_box(corners, RELATIVE)).any()


def test_annotations_follow_an_image_resized_in_proportion():
    actual = read_shape(Polygon.from_box((10, 10, 30, 30), (2 * HEIGHT, 2 * WIDTH)))
    np.testing.assert_array_equal(actual, IDS == 1)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        (Polygon.from_box((1, 1, 5, 5), (WIDTH, HEIGHT)), "40×60 pixels, and its image has 60×40"),
        (Polygon.from_box((1, 1, 5, 1e12), None), "no polygon within the image"),
        (Polygon.from_box((1, 1, 5, float("nan")), None), "no polygon within the image"),
        (RunLength((5, 10**12), SIZE), "its runs have"),
        (MaskFile(Path(__file__)), "cannot identify"),
    ],
)
def test_invalid_shape_is_refused(shape, message):
    with pytest.raises(UserError, match=message):
        read_shape(shape)


def test_labelme_circles_lines_and_bitmaps_become_masks(tmp_path):
    write_images(tmp_path)
    bitmap = base64.b64encode(cv2.imencode(".png", np.ones((10, 10), np.uint8))[1]).decode()
    shapes = {
        "a": {"shape_type": "circle", "points": [[20, 20], [30, 20]]},
        "b": {"shape_type": "linestrip", "points": [[5, 5], [24, 5], [24, 14]]},
        "c": {"shape_type": "point", "points": [[7, 9]]},
        "d": {"shape_type": "mask", "points": [[45, 20], [54, 29]], "mask": bitmap},
    }
    for name, shape in shapes.items():
        write_file(tmp_path / f"{name}.json", {"shapes": [shape | {"label": "pit"}]})
    circle, line, point, patch = (read_mask(mask, SIZE) for mask in load_dataset(tmp_path).masks)
    assert circle.sum() == pytest.approx(np.pi * 100, rel=0.03)
    assert line.sum() == 29
    assert np.argwhere(point).tolist() == [[9, 7]]
    np.testing.assert_array_equal(patch, IDS == 2)


def test_defect_along_the_whole_border_is_no_background(tmp_path):
    rim = np.pad(np.zeros((HEIGHT - 4, WIDTH - 4), np.uint8), 2, constant_values=255)
    cv2.imwrite(str(tmp_path / "mask.png"), rim)
    np.testing.assert_array_equal(read_shape(MaskFile(tmp_path / "mask.png")), rim > 0)
