"""Loss functions. Each takes logits (N, K) and targets (N, K) whose rows sum to one."""

import math

import torch
from torch import Tensor, nn


class TotalVariationLoss(nn.Module):
    """Equation 23 of "Robust robot image classification toward cyber-physical system-based
    closed-loop package design evaluation", at the settings of Zhang, Niu and Sugiyama (2021).
    """

    WEIGHT = 0.1
    LEARNING_RATE = 0.005

    def __init__(self, class_count: int) -> None:
        super().__init__()
        # A diagonal of 0.5 is uninformative for two classes, so they start at two thirds.
        diagonal = math.log(max(class_count - 1, 2))
        self.transition_logits = nn.Parameter(diagonal * torch.eye(class_count))

    def get_transition(self) -> Tensor:
        return self.transition_logits.softmax(1)

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        probabilities = logits.softmax(1)
        cross_entropy = -(targets * (probabilities @ self.get_transition()).log()).sum(1).mean()
        # A batch is in random order, so consecutive images form random pairs.
        variation = (probabilities - probabilities.roll(1, 0)).abs().sum(1).mean() / 2
        return cross_entropy - self.WEIGHT * variation
