"""The accuracy gate: run through the station's code, a variant must agree with the FP32 model.

Held-out labels are few and often wrong, so the criterion is agreement, which needs no labels.
"""

import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import msgspec

from edge_runtime.common.images import Image
from edge_runtime.inspection.image_quality import QUALITY_FAULT_REASONS
from edge_runtime.inspection.inspector import Inspector
from edge_runtime.model.frame_spec import UNRESTRICTED
from edge_runtime.model.model_file import Model
from edge_runtime.protocol.messages import Finding

MIN_CONFIDENCE = 0.9
MAX_CONFIDENT_CHANGE_RATE, MAX_CONFIDENT_CLASS_CHANGE_RATE = 0.005, 0.02
MAX_CHANGE_RATE, MAX_CLASS_CHANGE_RATE = 0.05, 0.2
"""Limits on all predictions too, or a model that is seldom confident would always pass the gate."""
RARE_CLASS_SIZE = 20
"""In a class of fewer confident predictions than this, a single change fails the gate."""


@dataclass(frozen=True)
class Outcome:
    model: Model
    images: int
    agreement: float
    """The unchanged fraction of FP32's confident predictions; of all, if none is confident."""
    accuracy: float | None
    time_ms: float
    """Median time for a tile on this machine's CPU."""
    objections: list[str]
    note: str = ""


def find_failures(
    before: Sequence[Finding], after: Sequence[Finding], known_good: Sequence[bool] = ()
) -> list[str]:
    """Return the reasons, if any, for which a variant with the findings `after` must not be used.

    It may pass an image that FP32 does not pass only where `known_good` is true.
    """
    pairs = _get_inspected_pairs(before, after)
    failures = [] if pairs else ["no image passed the image quality checks"]
    exempt = known_good or [False] * len(before)
    if escape_count := sum(
        old.verdict != "pass" and new.verdict == "pass" and not is_good
        for old, new, is_good in zip(before, after, exempt, strict=True)
    ):
        failures.append(f"it passes {escape_count} of the parts that FP32 does not pass")
    confident = _get_confident_pairs(pairs)
    if (changed := _count_changes(confident).total()) > MAX_CONFIDENT_CHANGE_RATE * len(confident):
        failures.append(f"it changes {changed} of {len(confident)} confident predictions")
    for subset, max_rate in (
        (confident, MAX_CONFIDENT_CLASS_CHANGE_RATE),
        (pairs, MAX_CLASS_CHANGE_RATE),
    ):
        sizes = Counter(old.label for old, _ in subset)
        losses = [
            f"{count} of {sizes[label]} {label}"
            for label, count in _count_changes(subset).items()
            if count > max_rate * sizes[label]
            and (count > 1 or (subset is confident and sizes[label] < RARE_CLASS_SIZE))
        ]
        if losses:
            failures.append(f"it loses {', '.join(losses)}")
            break
    # Quality faults count here, or a variant that faults on most images would pass the gate.
    changed_count = sum(_is_changed(old, new) for old, new in zip(before, after, strict=True))
    if changed_count > MAX_CHANGE_RATE * len(before):
        failures.append(
            f"it changes the class or verdict of {changed_count} of all {len(before)} images"
        )
    return failures


class Gate:
    """Evaluates variants of `model` on images that they were not fitted on.

    `tiles` is iterated once for each variant.
    `labels` holds an image's class where that may count towards accuracy, and otherwise None.
    `calibrate` gives a variant thresholds of its own, so that the gate sees the final file.
    `known_good` marks the images with a trusted good label; by default it follows from `labels`.
    """

    def __init__(
        self,
        model: Model,
        tiles: Iterable[Image],
        labels: Sequence[str | None],
        calibrate: Callable[[Model], Model],
        known_good: Sequence[bool] = (),
    ) -> None:
        good = model.metadata.good
        self._known_good = list(known_good) or [bool(good) and label == good for label in labels]
        self._tiles, self._labels, self._calibrate = tiles, labels, calibrate
        self._findings, time_ms = self._inspect_tiles(model, tiles)
        self.baseline = self._create_outcome(model, self._findings, time_ms)

    def judge(self, variant: Model, tiles: Iterable[Image] | None = None) -> Outcome:
        """A variant of another input size needs its own `tiles` of the same images."""
        variant = self._calibrate(variant)
        return self._create_outcome(
            variant, *self._inspect_tiles(variant, self._tiles if tiles is None else tiles)
        )

    def _inspect_tiles(self, model: Model, tiles: Iterable[Image]) -> tuple[list[Finding], float]:
        # Tiles are already resized, so they no longer have the size of a training frame.
        metadata = msgspec.structs.replace(model.metadata, frames=UNRESTRICTED)
        inspector, findings, times = Inspector(replace(model, metadata=metadata), "cpu"), [], []
        for tile in tiles:
            image = tile[..., ::-1].copy()  # Tiles are RGB, and frames BGR.
            start_time = time.perf_counter()
            findings.append(inspector.inspect(image))
            times.append(time.perf_counter() - start_time)
        return findings, 1000 * statistics.median(times)

    def _create_outcome(self, model: Model, findings: list[Finding], time_ms: float) -> Outcome:
        pairs = _get_inspected_pairs(self._findings, findings)
        compared = _get_confident_pairs(pairs) or pairs
        hits = [f.label == label for f, label in zip(findings, self._labels, strict=True) if label]
        return Outcome(
            model=model,
            images=len(findings),
            agreement=1 - _count_changes(compared).total() / max(len(compared), 1),
            accuracy=statistics.mean(hits) if hits else None,
            time_ms=time_ms,
            objections=find_failures(self._findings, findings, self._known_good),
        )


def _get_inspected_pairs(
    before: Sequence[Finding], after: Sequence[Finding]
) -> list[tuple[Finding, Finding]]:
    """Omit the images that failed a quality check before the network ran."""
    pairs = zip(before, after, strict=True)
    return [
        (old, new) for old, new in pairs if not QUALITY_FAULT_REASONS & {old.reason, new.reason}
    ]


def _is_changed(old: Finding, new: Finding) -> bool:
    """Each file's novelty limit flags a different few images, which is no disagreement."""
    unfamiliar = "unfamiliar" in (old.reason, new.reason)
    return old.label != new.label or (old.verdict != new.verdict and not unfamiliar)


def _get_confident_pairs(pairs: list[tuple[Finding, Finding]]) -> list[tuple[Finding, Finding]]:
    return [(old, new) for old, new in pairs if (old.confidence or 0) >= MIN_CONFIDENCE]


def _count_changes(pairs: list[tuple[Finding, Finding]]) -> Counter[str | None]:
    return Counter(old.label for old, new in pairs if old.label != new.label)
