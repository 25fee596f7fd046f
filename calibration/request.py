"""The user's requirements for the thresholds."""

import msgspec

from edge_runtime.errors import UserError


class Request(msgspec.Struct, frozen=True):
    max_escape: float | None = None
    review_budget: float | None = None
    verified: bool = False
    """Every label has been checked. Without this no bound is claimed."""

    def __post_init__(self) -> None:
        check_fraction("--max-escape", self.max_escape)
        check_fraction("--review-budget", self.review_budget)


def check_fraction(option: str, value: float | None) -> None:
    if value is not None and not 1e-9 < value < 1:
        raise UserError(
            f"{option} ({value:g}) must be a share between 0 and 1, such as 0.01 or 1%."
        )
