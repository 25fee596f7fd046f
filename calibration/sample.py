"""The images that thresholds are fitted on."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from calibration.error_rates import GroundTruth, build_ground_truth
from calibration.manifest import ImageRecord
from calibration.stats.arrays import Flags, Floats, Ints
from edge_runtime.inspection.verdicts import Observation, is_empty_class
from edge_runtime.model.model_file import Metadata

HELD_OUT_SPLITS = ("choose", "calibrate")


@dataclass(frozen=True)
class OutOfFoldOutputs:
    """Outputs for training images, each from a model that was not fitted on the image's part."""

    rows: Ints
    """(n,) indices into the data set."""
    logits: Floats
    """(n, K), pooled as the station pools them, on the scale of the deployed network."""
    novelty: Floats | None = None
    """(n,) as the station computes it; None if it is not available out of fold."""


@dataclass(frozen=True)
class Sample:
    paths: Sequence[Path]
    labels: Sequence[str]
    parts: Ints
    relabelled_rows: Sequence[int] = ()
    """Images that were given another label, and that the audit considers good."""
    suspect_rows: Sequence[int] = ()
    """Images that were labelled good, and that the audit does not consider good."""
    out_of_fold: Mapping[int, Observation] = field(default_factory=dict)
    """By row, for training images. The model file itself is run on the other rows."""
    on_site: bool = False
    keys: Collection[str] = ()
    """On site, the digests by which `verify` recognises these parts."""

    @property
    def is_suspect(self) -> Flags:
        return np.isin(np.arange(len(self.labels)), self.suspect_rows)

    def build_truth(self, metadata: Metadata) -> GroundTruth:
        """A suspect is neither good nor a defect that was caught: only the audit says so."""
        truth = build_ground_truth(self.labels, self.parts, metadata)
        return replace(
            truth,
            is_defective=truth.is_defective & ~self.is_suspect,
            is_empty=truth.is_empty & ~self.is_suspect,
        )


def get_calibration_sample(images: Sequence[ImageRecord], good: str | None) -> Sample | None:
    """Return the labelled images that `fit` held out or scored out of fold, if there are any."""
    given_classes = {r.given_label or r.label for r in images if r.split != "test"}
    records = [r for r in images if r.label and (r.split in HELD_OUT_SPLITS or r.logits)]

    def get_label(record: ImageRecord) -> str:
        """A defect keeps its class if the audit takes it for an anomaly or an empty view."""
        label, given_label = record.label or "", record.given_label
        is_named = label in given_classes and not is_empty_class(label)
        return given_label if given_label and given_label != good and not is_named else label

    sample = Sample(
        paths=[Path(record.path) for record in records],
        labels=list(map(get_label, records)),
        parts=np.array([record.part for record in records]),
        relabelled_rows=[row for row, r in enumerate(records) if r.given_label and r.label == good],
        suspect_rows=[row for row, r in enumerate(records) if good and r.given_label == good],
        out_of_fold={
            row: Observation(record.logits, record.novelty or 0.0)
            for row, record in enumerate(records)
            if record.logits
        },
    )
    return sample if records else None
