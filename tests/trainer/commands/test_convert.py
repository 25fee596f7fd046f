import csv
import shutil

import numpy as np
import pytest

from edge_runtime.datasets.dataset import load_dataset
from edge_runtime.datasets.masks import read_class_mask
from tests.support import annotation_formats as formats
from tests.support.commands import run_trainer


@pytest.mark.parametrize("write_format", [formats.write_coco_cvat, formats.write_voc_masks])
def test_converted_table_reads_back_the_same_after_a_move(tmp_path, write_format):
    write_format(tmp_path / "before/data")
    run_trainer("convert", tmp_path / "before/data", "--out", tmp_path / "before/table")
    root = (tmp_path / "before").rename(tmp_path / "after")
    with (root / "table/labels.csv").open(encoding="utf-8-sig") as file:
        assert next(csv.reader(file)) == ["path", "label", "group", "mask"]
    expected, actual = load_dataset(root / "data"), load_dataset(root / "table")
    assert (actual.paths, actual.classes) == (expected.paths, expected.classes)
    np.testing.assert_array_equal(actual.label_counts, expected.label_counts)
    for name, mask in zip(formats.BOXES, actual.masks, strict=True):
        indices = read_class_mask(mask or (), (formats.HEIGHT, formats.WIDTH), formats.CLASSES)
        np.testing.assert_array_equal(indices + 1, formats.draw_indices(name))


def test_convert_keeps_subsets_and_never_overwrites_a_table(tmp_path):
    data, output_directory = tmp_path / "data", tmp_path / "table"
    formats.write_coco_roboflow(data)
    shutil.copytree(data / "train", data / "test", ignore=shutil.ignore_patterns("*.json"))
    arguments = "convert", data, "--out", output_directory
    assert "--unannotated good" in run_trainer(*arguments, status=1).stderr
    run_trainer(*arguments, "--unannotated", "good")
    assert load_dataset(output_directory).subsets == ["test"] * 4 + [""] * 4
    assert "may hold edits" in run_trainer(*arguments, status=1).stderr
