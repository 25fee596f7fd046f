"""`trainer fit`: labelled images in, a model directory out."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from calibration.manifest import MANIFEST_FILE
from calibration.plots import PLOT_FILE
from edge_runtime.datasets.annotation import find_class
from edge_runtime.datasets.dataset import Dataset
from edge_runtime.errors import UserError
from edge_runtime.model.model_file import (
    FAST_FILE,
    FP16_FILE,
    INT8_FILE,
    INT8_TRT_FILE,
    MAIN_FILE,
    ClassInfo,
    load_model,
)
from trainer.data.classes import check_classes, describe_classes, find_good, match_spelling
from trainer.data.loading import load_training_data
from trainer.data.prepared_dataset import PreparedDataset, prepare_dataset
from trainer.data.splits import SPLIT_NAMES, TEST
from trainer.families.selection import select_family
from trainer.output.fit_calibration import calibrate_model, check_escape_request
from trainer.output.model_export import export_network, gate_variants
from trainer.output.model_writer import WEIGHTS_FILE, write_model_directory
from trainer.output.workspace import check_output, open_cache_directory
from trainer.report.page import REPORT_FILE
from trainer.report.suspects import SUSPECTS_FILE
from trainer.settings import Settings
from trainer.training.backbone import get_size_policy
from trainer.training.devices import open_process_group, select_device
from trainer.training.distributed import get_rank
from trainer.training.feature_cache import FeatureCache

log = logging.getLogger(__name__)

OUTPUT_FILES = (
    *(MANIFEST_FILE, WEIGHTS_FILE, REPORT_FILE, SUSPECTS_FILE, PLOT_FILE),
    *(FP16_FILE, INT8_FILE, INT8_TRT_FILE, FAST_FILE),
)
"""The files beside model.onnx that `fit` replaces or deletes."""


def fit(data: Path | str, out: Path | str = "model", settings: Settings | None = None) -> None:
    """Train on the data set at `data`, and write a deployable model into the directory `out`."""
    output_directory, settings = Path(out), settings or Settings()
    check_output(output_directory, OUTPUT_FILES)
    dataset = load_training_data(Path(data), settings, output_directory)
    dataset, settings, previous_classes = _apply_previous_model(dataset, settings, output_directory)
    _check_options(dataset, settings)
    size_policy, device = get_size_policy(settings), select_device(settings.device)

    with open_process_group(device), open_cache_directory(output_directory, settings.work) as work:
        prepared = prepare_dataset(dataset, size_policy, settings, work)
        _log_split(prepared)
        check_escape_request(prepared, settings.get_request())
        cache = FeatureCache(prepared.largest_tiles.path.parent, device)
        selection = select_family(prepared, settings, cache)
        prepared = selection.data
        classes = _assign_codes(prepared.dataset, settings, previous_classes)
        trained = selection.family.train_model(prepared, selection.candidate)
        if get_rank() == 0:
            exported = export_network(prepared, trained, classes, output_directory)
            calibrated = calibrate_model(prepared, trained, exported, settings)
            variants = gate_variants(prepared, calibrated)
            write_model_directory(
                prepared, trained, calibrated, variants, settings, output_directory
            )


def _apply_previous_model(
    dataset: Dataset, settings: Settings, output_directory: Path
) -> tuple[Dataset, Settings, list[ClassInfo]]:
    """Adopt the class spellings of the model being replaced, and --codes-from's good class."""
    classes: list[ClassInfo] = []
    if settings.codes_from:
        metadata = load_model(settings.codes_from).metadata
        classes = metadata.classes
        if metadata.good and settings.good is None:
            find_class(dataset.classes, metadata.good, f"The model in {settings.codes_from}")
            settings = replace(settings, good=metadata.good)
    elif (output_directory / MAIN_FILE).exists():
        try:
            classes = load_model(output_directory).metadata.classes
        except UserError as error:
            raise UserError(
                f"Cannot read the PLC codes of the model in {output_directory}, so it is not "
                "replaced. Remove it, or give --out another directory."
            ) from error
    return replace(dataset, classes=match_spelling(dataset.classes, classes)), settings, classes


def _check_options(dataset: Dataset, settings: Settings) -> None:
    """Raise for options that contradict `dataset`, before any image is decoded."""
    check_classes(dataset, settings.good)
    describe_classes(dataset.classes, settings.ordinal, settings.order)
    if find_good(dataset.classes, settings.good) is None:
        if settings.max_escape:
            raise UserError("--max-escape needs a class that passes. Name it with --good.")
        log.info(
            "No class is named good or ok, so this model only sorts defects: every recognised "
            "class is a reject and nothing passes. --good names a good class."
        )


def _log_split(data: PreparedDataset) -> None:
    if count := (data.dataset.trusted & (data.split == TEST)).sum():
        log.info("%d trusted labels are of parts under test/, and are not trained on.", count)
    sizes = zip(np.bincount(data.split), SPLIT_NAMES, strict=False)
    log.info("Split: %s.", ", ".join(f"{size} to {name}" for size, name in sizes if size))


def _assign_codes(
    dataset: Dataset, settings: Settings, previous_classes: list[ClassInfo]
) -> list[ClassInfo]:
    classes = describe_classes(dataset.classes, settings.ordinal, settings.order, previous_classes)
    log.info("PLC codes: %s.", ", ".join(f"{info.code} {info.name}" for info in classes))
    return classes
