"""From the network's output to a verdict. This is the only module that can return `pass`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from edge_runtime.common.names import normalize_name
from edge_runtime.model.model_file import Metadata
from edge_runtime.protocol.messages import Finding, Verdict


class RuleOutcome(NamedTuple):
    """What the defect rules say about the defects of one frame."""

    verdict: Verdict
    reason: str | None = None
    rule: str | None = None
    keeps_reject: bool = False
    """For a `review`: no rule applies, so a `reject` by the model stands."""
    logits: Sequence[float] = ()
    """For a `pass`: the logits of the rest of the frame, which must pass by themselves."""


class Observation(NamedTuple):
    """Everything that a verdict depends on, except the temperature and the thresholds."""

    logits: Sequence[float] = ()
    novelty: float = math.nan
    area_bias: float = 0.0
    """What a defect logit gains by chance in a frame larger than any in training."""
    fault_reason: str | None = None
    """Set if the frame could not be inspected; the other fields are then meaningless."""
    rule_outcome: RuleOutcome | None = None
    """None without rules, or if no defect was found."""


def decide_verdict(observation: Observation, metadata: Metadata) -> Finding:
    """The one function from observation to verdict, for the station and for calibration."""
    if observation.fault_reason:
        return create_fault(observation.fault_reason)
    logits, novelty, area_bias, _, outcome = observation
    finding = decide_from_logits(logits, novelty, metadata, area_bias)
    if outcome is None or finding.verdict == "fault":
        return finding
    verdict, reason = outcome.verdict, outcome.reason
    if verdict != "reject" and finding.reason == "unfamiliar":
        return finding
    if outcome.keeps_reject and finding.verdict == "reject":
        verdict = "reject"
    elif verdict == "pass":
        remainder = decide_from_logits(outcome.logits, novelty, metadata, area_bias)
        if remainder.verdict != "pass":
            finding.verdict, finding.reason = remainder.verdict, remainder.reason
            return finding
    finding.verdict, finding.reason, finding.rule = verdict, reason, outcome.rule
    return finding


def get_defect_indices(metadata: Metadata) -> list[int]:
    names = enumerate(metadata.names)
    return [index for index, name in names if name != metadata.good and not is_empty_class(name)]


def is_empty_class(name: str) -> bool:
    """Whether a class is the bare conveyor."""
    return normalize_name(name) == "empty"


def create_fault(reason: str) -> Finding:
    return Finding(verdict="fault", reason=reason)


def compute_probabilities(logits: Sequence[float], temperature: float) -> list[float]:
    """Return softmax(logits / temperature), to the last bit as `decide_verdict` does."""
    top = max(logits)
    odds = [math.exp((logit - top) / temperature) for logit in logits]
    total = math.fsum(odds)  # The built-in sum rounds differently from Python 3.12 on.
    return [value / total for value in odds]


def decide_from_logits(
    logits: Sequence[float], novelty: float, metadata: Metadata, area_bias: float = 0.0
) -> Finding:
    """`area_bias` favours the good class. It can turn a reject into a review, never into a pass."""
    if area_bias:
        finding = decide_from_logits(add_area_bias(logits, area_bias, metadata), novelty, metadata)
        if (
            finding.verdict == "pass"
            and decide_from_logits(logits, novelty, metadata).verdict != "pass"
        ):
            finding.verdict, finding.reason = "review", "unsure"
        return finding
    classes = metadata.classes
    if len(logits) != len(classes) or not all(map(math.isfinite, [*logits, novelty])):
        return create_fault("bad_output")
    probabilities = dict(
        zip(metadata.names, compute_probabilities(logits, metadata.temperature), strict=True)
    )
    best = classes[logits.index(max(logits))]
    verdict, reason = _apply_thresholds(best.name, probabilities, novelty, metadata)
    finding = Finding(
        verdict=verdict,
        reason=reason,
        label=best.name,
        code=best.code,
        confidence=round(probabilities[best.name], 6),
        probabilities={name: round(p, 6) for name, p in probabilities.items()},
        novelty=round(novelty, 6),
        defect_score=round(compute_defect_score(logits, metadata), 6),
    )
    if best.grade is not None:
        graded = [
            (info.grade, probabilities[info.name]) for info in classes if info.grade is not None
        ]
        finding.score = round(sum(g * p for g, p in graded) / sum(p for _, p in graded), 6)
    return finding


def compute_defect_score(logits: Sequence[float], metadata: Metadata) -> float:
    """Return the log odds of any defect against the good class, before the temperature.

    Without a good class, the mean logit is the baseline.
    """
    good_index = metadata.good_index
    baseline = math.fsum(logits) / len(logits) if good_index is None else logits[good_index]
    others = [logit for index, logit in enumerate(logits) if index != good_index]
    top = max(others)
    return top + math.log(math.fsum(math.exp(logit - top) for logit in others)) - baseline


def add_area_bias(logits: Sequence[float], area_bias: float, metadata: Metadata) -> list[float]:
    pairs = zip(logits, metadata.names, strict=True)
    return [logit + area_bias * (name == metadata.good) for logit, name in pairs]


def _apply_thresholds(
    label: str, probabilities: dict[str, float], novelty: float, metadata: Metadata
) -> tuple[Verdict, str | None]:
    thresholds, good = metadata.thresholds, metadata.good
    if is_empty_class(label):
        return "fault", "no_part"
    if thresholds.novelty_limit is not None and novelty > thresholds.novelty_limit:
        return "review", "unfamiliar"
    if label == good and probabilities[label] > thresholds.pass_at:
        return "pass", None
    if (probabilities[label] if good is None else 1 - probabilities[good]) >= thresholds.reject_at:
        return "reject", None
    return "review", "unsure"
