"""Loading the data set that the options of `fit` and `audit` describe."""

import logging
from pathlib import Path

from calibration.camera.corrected_copies import correct_dataset
from edge_runtime.camera.correction import load_correction
from edge_runtime.datasets.dataset import Dataset, load_dataset
from trainer.settings import Settings

log = logging.getLogger(__name__)


def load_training_data(path: Path, settings: Settings, output_directory: Path) -> Dataset:
    """With a camera file, corrected copies are written beside `output_directory` and loaded."""
    if settings.camera_file:
        correction = load_correction(settings.camera_file)
        raw = load_dataset(path, good=settings.good)
        directory = Path(f"{output_directory.resolve()}.corrected")
        path, count = correct_dataset(raw, directory, correction)
        log.info("Corrected %d of %d images into %s.", count, len(raw.paths), directory)
    return load_dataset(path, settings.corrections, good=settings.good)
