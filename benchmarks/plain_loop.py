"""The usual way to fine-tune Inception with timm on a GPU: the peer of `benchmarks.gpu`.

    python -m benchmarks.plain_loop TRAIN.csv TEST.csv EPOCHS

After each epoch it prints the clock and the test accuracy. Testing is taken off the clock.
"""

import csv
import sys
import time
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from timm.data.transforms_factory import create_transform
from torch.utils.data import DataLoader, Dataset

BATCH, WORKERS, SIDE = 36, 8, 299


class Photos(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, table: str, transform: Any) -> None:
        with Path(table).open(encoding="utf-8-sig", newline="") as file:
            self.rows = list(csv.DictReader(file))
        self.classes, self.transform = sorted({row["label"] for row in self.rows}), transform

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        row = self.rows[index]
        image = Image.open(row["path"]).convert("RGB")
        return self.transform(image), self.classes.index(row["label"])


def create_loader(table: str, config: dict[str, Any], training: bool) -> DataLoader[Any]:
    """Whole frames with flips. timm's usual crops would cut defects off, and learn more slowly."""
    whole = {"scale": (1, 1), "ratio": (1, 1), "crop_pct": 1, "color_jitter": None, "vflip": 0.5}
    settings: dict[str, Any] = {"mean": config["mean"], "std": config["std"], **whole}
    photos = Photos(table, create_transform(SIDE, training, **settings))
    return DataLoader(
        photos, BATCH, training, num_workers=WORKERS, pin_memory=True, persistent_workers=True
    )


def main(train_table: str, test_table: str, epochs: int) -> None:
    torch.manual_seed(0)
    classes = len(Photos(train_table, None).classes)
    model: Any = timm.create_model("inception_v3", pretrained=True, num_classes=classes)
    model.to("cuda", memory_format=torch.channels_last)
    train = create_loader(train_table, model.pretrained_cfg, True)
    test = create_loader(test_table, model.pretrained_cfg, False)
    optimiser, testing = torch.optim.AdamW(model.parameters(), 1e-4), 0.0

    def logits(images: torch.Tensor) -> Any:
        with torch.autocast("cuda", torch.bfloat16):
            return model(images.to("cuda", non_blocking=True, memory_format=torch.channels_last))

    for _ in range(epochs):
        model.train()
        for images, labels in train:
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(logits(images), labels.cuda()).backward()
            optimiser.step()
        torch.cuda.synchronize()
        trained = time.time()
        model.eval()
        with torch.no_grad():
            right = torch.cat([logits(images).argmax(1).cpu() == labels for images, labels in test])
        print(trained - testing, 100 * right.float().mean().item(), flush=True)
        testing += time.time() - trained


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
