"""One set of annotations, written in each format as the labelling tools export it."""

import json
import shutil

import cv2
import numpy as np
import openpyxl
from PIL import Image
from pycocotools import mask as run_lengths

HEIGHT, WIDTH = 40, 60
CLASSES = ["pit", "scratch"]
BOXES = {
    "a": [("pit", 5, 6, 15, 12), ("pit", 30, 20, 37, 31)],
    "b": [("scratch", 0, 0, 60, 3)],
    "c": [("pit", 50, 30, 60, 40), ("scratch", 10, 10, 12, 35)],
    "d": [],
}
"""Each image's class, left, top, right and bottom; the last two are exclusive."""
COLOURS = [(0, 0, 0), (250, 50, 83), (52, 9, 30)]


def draw_indices(name):
    indices = np.zeros((HEIGHT, WIDTH), np.uint8)
    for label, left, top, right, bottom in BOXES[name]:
        indices[top:bottom, left:right] = CLASSES.index(label) + 1
    return indices


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def write_images(directory):
    directory.mkdir(parents=True, exist_ok=True)
    for seed, name in enumerate(BOXES):
        pixels = np.random.default_rng(seed).integers(0, 256, (HEIGHT, WIDTH), np.uint8)
        cv2.imwrite(str(directory / f"{name}.png"), pixels)


def get_corners(left, top, right, bottom):
    return [left, top, right, top, right, bottom, left, bottom]


def build_coco(shape, prefix=""):
    objects = []
    for image_id, boxes in enumerate(BOXES.values()):
        for label, left, top, right, bottom in boxes:
            pixels = np.zeros((HEIGHT, WIDTH), np.uint8, order="F")
            pixels[top:bottom, left:right] = 1
            edges = np.flatnonzero(np.diff(np.r_[0, pixels.ravel("F")]))
            segmentation = {
                "box": [],
                "polygon": [get_corners(left, top, right, bottom)],
                "runs": {"counts": np.diff(np.r_[0, edges, pixels.size]).tolist()},
                "compressed": {"counts": run_lengths.encode(pixels)["counts"].decode()},
            }[shape]
            if isinstance(segmentation, dict):
                segmentation["size"] = [HEIGHT, WIDTH]
            objects.append(
                {
                    "image_id": image_id,
                    "category_id": CLASSES.index(label) + 1,
                    "bbox": [left, top, right - left, bottom - top],
                    "segmentation": segmentation,
                }
            )
    return {
        "images": [
            {"id": image_id, "file_name": f"{prefix}{name}.png", "height": HEIGHT, "width": WIDTH}
            for image_id, name in enumerate(BOXES)
        ],
        "categories": [{"id": i, "name": n} for i, n in enumerate(["parent", *CLASSES])],
        "annotations": objects,
    }


def write_coco_cvat(root, shape="runs"):
    write_images(root / "images/default")
    write_file(root / "annotations/instances_default.json", build_coco(shape))


def write_coco_roboflow(root):
    write_images(root / "train")
    write_file(root / "train/_annotations.coco.json", build_coco("box"))


def write_coco_label_studio(root):
    write_images(root / "images")
    write_file(root / "result.json", build_coco("polygon", "..\\..\\media\\upload\\1\\"))


def write_coco_compressed(root):
    write_coco_cvat(root, "compressed")


def write_yolo_labels(directory, as_polygons=False):
    for name, boxes in BOXES.items():
        lines = []
        for label, left, top, right, bottom in boxes:
            values = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
            values = get_corners(left, top, right, bottom) if as_polygons else values
            fractions = (np.reshape(values, (-1, 2)) / (WIDTH, HEIGHT)).ravel()
            lines.append(f"{CLASSES.index(label)} " + " ".join(f"{v:.6f}" for v in fractions))
        write_file(directory / f"{name}.txt", "\r\n".join(lines))


def write_yolo_roboflow(root):
    write_images(root / "train/images")
    write_yolo_labels(root / "train/labels", as_polygons=True)
    write_file(
        root / "data.yaml", f"train: ../train/images\nval: ../valid/images\nnames: {CLASSES}"
    )


def write_yolo_cvat(root):
    write_images(root / "images/train")
    write_yolo_labels(root / "labels/train")
    (root / "labels/train/d.txt").unlink()
    write_file(root / "train.txt", "\n".join(f"data/images/train/{name}.png" for name in BOXES))
    write_file(root / "data.yaml", "path: .\ntrain: train.txt\nnames:\n  0: pit\n  1: scratch\n")


