import shutil

import cv2
import numpy as np
import pytest

from edge_runtime import UserError
from edge_runtime.datasets.dataset import load_dataset, load_labelled
from edge_runtime.datasets.masks import read_class_mask, read_mask
from tests.support import annotation_formats as formats
from tests.support.annotation_formats import BOXES, CLASSES, HEIGHT, WIDTH, write_file

SIZE = HEIGHT, WIDTH


def get_labels(dataset):
    return {
        path.stem: [dataset.classes[column] for column in np.flatnonzero(counts)]
        for path, counts in zip(dataset.paths, dataset.label_counts, strict=True)
    }


@pytest.mark.parametrize("write_format", formats.WRITERS)
def test_every_format_gives_the_same_labels_and_masks(tmp_path, write_format):
    write_format(tmp_path)
    dataset = load_dataset(tmp_path)
    assert [path.stem for path in dataset.paths] == list(BOXES)
    assert dataset.classes == ["good", *CLASSES]
    assert dataset.label_counts.tolist() == [[0, 1, 0], [0, 0, 1], [0, 1, 1], [1, 0, 0]]
    assert dataset.masks[3] is None
    for name, mask in zip("abc", dataset.masks, strict=False):
        actual = read_class_mask(mask, SIZE, CLASSES) + 1
        np.testing.assert_array_equal(actual, formats.draw_indices(name))


@pytest.mark.parametrize(
    ("write_format", "directory"),
    [
        (formats.write_coco_cvat, "images/default"),
        (formats.write_yolo_roboflow, "train/images"),
        (formats.write_voc, "JPEGImages"),
        (formats.write_labelme, "."),
    ],
)
def test_unannotated_image_is_good_only_if_the_user_says_so(tmp_path, write_format, directory):
    write_format(tmp_path)
    image = shutil.copy(tmp_path / directory / "a.png", tmp_path / directory / "e.png")
    with pytest.raises(UserError, match=r"(?s)1 images .* no annotation.*e\.png"):
        load_dataset(tmp_path)
    assert get_labels(load_dataset(tmp_path, unannotated="good"))["e"] == ["good"]
    assert get_labels(load_dataset(tmp_path, unannotated="unlabelled"))["e"] == []
    assert "e" not in get_labels(load_dataset(tmp_path, unannotated="skip"))
    (image.parent / "OK").mkdir()
    image.rename(image.parent / "OK/e.png")
    assert get_labels(load_dataset(tmp_path))["e"] == ["good"]


def test_images_without_defects_take_the_name_of_the_good_class(tmp_path):
    formats.write_voc(tmp_path)
    assert get_labels(load_dataset(tmp_path, good="Free"))["d"] == ["Free"]
    assert get_labels(load_labelled(tmp_path, ["ok", *CLASSES]))["d"] == ["ok"]


def test_coco_subsets_keep_images_of_the_same_name_apart(tmp_path):
    for subset in ("train", "val", "test"):
        formats.write_images(tmp_path / f"{subset}2017")
        write_file(tmp_path / f"annotations/instances_{subset}2017.json", formats.build_coco("box"))
    dataset = load_dataset(tmp_path)
    assert dataset.subsets == ["test"] * 4 + [""] * 4 + ["val"] * 4
    assert dataset.label_counts.sum(1).tolist() == [1, 1, 2, 1] * 3
    one_file = load_dataset(tmp_path / "annotations/instances_val2017.json")
    assert {path.parent.name for path in one_file.paths} == {"val2017"}
    assert set(one_file.subsets) == {""}


def test_mvtec_masks_belong_to_the_test_images(tmp_path):
    for directory in ("train/good", "train/pit", "test/good", "test/pit"):
        formats.write_images(tmp_path / directory)
    (tmp_path / "ground_truth/pit").mkdir(parents=True)
    cv2.imwrite(str(tmp_path / "ground_truth/pit/a_mask.png"), 255 * formats.draw_indices("a"))
    dataset = load_dataset(tmp_path)
    assert (dataset.classes, len(dataset.paths)) == (["good", "pit"], 16)
    [(path, mask)] = [pair for pair in zip(dataset.paths, dataset.masks, strict=True) if pair[1]]
    assert path.parts[-3:] == ("test", "pit", "a.png")
    np.testing.assert_array_equal(read_mask(mask, SIZE), formats.draw_indices("a"))


