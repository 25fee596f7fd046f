"""Augmenting a whole batch on its device. Nothing is cropped or shifted out of view."""

import torch
from torch import Tensor

MAX_GAIN = 0.1
MAX_NOISE_STD = 4.0
"""In grey levels."""


def augment_batch(tiles: Tensor, flips: bool) -> Tensor:
    """Flip (N, H, W, C) pixels, vary their exposure and add noise."""
    uniform = torch.rand(4, len(tiles), 1, 1, 1, device=tiles.device)
    pixels = tiles.float()
    if flips:
        pixels = torch.where(uniform[0] < 0.5, pixels.flip(1), pixels)
        pixels = torch.where(uniform[1] < 0.5, pixels.flip(2), pixels)
    noise = MAX_NOISE_STD * (2 * uniform[3] - 1).clamp(min=0) * torch.randn_like(pixels)
    return (pixels * (1 + MAX_GAIN * (2 * uniform[2] - 1)) + noise).clamp(0, 255)
