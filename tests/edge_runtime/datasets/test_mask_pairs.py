import cv2
import numpy as np
import pytest

from edge_runtime import UserError
from edge_runtime.datasets.dataset import load_dataset
from edge_runtime.datasets.masks import read_mask


def test_kolektor_layout_gives_labels_masks_and_subsets(tmp_path):
    for name, defect_rows in (("train/1", 0), ("train/2", 3), ("test/3", 2)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        mask = np.zeros((20, 10), np.uint8)
        mask[5 : 5 + defect_rows, 4:6] = 255
        cv2.imwrite(f"{tmp_path / name}.png", mask + 1)
        cv2.imwrite(f"{tmp_path / name}_GT.png", mask)
    dataset = load_dataset(tmp_path)
    labels = [dataset.classes[index] for index in dataset.label_counts.argmax(1)]
    areas = [read_mask(mask or (), (20, 10)).sum() for mask in dataset.masks]
    actual = list(zip(dataset.subsets, labels, areas, strict=True))
    assert actual == [("test", "defect", 4), ("", "good", 0), ("", "defect", 6)]

    (tmp_path / "train/1_GT.png").unlink()
    with pytest.raises(UserError, match=r"1\.png"):
        load_dataset(tmp_path)
