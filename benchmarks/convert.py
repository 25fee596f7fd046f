"""`trainer convert` on a COCO file of 100,000 polygons, against its limits of 60 s and 2 GB.

python -m benchmarks.convert
"""

import json
import tempfile
from pathlib import Path

import cv2
import numpy as np

from benchmarks.commands import measure

IMAGE_COUNT, ANNOTATION_COUNT, CLASS_COUNT = 10_000, 100_000, 5
HEIGHT, WIDTH = 480, 640


def write_coco(directory: Path) -> None:
    random = np.random.default_rng(0)
    content = cv2.imencode(".jpg", np.full((HEIGHT, WIDTH), 128, np.uint8))[1].tobytes()
    images = []
    for index in range(IMAGE_COUNT):
        (directory / f"{index}.jpg").write_bytes(content)
        images.append({"id": index, "file_name": f"{index}.jpg", "height": HEIGHT, "width": WIDTH})
    centres = random.uniform(20, HEIGHT - 20, (ANNOTATION_COUNT, 1, 2))
    polygons = (centres + random.uniform(-20, 20, (ANNOTATION_COUNT, 8, 2))).round(2)
    annotations = [
        {
            "image_id": index % IMAGE_COUNT,
            "category_id": int(random.integers(CLASS_COUNT)),
            "segmentation": [polygon.ravel().tolist()],
        }
        for index, polygon in enumerate(polygons)
    ]
    categories = [{"id": index, "name": f"defect {index}"} for index in range(CLASS_COUNT)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "coco.json").write_text(json.dumps(document))


def main() -> None:
    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as output_directory:
        write_coco(Path(data))
        run = measure("trainer", "convert", data, "--out", output_directory)
        mask_count = len(list(Path(output_directory).glob("masks/*")))
    print(f"{mask_count:,} masks in {run.seconds:.0f} s and {run.peak_mb:.0f} MB")


if __name__ == "__main__":
    main()
