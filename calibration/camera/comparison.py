"""Comparing a camera's exposure and focus with those of a model's training images."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from edge_runtime.common.images import Image
from edge_runtime.errors import UserError
from edge_runtime.inspection.image_quality import (
    QualityLimits,
    QualityMetrics,
    find_quality_fault,
    measure_quality,
)
from edge_runtime.model.input_spec import to_model_input
from edge_runtime.model.model_file import Metadata

TOLERANCE = 1.1
"""How far beyond the training images' range a camera may be without remark."""


@dataclass(frozen=True)
class Reading:
    """A median as a multiple of the training images' median, with their range likewise."""

    name: str
    value: float
    low: float
    high: float
    advice: str | None

    def __str__(self) -> str:
        return (
            f"{self.name}: {self.value:.0%} of the training images', which span {self.low:.0%} "
            f"to {self.high:.0%}. {self.advice or 'That matches.'}"
        )


def compare_quality(frames: Sequence[QualityMetrics], limits: QualityLimits) -> list[Reading]:
    """Focus is fine detail as a fraction of brightness, so a wrong exposure does not change it."""

    def create_reading(name: str, field: str, too_low: str, too_high: str) -> Reading:
        median = max(getattr(limits.typical, field), 1e-9)
        value = float(np.median([getattr(frame, field) for frame in frames])) / median
        low, high = (getattr(end, field) / median for end in (limits.low, limits.high))
        advice = (
            too_low if value < low / TOLERANCE else too_high if value > high * TOLERANCE else None
        )
        return Reading(name, value, low, high, advice)

    return [
        create_reading(
            "Exposure", "brightness", "Add light or exposure.", "Take away light or exposure."
        ),
        create_reading(
            "Focus",
            "fine",
            "Focus the lens, or shorten the exposure if parts move.",
            "Lower the gain if this is noise; else train on this camera's sharper images.",
        ),
    ]


def compare_with_model(images: Iterable[Image], model: Metadata) -> list[str]:
    if model.picture is None:
        raise UserError("This model has no record of its training images. Train it again.")
    frames = [measure_quality(to_model_input(image, model.input)) for image in images]
    faults = Counter(filter(None, (find_quality_fault(frame, model.picture) for frame in frames)))
    reasons = "".join(f", {count} {reason}" for reason, count in faults.most_common())
    summary = f"Faults: {faults.total()} of {len(frames)} frames{reasons}."
    return [*map(str, compare_quality(frames, model.picture)), summary]
