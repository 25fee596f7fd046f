"""The input sizes at which whole frames are cached."""

import logging
import math
from dataclasses import dataclass

log = logging.getLogger(__name__)

SEARCH_SIDES = (203, 139, 123)
MIN_SIDE, MAX_SIDE = 96, 4096
STRIDE, OFFSET = 16, 11
"""Inception's unpadded layers drop border pixels unless a side is a multiple of 16, plus 11."""


@dataclass(frozen=True)
class SizePolicy:
    """`side` is the geometric mean of height and width, in pixels."""

    side: int
    is_fixed: bool = False
    """Whether the input is exactly `side`×`side`. Otherwise `side` is the maximum."""
    is_searched: bool = False
    """Whether the sizes are aligned for Inception, and smaller ones cached for the size search."""

    def list_sizes(self, height: float, width: float) -> list[tuple[int, int]]:
        """Return input sizes (height, width) with the images' aspect ratio, largest first."""
        if self.is_fixed:
            return [(self.side, self.side)]
        native_side = math.sqrt(height * width)
        sides = [min(native_side, self.side)]
        if self.is_searched:
            sides += [side for side in SEARCH_SIDES if side < 0.85 * sides[0]]
        min_scale = MIN_SIDE / min(height, width)
        if max(height, width) * min_scale > MAX_SIDE:
            log.warning(
                "A whole-frame model compresses these images (%d×%d) to %d px along the long "
                "side. Cut them shorter, or use --evidence patches.",
                *(width, height, MAX_SIDE),
            )
        scales = dict.fromkeys(max(side / native_side, min_scale) for side in sides)
        sizes = ((self._align(height * scale), self._align(width * scale)) for scale in scales)
        return list(dict.fromkeys(sizes))

    def _align(self, length: float) -> int:
        side = round(length)
        return min(side + ((OFFSET - side) % STRIDE if self.is_searched else 0), MAX_SIDE)
