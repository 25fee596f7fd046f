"""The interface between `fit` and a model family."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

from torch import nn

from calibration.sample import OutOfFoldOutputs
from calibration.stats.arrays import Floats, Ints
from edge_runtime.model.input_spec import InputSpec
from trainer.data.prepared_dataset import PreparedDataset
from trainer.labels.audit import Audit
from trainer.training.checkpoint import TrainingState
from trainer.training.curriculum import Curriculum


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A family's cross-validation result. A family subclasses it to keep state for training."""

    rows: Ints
    """(n,) indices of the images of the training split that were scored."""
    logits: Floats
    """(n, K) from models that never saw the image's part."""
    audit: Audit | None = None
    """The audit of all images, if it is known before training."""


@dataclass(frozen=True, kw_only=True)
class TrainedModel:
    network: nn.Module
    """Maps tiles to logits, evidence and novelty."""
    input_spec: InputSpec
    backbone_name: str
    description: str
    """The configuration and the reason for it, for the log and the report."""
    audit: Audit
    """The audit of all images, held-out parts included. The weights do not depend on it."""
    blocks: int | None = None
    curriculum: Curriculum | None = None
    history: TrainingState | None = None
    transition: Floats | None = None
    """(K, K) label noise, estimated on the training split alone."""
    out_of_fold: OutOfFoldOutputs | None = None


CandidateT = TypeVar("CandidateT", bound=Candidate)


class ModelFamily(Protocol[CandidateT]):
    """Labels of the calibration and test splits must not influence the weights."""

    def find_unmet_requirement(self, data: PreparedDataset) -> str | None:
        """Return why this family cannot train on `data`, or None if it can."""

    def cross_validate(self, data: PreparedDataset) -> CandidateT: ...

    def train_model(self, data: PreparedDataset, candidate: CandidateT) -> TrainedModel: ...
