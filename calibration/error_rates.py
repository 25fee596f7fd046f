"""Escapes and false rejects, counted by part. Every command reports them through this module."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from calibration.stats.arrays import Flags, Ints
from calibration.stats.binomial import Estimate, estimate_rate
from edge_runtime.common.images import format_path
from edge_runtime.inspection.verdicts import is_empty_class
from edge_runtime.model.model_file import Metadata
from edge_runtime.protocol.messages import Finding, Verdict

FALSE_REJECT_VERDICTS = ("reject", "review", "fault")
"""A good part with several images counts under the first of these that any image gets."""


@dataclass(frozen=True)
class GroundTruth:
    """Each image's label and part index, and masks (N,) of what the label means."""

    labels: Sequence[str]
    parts: Ints
    is_good: Flags
    """False for a good view of a part that has a defect in another image."""
    is_defective: Flags
    is_empty: Flags

    @property
    def must_not_pass(self) -> Flags:
        return self.is_defective | self.is_empty

    def without_faulted_defects(self, is_faulted: Flags) -> "GroundTruth":
        """A faulted image is stopped whatever the model, so it is no evidence about escapes."""
        return replace(self, is_defective=self.is_defective & ~is_faulted)

    def count_parts(self, image_mask: Flags) -> int:
        return len(np.unique(self.parts[image_mask]))


def build_ground_truth(labels: Sequence[str], parts: Ints, metadata: Metadata) -> GroundTruth:
    """Every label but the good class and `empty` is a defect, whether the model knows it or not."""
    is_good = np.array([label == metadata.good for label in labels], bool)
    is_empty_view = np.array([is_empty_class(label) for label in labels], bool)
    is_defective = ~is_good & ~is_empty_view
    is_good &= ~np.isin(parts, parts[is_defective])
    return GroundTruth(labels, parts, is_good, is_defective, is_empty_view)


class ErrorCounts(msgspec.Struct, frozen=True, kw_only=True):
    defective_parts: int
    """Includes the `empty` views that passed. The others would only dilute the escape rate."""
    escapes: int
    good_parts: int
    false_rejects: dict[str, int]
    """Good parts that did not pass, by verdict."""
    empty_parts: int
    empty_escapes: int
    reviews: int

    @property
    def false_reject_count(self) -> int:
        return sum(self.false_rejects.values())

    @property
    def escape_rate(self) -> Estimate | None:
        return estimate_rate(self.escapes, self.defective_parts)

    @property
    def false_reject_rate(self) -> Estimate | None:
        return estimate_rate(self.false_reject_count, self.good_parts)

    def format_lines(self) -> list[str]:
        lines = ["Escapes: unknown, as no defective part was tried."]
        if self.defective_parts:
            lines = [f"Escapes: {format_rate(self.escapes, self.defective_parts, 'defective')}."]
        if self.empty_parts:
            lines.append(
                f"Empty views that passed, which count as escapes: "
                f"{self.empty_escapes} of {self.empty_parts}."
            )
        if not self.good_parts:
            return [*lines, "False rejects: unknown, as no good part was tried."]
        rate = format_rate(self.false_reject_count, self.good_parts, "good")
        by_verdict = ", ".join(f"{n} {verdict}" for verdict, n in self.false_rejects.items())
        return [*lines, f"False rejects: {rate}; {by_verdict}."]


def format_rate(event_count: int, part_count: int, adjective: str) -> str:
    estimate = estimate_rate(event_count, part_count)
    return f"{event_count} of {part_count} {adjective} parts, {estimate}"


def count_errors(verdicts: Sequence[str], truth: GroundTruth) -> ErrorCounts:
    """A part escapes if any defective image passes, and is a false reject unless all pass."""
    verdict_array = np.array(verdicts, str)
    passed = verdict_array == "pass"
    escaped = passed & truth.must_not_pass
    verdict_by_part = {
        part: verdict
        for verdict in reversed(FALSE_REJECT_VERDICTS)
        for part in truth.parts[truth.is_good & (verdict_array == verdict)]
    }
    verdict_counts = Counter(verdict_by_part.values())
    return ErrorCounts(
        defective_parts=truth.count_parts(truth.is_defective | escaped),
        escapes=truth.count_parts(escaped),
        good_parts=truth.count_parts(truth.is_good),
        false_rejects={verdict: verdict_counts[verdict] for verdict in FALSE_REJECT_VERDICTS},
        empty_parts=truth.count_parts(truth.is_empty),
        empty_escapes=truth.count_parts(truth.is_empty & passed),
        reviews=truth.count_parts(
            (verdict_array == "review") & (truth.is_good | truth.is_defective)
        ),
    )


class ImageResult(msgspec.Struct):
    path: str
    label: str
    verdict: Verdict
    reason: str | None


def list_errors(
    findings: Sequence[Finding], truth: GroundTruth, paths: Sequence[Path]
) -> tuple[list[ImageResult], list[ImageResult]]:
    """Return the images that escaped, and the images of good parts that did not pass."""
    passed = np.array([finding.verdict == "pass" for finding in findings])

    def list_rows(mask: Flags) -> list[ImageResult]:
        return [
            ImageResult(format_path(paths[row]), truth.labels[row], finding.verdict, finding.reason)
            for row, finding in enumerate(findings)
            if mask[row]
        ]

    return list_rows(truth.must_not_pass & passed), list_rows(truth.is_good & ~passed)
