"""Everything that a user can set about training."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from calibration.request import Request

Method = Literal["progressive", "density-peaks", "total-variation", "plain"]

Evidence = Literal["frame", "patches", "anomaly"]
Layers = Literal["top", "all"]
Device = Literal["cpu", "cuda"]

INCEPTION = "inception_v3"
STUDENT = "mobilenetv3_small_100"
AUTO, NONE, PRETRAINED, RANDOM = "auto", "none", "pretrained", "random"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `trainer fit`, which docs/training.md describes. None means "choose"."""

    good: str | None = None
    ordinal: bool = False
    order: tuple[str, ...] = ()
    corrections: tuple[Path, ...] = ()
    codes_from: Path | None = None
    bits: int | None = None
    camera_file: Path | None = None

    max_escape: float | None = None
    review_budget: float | None = None
    verified: bool = False

    backbone: str = AUTO
    weights: str = PRETRAINED
    auditor: str = AUTO
    size: int | None = None
    blocks: int | None = None
    evidence: Evidence | None = None

    method: Method = "progressive"
    tiers: int = 3
    layers: Layers | None = None
    steps: int | None = None
    batch_size: int = 36
    learning_rate: float | None = None
    flips: bool = True

    seed: int = 0
    device: Device | None = None
    work: Path | None = None

    def get_backbone_name(self, family_default: str) -> str:
        """`weights` without `backbone` are weights of Inception, in every family."""
        if self.backbone != AUTO:
            return self.backbone
        return family_default if self.weights == PRETRAINED else INCEPTION

    def get_request(self) -> Request:
        return Request(self.max_escape, self.review_budget, self.verified)
