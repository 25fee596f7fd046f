"""Detects drift by comparing a line's findings with a baseline from its first frames.

The training set is no baseline: it has more defects than a line, and was taken on other days.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from edge_runtime.protocol.messages import AlarmKind, Finding

BLOCK_SIZE = 50
"""Frames are averaged in blocks, whose variance reflects the correlation of consecutive frames."""
BASELINE_BLOCKS = 20
WINDOW_BLOCKS = 5
"""The median of this many blocks is tested, so a burst of less than half of them is ignored."""
STANDARD_ERRORS = 5
MIN_NOVELTY_SHIFT, MIN_BRIGHTNESS_SHIFT, MIN_CLASS_FRACTION_SHIFT = 0.2, 0.1, 0.05
"""Smaller shifts raise nothing, however certain. The first two are fractions of the mean."""

Floats = NDArray[np.float64]


class Baseline(msgspec.Struct, frozen=True):
    """For novelty, brightness and then each class's fraction: its mean and maximum shift."""

    means: list[float] = msgspec.field(name="usual")
    max_shifts: list[float] = msgspec.field(name="allowed")


class AlarmChange(NamedTuple):
    alarm: AlarmKind
    raised: bool
    detail: str


def fit_baseline(blocks: Floats) -> Baseline:
    """Fit a baseline to blocks (B, BLOCK_SIZE, 2 + K) of novelty, brightness and one-hot class."""
    block_means = blocks.mean(axis=1)
    means = block_means.mean(axis=0)
    block_std, iid_std = block_means.std(axis=0, ddof=1), blocks.std(axis=(0, 1)) / BLOCK_SIZE**0.5
    # A few blocks can agree coincidentally, so each column gets at least the deviation that the
    # others predict. Several frames of each part raise it above that of independent frames.
    varied = iid_std > 1e-9
    inflation = np.median(block_std[varied] / iid_std[varied]) if varied.any() else 1
    # A rare class may have been rarer still in the baseline.
    fractions = np.minimum(np.minimum(means[2:], 1 - means[2:]) + MIN_CLASS_FRACTION_SHIFT, 0.5)
    iid_std[2:] = np.sqrt(fractions * (1 - fractions) / BLOCK_SIZE)
    block_std = np.maximum(block_std, max(inflation, 1) * iid_std)
    error = block_std * np.sqrt(np.pi / 2 / WINDOW_BLOCKS + 1 / len(blocks))  # π/2: of a median.
    min_shifts = np.full(len(means), MIN_CLASS_FRACTION_SHIFT)
    min_shifts[:2] = means[:2] * (MIN_NOVELTY_SHIFT, MIN_BRIGHTNESS_SHIFT)
    return Baseline(means.tolist(), np.maximum(STANDARD_ERRORS * error, min_shifts + 1e-9).tolist())


class DriftDetector:
    """Turns findings into alarms. `reject_run` is None where every part is a reject anyway."""

    def __init__(
        self,
        classes: Sequence[str],
        reject_run: int | None,
        baseline: Baseline | None = None,
        raised: Sequence[AlarmKind] = (),
    ) -> None:
        self.baseline = baseline
        self.raised = set(raised)
        self._classes = classes
        self._rejects: deque[bool] = deque(maxlen=reject_run or 0)
        self._block: list[list[float]] = []
        self._blocks: deque[list[list[float]]] = deque(maxlen=BASELINE_BLOCKS)

    def observe_finding(self, finding: Finding) -> list[AlarmChange]:
        """Return the alarms that this finding raises or clears. A fault says nothing of drift."""
        if finding.verdict == "fault" or finding.novelty is None or finding.brightness is None:
            return []
        fractions = (finding.label == name for name in self._classes)
        self._block.append([finding.novelty, finding.brightness, *fractions])
        changes = self._check_rejects(finding.verdict == "reject")
        if len(self._block) == BLOCK_SIZE:
            self._blocks.append(self._block)
            self._block = []
            changes += self._check_shifts()
        return changes

    def _check_rejects(self, rejected: bool) -> list[AlarmChange]:
        self._rejects.append(rejected)
        run, count = self._rejects.maxlen, sum(self._rejects)
        if not run or len(self._rejects) < run:
            return []
        return self._update_alarm("rejects", count / run, f"{count} of the last {run} were rejects")

    def _check_shifts(self) -> list[AlarmChange]:
        if self.baseline is None and len(self._blocks) == BASELINE_BLOCKS:
            self.baseline = fit_baseline(np.array(self._blocks))
        if self.baseline is None or len(self._blocks) < WINDOW_BLOCKS:
            return []
        medians = np.median(np.mean(list(self._blocks)[-WINDOW_BLOCKS:], axis=1), axis=0)
        means = self.baseline.means
        levels = np.abs(medians - means) / self.baseline.max_shifts
        worst = 2 + int(levels[2:].argmax())
        mix = f"{self._classes[worst - 2]} is {medians[worst]:.0%}, baseline {means[worst]:.0%}"
        return [
            *self._update_alarm(
                "novelty", levels[0], f"novelty is {medians[0]:.2f}, baseline {means[0]:.2f}"
            ),
            *self._update_alarm(
                "brightness", levels[1], f"brightness is {medians[1]:.0f}, baseline {means[1]:.0f}"
            ),
            *self._update_alarm("class_mix", levels[worst], mix),
        ]

    def _update_alarm(self, alarm: AlarmKind, level: float, detail: str) -> list[AlarmChange]:
        """Raise at level 1 and clear at 0.5, so that an alarm does not flap."""
        was_raised = alarm in self.raised
        if (level > 0.5 if was_raised else level >= 1) == was_raised:
            return []
        self.raised ^= {alarm}
        return [AlarmChange(alarm, not was_raised, detail)]
