"""report.html: one file that works offline."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from calibration.model_calibration import Calibrated
from calibration.plots import encode_data_uri, plot_calibration
from calibration.stats.arrays import Floats, Ints
from calibration.verification.report import create_environment
from edge_runtime.common.files import compute_digest
from edge_runtime.common.images import format_path
from edge_runtime.datasets.dataset import Dataset
from edge_runtime.datasets.masks import MaskFile
from edge_runtime.inspection.heatmap import Inspection, overlay
from trainer.data.prepared_dataset import PreparedDataset
from trainer.data.splits import TRAIN, VALIDATION
from trainer.families.base import TrainedModel
from trainer.report.charts import encode_thumbnail, plot_learning_curves
from trainer.report.suspects import Review
from trainer.settings import Settings

REPORT_FILE = "report.html"
MAX_SUSPECTS, MAX_TO_LABEL, MAX_CONFUSIONS = 300, 60, 6
OVERLAY_SIDE = 480


@dataclass(frozen=True)
class Training:
    settings: Settings
    trained: TrainedModel
    calibration: Calibrated | None
    examples: list[Inspection]
    """Held-out defects, inspected by the exported model."""


@dataclass(frozen=True)
class _Card:
    path: str
    group: str
    name: str
    thumbnail: str
    given_label: int
    predicted_label: int
    probability: float
    label_counts: str
    duplicate: str | None


def write_report(
    path: Path, data: PreparedDataset, review: Review, training: Training | None = None
) -> None:
    dataset, given_labels = data.dataset, data.given_labels
    calibration = training.calibration if training else None
    image_counts = np.bincount(given_labels[given_labels >= 0], minlength=len(dataset.classes))
    template = create_environment(__package__).get_template("report.html")
    page = template.render(
        names=dataset.classes,
        data=data,
        review=review,
        training=training,
        calibration=calibration,
        scores=calibration.score_classes() if calibration else None,
        image_counts=image_counts,
        confusions=_list_confusions(review.audit.transition, image_counts),
        typical_images=[_get_typical_images(data, review, i) for i in range(len(dataset.classes))],
        suspects=[_create_card(data, review, row) for row in review.suspects[:MAX_SUSPECTS]],
        to_label=[_create_card(data, review, row) for row in review.to_label[:MAX_TO_LABEL]],
        storage_key=compute_digest(os.fsencode(dataset.directory)),
        earlier_corrections=list_corrections(dataset),
        calibration_chart=encode_data_uri(plot_calibration(calibration)) if calibration else None,
        overlays=[
            (encode_thumbnail(overlay(example, OVERLAY_SIDE)[..., ::-1]), example.finding)
            for example in (training.examples if training else [])
        ],
        tier_counts=_count_tiers(data, review, training),
        learning_curves=_plot_history(data, training.trained) if training else None,
    )
    path.write_text(page, encoding="utf-8")


def list_corrections(dataset: Dataset) -> list[tuple[str, str, str, str]]:
    """Return the trusted labels as rows of path, label, group and mask; one row for each mask file.

    Other regions come from the data set's own annotations, which a correction leaves in place.
    """
    rows = []
    for row in np.flatnonzero(dataset.trusted).tolist():
        path, regions = _get_relative_path(dataset, dataset.paths[row]), dataset.masks[row] or ()
        masks = [
            (region.label, _get_relative_path(dataset, region.shape.path))
            for region in regions
            if isinstance(region.shape, MaskFile) and region.shape.value is None
        ]
        if not masks or len(masks) < len(regions):
            masks = [(dataset.classes[i], "") for i in np.flatnonzero(dataset.label_counts[row])]
        rows += [(path, label, dataset.groups[row], mask) for label, mask in masks]
    return rows


def _get_relative_path(dataset: Dataset, path: Path) -> str:
    """A saved correction must still apply once the data has been copied."""
    return format_path(Path(os.path.relpath(path, dataset.directory)).as_posix())


def _encode_row(data: PreparedDataset, row: int) -> str:
    return encode_thumbnail(data.largest_tiles[np.array([row])][0])


def _get_typical_images(data: PreparedDataset, review: Review, label: int) -> list[str]:
    rows = np.flatnonzero(data.given_labels == label)
    rows = rows[np.argsort(-review.audit.ease[rows], kind="stable")[:3]]
    return [_encode_row(data, row) for row in rows.tolist()]


def _create_card(data: PreparedDataset, review: Review, row: int) -> _Card:
    dataset, predicted_label = data.dataset, int(review.audit.predicted_labels[row])
    counts = zip(dataset.classes, dataset.label_counts[row], strict=True)
    label_counts = ", ".join(f"{count:g} × {name}" for name, count in counts if count)
    duplicate = None
    if (other := review.conflicts.get(row)) is not None:
        other_label = dataset.classes[data.given_labels[other]]
        duplicate = f"{format_path(dataset.paths[other].name)}, labelled {other_label}"
    return _Card(
        path=_get_relative_path(dataset, dataset.paths[row]),
        group=dataset.groups[row],
        name=format_path(dataset.paths[row].name),
        thumbnail=_encode_row(data, row),
        given_label=int(data.given_labels[row]),
        predicted_label=predicted_label,
        probability=float(review.audit.posteriors[row, predicted_label]),
        label_counts=label_counts if dataset.label_counts[row].sum() > 1 else "",
        duplicate=duplicate,
    )


def _plot_history(data: PreparedDataset, trained: TrainedModel) -> str | None:
    if trained.history is None:
        return None
    validation = data.get_labelled_subset(VALIDATION)
    correct_count = (trained.audit.posteriors[validation.rows] * validation.label_counts).sum()
    label_accuracy = correct_count / max(validation.label_counts.sum(), 1)
    return plot_learning_curves(trained.history.entries, label_accuracy)


def _list_confusions(transition: Floats, image_counts: Ints) -> list[tuple[int, int, float]]:
    """Return the most frequent label errors, as (true class, given label, class fraction)."""
    errors = transition * (1 - np.eye(len(transition))) * (image_counts > 0)[:, None]
    pairs = sorted(np.ndindex(errors.shape), key=lambda pair: -errors[pair])[:MAX_CONFUSIONS]
    return [(pair[0], pair[1], float(errors[pair])) for pair in pairs if errors[pair] > 0.01]


def _count_tiers(data: PreparedDataset, review: Review, training: Training | None) -> Ints:
    """Return image counts (K, tiers) by given label: as trained on, or else as audited."""
    rows: Ints = np.flatnonzero(data.given_labels >= 0)
    tiers = review.tiers[rows]
    if training and training.trained.curriculum:
        rows, tiers = data.get_labelled_subset(TRAIN).rows, training.trained.curriculum.tiers
    counts = np.zeros((len(data.dataset.classes), tiers.max() + 1), int)
    np.add.at(counts, (data.given_labels[rows], tiers), 1)
    return counts
