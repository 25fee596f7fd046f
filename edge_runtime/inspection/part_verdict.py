"""One verdict for a part that several cameras see."""

import math
from collections.abc import Mapping

from edge_runtime.protocol.messages import Finding, Verdict

SEVERITY: dict[Verdict, int] = {"pass": 0, "review": 1, "reject": 2, "fault": 3}


def find_deciding_camera(findings: Mapping[str, Finding]) -> str:
    """Return the camera whose finding is the part's: the most severe, then the most defective.

    A part therefore passes only if every camera passes it.
    """

    def get_rank(camera: str) -> tuple[int, float]:
        score = findings[camera].defect_score
        return SEVERITY[findings[camera].verdict], -math.inf if score is None else score

    return max(findings, key=get_rank)
