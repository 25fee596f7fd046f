"""The labels to check, and the images to label next."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import entr

from calibration.stats.arrays import Ints
from edge_runtime.common.csv_tables import write_table
from trainer.data.prepared_dataset import PreparedDataset
from trainer.labels.audit import Audit, assign_tiers

SUSPECTS_FILE = "suspects.csv"


@dataclass(frozen=True)
class Review:
    """The audit of a whole data set, held-out parts included. No model depends on it."""

    audit: Audit
    tiers: Ints
    suspects: Ints
    """Rows whose label is overruled or contradicted by a duplicate, the least probable first."""
    conflicts: dict[int, int]
    """For each row whose image also carries another label, a row with that label."""
    to_label: Ints
    wrong_share: float

    def summary(self) -> str:
        if not len(self.suspects):
            return "No label was shown to be wrong."
        prefix = "About" if self.audit.separate.all() else "At least about"
        return (
            f"{prefix} {self.wrong_share:.1%} of the labels are wrong; "
            f"{SUSPECTS_FILE} lists {len(self.suspects)} suspects."
        )


def review_labels(data: PreparedDataset, audit: Audit, tier_count: int) -> Review:
    given, label_counts = data.given_labels, data.dataset.label_counts
    conflicts = _find_conflicts(data.duplicate_ids, given)
    is_suspect = (given >= 0) & (audit.predicted_labels != given)
    is_suspect[list(conflicts)] = True
    suspects = np.flatnonzero(is_suspect & ~data.dataset.trusted)
    label_probabilities = audit.posteriors[suspects, given[suspects]]

    # A label is most informative where the class is uncertain and many other images are similar.
    informativeness = entr(audit.posteriors).sum(1) * audit.density
    unlabelled = np.flatnonzero(given < 0)
    unlabelled = unlabelled[np.argsort(-informativeness[unlabelled], kind="stable")]
    first_of_each_part = np.sort(np.unique(data.parts[unlabelled], return_index=True)[1])
    return Review(
        audit=audit,
        tiers=assign_tiers(audit.ease, np.where(given < 0, -1, audit.predicted_labels), tier_count),
        suspects=suspects[np.argsort(label_probabilities, kind="stable")],
        conflicts=conflicts,
        to_label=unlabelled[first_of_each_part],
        wrong_share=float(1 - (audit.posteriors * label_counts).sum() / label_counts.sum()),
    )


def write_suspects(path: Path, data: PreparedDataset, review: Review) -> None:
    paths, names = data.dataset.paths, data.dataset.classes
    given, predicted = data.given_labels, review.audit.predicted_labels
    rows = (
        (
            str(paths[row]),
            names[given[row]],
            names[predicted[row]],
            round(float(review.audit.posteriors[row, predicted[row]]), 4),
            review.tiers[row] + 1,
            str(paths[review.conflicts[row]]) if row in review.conflicts else "",
        )
        for row in review.suspects
    )
    header = "path", "given_label", "likely_label", "probability", "tier", "duplicate_of"
    write_table(path, header, rows)


def _find_conflicts(duplicate_ids: Ints, labels: Ints) -> dict[int, int]:
    first_rows: dict[int, dict[int, int]] = {}
    labelled_rows = np.flatnonzero(labels >= 0).tolist()
    for row in labelled_rows:
        first_rows.setdefault(duplicate_ids[row], {}).setdefault(labels[row], row)
    return {
        row: other
        for row in labelled_rows
        for label, other in first_rows[duplicate_ids[row]].items()
        if label != labels[row]
    }