def write_yolo_darknet(root):
    write_images(root / "obj_train_data")
    write_yolo_labels(root / "obj_train_data")
    write_file(root / "obj.names", "pit\nscratch\n")


def write_yolo_label_studio(root):
    write_images(root / "images")
    write_yolo_labels(root / "labels")
    write_file(root / "classes.txt", "pit\nscratch\n")


def write_xml(directory, format_shape):
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    for name, boxes in BOXES.items():
        objects = "".join(
            f"<object><name>{b[0]}</name>{format_shape(*b[1:])}</object>" for b in boxes
        )
        text = f"<annotation><filename>renamed.jpg</filename>{size}{objects}</annotation>"
        write_file(directory / f"{name}.xml", text)


def format_box(*values):
    tags = zip(("xmin", "ymin", "xmax", "ymax"), values, strict=True)
    return "<bndbox>" + "".join(f"<{tag}>{value}</{tag}>" for tag, value in tags) + "</bndbox>"


def write_voc(root):
    write_images(root / "JPEGImages")
    write_xml(root / "Annotations", lambda left, top, *rest: format_box(left + 1, top + 1, *rest))


def write_voc_cvat(root):
    write_images(root / "JPEGImages")
    write_xml(root / "Annotations", lambda *box: format_box(*map(float, box)))


def write_voc_masks(root, as_palette=False):
    write_images(root / "JPEGImages")
    entries = zip(["background", *CLASSES], COLOURS, strict=True)
    lines = [f"{name}:{','.join(map(str, colour))}::" for name, colour in entries]
    write_file(root / "labelmap.txt", "\n".join(["# label:color_rgb:parts:actions", *lines]))
    (root / "SegmentationClass").mkdir()
    for name in BOXES:
        indices = draw_indices(name)
        indices[(cv2.dilate(indices, np.ones((3, 3))) > 0) & (indices == 0)] = 255
        image = Image.fromarray(indices)
        image.putpalette([*np.ravel(COLOURS).tolist(), *[0] * 756, 224, 224, 192])
        image.convert("P" if as_palette else "RGB").save(root / f"SegmentationClass/{name}.png")
    shutil.copytree(root / "SegmentationClass", root / "SegmentationObject")


def write_voc_palette(root):
    write_voc_masks(root, as_palette=True)


def write_labelme_xml(root):
    def format_polygon(*box):
        points = np.reshape(get_corners(*box), (-1, 2))
        return f"<polygon>{''.join(f'<pt><x>{x}</x><y>{y}</y></pt>' for x, y in points)}</polygon>"

    write_images(root / "default")
    write_xml(root / "default", format_polygon)


def write_labelme(root):
    write_images(root)
    for name, boxes in BOXES.items():
        shapes = [
            {"label": label, "shape_type": "rectangle", "points": [box[2:], box[:2]]}
            for label, *box in boxes
        ]
        size = {"imageHeight": HEIGHT, "imageWidth": WIDTH}
        write_file(root / f"{name}.json", {"shapes": shapes, "imagePath": f"{name}.png"} | size)


def write_workbook(root):
    write_images(root / "images")
    workbook = openpyxl.Workbook()
    sheet = workbook.create_sheet("Night shift")
    for row in (["Inspection log"], [], ["File name", "Category", "Mask file"]):
        sheet.append(row)
    for name, boxes in BOXES.items():
        for label in dict.fromkeys(box[0] for box in boxes):
            pixels = draw_indices(name) == CLASSES.index(label) + 1
            cv2.imwrite(str(root / f"{name}-{label}.png"), pixels.astype(np.uint8))
            sheet.append([f"images\\{name}.png", label, f"{name}-{label}.png"])
    sheet.append(["images/d.png", "good"])
    workbook.save(root / "labels.xlsx")


WRITERS = [
    *(write_coco_cvat, write_coco_roboflow, write_coco_label_studio, write_coco_compressed),
    *(write_yolo_roboflow, write_yolo_cvat, write_yolo_darknet, write_yolo_label_studio),
    *(write_voc, write_voc_cvat, write_voc_masks, write_voc_palette),
    *(write_labelme, write_labelme_xml, write_workbook),
]
