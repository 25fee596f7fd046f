"""The result of an acceptance test, as `--json` prints it."""

from datetime import datetime

import msgspec

from calibration.error_rates import ErrorCounts, ImageResult
from calibration.stats.agreement import Agreement
from calibration.stats.binomial import Estimate
from edge_runtime.model.model_file import Thresholds


class ClassDetection(msgspec.Struct, kw_only=True):
    parts: int
    detected: int
    """Parts of which no image passed, and at least one gave `reject` or `review`."""
    detection_rate: Estimate | None
    named: int | None
    """Detected parts of which an image got this class; None if the model has no such class."""


class DetectionLimit(msgspec.Struct, kw_only=True):
    """The length of a part's longest defect from which 90% of such parts are detected."""

    parts: int
    length_px: float | None
    length_mm: float | None


class FrameTimes(msgspec.Struct):
    """Milliseconds from the decoded frame to the verdict."""

    median: float
    p99: float
    max: float


class Requirement(msgspec.Struct, kw_only=True):
    name: str
    limit: float
    events: int
    parts: int
    upper_bound: float
    """One-sided, at 95% confidence."""
    is_met: bool
    missing_parts: int
    """How many further parts, all without an error, would meet the requirement."""

    def __str__(self) -> str:
        text = f"{self.name} at most {100 * self.limit:g}%: "
        bound = f"{self.events} of {self.parts} parts show at most {self.upper_bound:.2%}"
        if self.is_met:
            return f"{text}met. {bound}."
        return f"{text}not met. {bound}; it takes {self.missing_parts} more with no error."


class Verification(msgspec.Struct, kw_only=True):
    date: datetime
    data: str
    model: str
    model_file: str
    thresholds: Thresholds
    camera_file: str | None
    rules: str | None
    backend: str
    images: int
    seen_in_training: int | None
    """Parts that are left out for that reason; None if the model has no manifest."""
    counts: ErrorCounts
    escape_rate: Estimate | None
    false_reject_rate: Estimate | None
    false_reject_rate_by_verdict: dict[str, Estimate | None]
    classes: dict[str, ClassDetection]
    agreement: Agreement
    detection_limit: DetectionLimit | None
    frame_time_ms: FrameTimes | None
    escapes: list[ImageResult]
    false_rejects: list[ImageResult]
    requirements: list[Requirement]
    accepted: bool | None
    """None if no requirement was given."""
    conclusion: list[str]

    def format_lines(self) -> list[str]:
        lines = self.counts.format_lines()
        for name, detection in self.classes.items():
            figure = f"{detection.detected} of {detection.parts} parts, {detection.detection_rate}"
            lines.append(f"Detected, {name}: {figure if detection.parts else 'no part was tried'}.")
        if (agreement := self.agreement).repeated_parts:
            lines.append(
                f"Of {agreement.repeated_parts} parts with several images, "
                f"{agreement.repeatability} get one decision, and "
                f"{agreement.reference_agreement} always the right one."
            )
        if agreement.kappa is not None:
            lines.append(f"Cohen's kappa against the labels: {agreement.kappa:.3f}.")
        if limit := self.detection_limit:
            size = f"{limit.length_px:.0f} px" if limit.length_px else "none of the sizes tried"
            size += f" ({limit.length_mm:.2f} mm)" if limit.length_mm else ""
            lines.append(f"Smallest defect that is found 90% of the time: {size}.")
        if self.seen_in_training:
            lines.append(f"Left out, as the model has seen them: {self.seen_in_training} parts.")
        return [*lines, *map(str, self.requirements), *self.conclusion]
