"""The record of a calibration, which the model file keeps."""

from typing import Literal

import msgspec

from calibration.error_rates import ErrorCounts, format_rate
from calibration.request import Request
from calibration.stats.binomial import ALPHA, Estimate, count_required_trials


class CalibrationRecord(msgspec.Struct, frozen=True, kw_only=True):
    """Rates are of the sample's parts. The field names are part of the model format."""

    request: Request
    claim: Literal["bound", "estimate"] | None
    on_site: bool
    defective_parts: int
    good_parts: int
    escape: Estimate | None
    overkill: Estimate | None
    held_back: Estimate | None
    review: Estimate | None
    counts: ErrorCounts
    relabelled_parts: int
    relabelled_passes: int
    suspect_parts: int
    """Labelled good, considered defective by the audit, and counted as neither."""
    suspect_stops: int
    threshold_parts: int
    """The defective parts behind `pass_at`; above `defective_parts` if an earlier one is kept."""
    sample_keys: list[str]

    @property
    def counts_as_labelled(self) -> ErrorCounts:
        """The counts that hold if the audit is wrong wherever it overruled a label."""
        counts, false_rejects = self.counts, dict(self.counts.false_rejects)
        false_rejects["reject"] += self.suspect_stops
        return msgspec.structs.replace(
            counts,
            defective_parts=counts.defective_parts + self.relabelled_parts,
            escapes=counts.escapes + self.relabelled_passes,
            good_parts=counts.good_parts + self.suspect_parts,
            false_rejects=false_rejects,
        )

    def find_unmet_request(self, skip_escape: bool = False) -> str | None:
        max_escape, budget, counts = (
            self.request.max_escape,
            self.request.review_budget,
            self.counts,
        )
        if max_escape and not self.claim and not skip_escape:
            return describe_shortfall(max_escape, self.defective_parts, counts.escapes)
        # A line has mostly good parts, whatever the mix of the sample.
        review_count = counts.false_rejects["review"] if self.good_parts else counts.reviews
        part_count = self.good_parts or self.defective_parts
        if budget and review_count > budget * part_count:
            return (
                f"--review-budget {100 * budget:g}% cannot be met: {review_count} of {part_count} "
                "parts go to review at any threshold. Raise it, or train on parts like those."
            )
        return None

    def format_lines(self) -> list[str]:
        counts, lines = self.counts, self.counts.format_lines()
        if self.review:
            lines.append(f"Parts sent to review: {counts.reviews}, {self.review}.")
        labelled = self.counts_as_labelled
        if self.relabelled_parts:
            lines.append(
                f"The audit relabelled {self.relabelled_parts} defective parts as good, and "
                f"{self.relabelled_passes} of them pass. If it is wrong, the escapes are "
                f"{format_rate(labelled.escapes, labelled.defective_parts, 'defective')}."
            )
        if self.suspect_parts:
            lines.append(
                f"The audit doubts {self.suspect_parts} parts labelled good, and "
                f"{self.suspect_stops} of them are stopped. If it is wrong, the false rejects are "
                f"{format_rate(labelled.false_reject_count, labelled.good_parts, 'good')}."
            )
        if self.threshold_parts > self.defective_parts:
            lines.append(
                f"pass_at and novelty_limit are not loosened: they rest on {self.threshold_parts} "
                f"defective parts, and these are {self.defective_parts}. Add parts, or give "
                "--max-escape."
            )
        limit = f"{100 * (self.request.max_escape or 0):g}%"
        if self.claim == "bound":
            lines.append(
                f"At most {limit} of defective parts escape, at {1 - ALPHA:.0%} confidence."
            )
        elif self.claim == "estimate":
            lines.append(f"An estimated {limit} of defective parts escape, at most.")
        elif problem := self.find_unmet_request():
            lines.append(f"{problem} No escape rate is claimed.")
        if not self.request.verified:
            lines.append("These are estimates, as the labels are not marked --verified.")
        return lines


def describe_shortfall(max_escape: float, defective_part_count: int, escape_count: int = 0) -> str:
    condition = f", as {escape_count} escape at any threshold" if escape_count else ""
    return (
        f"--max-escape {100 * max_escape:g}% can only be shown with at least "
        f"{count_required_trials(max_escape, escape_count)} defective parts, and there are "
        f"{defective_part_count} to calibrate on{condition}."
    )
