"""The interface of a backend. It imports nothing heavy, as the command line needs its names."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

BackendName = Literal["auto", "cpu", "cuda", "tensorrt"]


class Outputs(NamedTuple):
    logits: NDArray[np.float32]
    novelty: NDArray[np.float32]
    evidence: NDArray[np.float32]


class Backend(Protocol):
    name: str

    def run(self, tiles: NDArray[np.uint8]) -> Outputs:
        """Return logits (N, K), novelty (N,) and evidence (N, K, h, w) for tiles (N, H, W, C).

        The caller owns them.
        """
