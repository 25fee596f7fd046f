"""The station's verdict function, applied to many observations."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from calibration.stats.arrays import Floats
from edge_runtime.inspection.verdicts import Observation, compute_probabilities, decide_verdict
from edge_runtime.model.model_file import Metadata


def replace_thresholds(metadata: Metadata, **changes: float) -> Metadata:
    return replace(metadata, thresholds=replace(metadata.thresholds, **changes))


def decide_verdicts(observations: Sequence[Observation], metadata: Metadata) -> NDArray[np.str_]:
    """Return a row of verdicts and a row of reasons."""
    findings = [decide_verdict(observation, metadata) for observation in observations]
    return np.array([(finding.verdict, finding.reason or "") for finding in findings]).T


def get_deciding_logits(observation: Observation) -> Sequence[float]:
    """Return the logits that the thresholds apply to: without the defects that rules tolerate."""
    outcome = observation.rule_outcome
    return outcome.logits if outcome and outcome.verdict == "pass" else observation.logits


def stack_probabilities(observations: Sequence[Observation], metadata: Metadata) -> Floats:
    """Return (N, K) in the station's arithmetic, to the last bit; zeros for a faulted image."""
    zeros = [0.0] * len(metadata.classes)
    return np.array(
        [
            zeros
            if o.fault_reason
            else compute_probabilities(get_deciding_logits(o), metadata.temperature)
            for o in observations
        ]
    )


def compute_pass_scores(observations: Sequence[Observation], metadata: Metadata) -> Floats:
    """Return the `pass_at` (N,) from which each image no longer passes; 0 if it never does."""
    if metadata.good_index is None:
        return np.zeros(len(observations))
    can_pass = decide_verdicts(observations, replace_thresholds(metadata, pass_at=0))[0] == "pass"
    good_probabilities = stack_probabilities(observations, metadata)[:, metadata.good_index]
    return np.where(can_pass, good_probabilities, 0.0)