@pytest.mark.parametrize(
    ("write_format", "name", "old", "new", "message"),
    [
        (formats.write_coco_roboflow, "train/_annotations.coco.json", "}]}", "", "valid COCO"),
        (formats.write_coco_roboflow, "train/_annotations.coco.json", "a.png", "x.png", "'x.png'"),
        (formats.write_coco_roboflow, "train/_annotations.coco.json", "a.png", "x/b.png", "both"),
        (formats.write_coco_roboflow, "train/_annotations.coco.json", 'y_id": 2', 'y_id": 9', "9"),
        (formats.write_coco_label_studio, "result.json", "{", '{"x":' + "[" * 99_999, "COCO"),
        (formats.write_yolo_darknet, "obj_train_data/b.txt", "1 0.5", "7 0.5", "class 7"),
        (formats.write_yolo_darknet, "obj_train_data/b.txt", " 0.5", " 30.5", "line 1"),
        (formats.write_yolo_cvat, "data.yaml", "names:", "names: [", "valid YOLO"),
        (formats.write_voc, "Annotations/a.xml", "</annotation>", "", "valid Pascal VOC"),
        (formats.write_voc, "Annotations/a.xml", "<name>pit", "<name>", "no class name"),
        (formats.write_voc_masks, "labelmap.txt", "250,50", "250,51", "no class name"),
        (formats.write_labelme, "a.json", '"points"', '"dots"', "valid LabelMe"),
    ],
    ids=lambda value: str(getattr(value, "__name__", value))[:20],
)
def test_invalid_annotations_are_refused_with_the_cause(
    tmp_path, write_format, name, old, new, message
):
    write_format(tmp_path)
    write_file(tmp_path / name, (tmp_path / name).read_text().replace(old, new, 1))
    with pytest.raises(UserError, match=message):
        load_dataset(tmp_path)


def test_class_directory_may_hold_a_copy_of_suspects_csv(tmp_path):
    for name in ("good", "pit"):
        formats.write_images(tmp_path / name)
    for name in ("pit/suspects.csv", "model/suspects.csv", "model/calibration.png"):
        write_file(tmp_path / name, "")
    assert load_dataset(tmp_path).label_counts.sum(0).tolist() == [4, 4]


@pytest.mark.parametrize("name", ["pit", "good/lot2", "good/e.png"])
def test_dangling_symlink_is_an_error(tmp_path, name):
    formats.write_images(tmp_path / "good")
    (tmp_path / name).symlink_to(tmp_path / "unmounted")
    with pytest.raises(UserError, match=f"{name} -> "):
        load_dataset(tmp_path)


@pytest.mark.parametrize("write_format", [formats.write_workbook, formats.write_yolo_cvat])
def test_files_may_be_symlinks_into_a_cache(tmp_path, write_format):
    write_format(tmp_path / "data")
    expected = get_labels(load_dataset(tmp_path / "data"))
    for number, path in enumerate([path for path in tmp_path.rglob("*") if path.is_file()]):
        path.symlink_to(path.rename(tmp_path / str(number)))
    (tmp_path / "data/images").symlink_to((tmp_path / "data/images").rename(tmp_path / "moved"))
    assert get_labels(load_dataset(tmp_path / "data")) == expected


def test_export_with_an_empty_annotation_file_gives_no_class_named_images(tmp_path):
    formats.write_coco_label_studio(tmp_path)
    write_file(tmp_path / "result.json", "")
    with pytest.raises(UserError, match="no class directories or readable annotation files"):
        load_dataset(tmp_path)


def test_class_directory_or_flag_wins_over_an_empty_list_of_shapes(tmp_path):
    for name in ("good", "crack"):
        formats.write_images(tmp_path / name)
    outline = {"label": "ok", "points": [[0, 0], [9, 0], [9, 9]]}
    write_file(tmp_path / "crack/a.json", {"shapes": []})
    write_file(tmp_path / "good/a.json", {"shapes": [outline], "flags": {"crack": True}})
    write_file(tmp_path / "notes.yaml", "filenames: []")
    assert load_dataset(tmp_path).label_counts.sum(0).tolist() == [5, 3]


def test_yolo_subset_without_label_files_is_not_good(tmp_path):
    formats.write_yolo_cvat(tmp_path)
    formats.write_images(tmp_path / "images/val")
    write_file(tmp_path / "val.txt", "images/val/a.png")
    write_file(tmp_path / "data.yaml", f"train: train.txt\nval: val.txt\nnames: {CLASSES}")
    with pytest.raises(UserError, match="no annotation"):
        load_dataset(tmp_path)
