"""The classifier's side of the training loop: its loss, optimizers and validation."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor, nn

from calibration.stats.arrays import Floats, Ints, normalize_rows
from trainer.families.classifier.network import Head
from trainer.training.checkpoint import TrainingState
from trainer.training.curriculum import Curriculum
from trainer.training.devices import enable_mixed_precision
from trainer.training.loop import Validation, draw_batch, run_training_loop
from trainer.training.losses import TotalVariationLoss
from trainer.training.stages import plan_stages

InputLoader = Callable[[Ints], Tensor]
"""Returns the inputs of the given rows, on the training device."""


@dataclass(frozen=True, kw_only=True)
class Schedule:
    steps: int
    batch_size: int
    learning_rate: float
    seed: int
    fine_tune: bool = True
    """Freeze the batch statistics, and give the already fitted head a low learning rate."""
    sgd: bool = False
    """The optimizer for random initial weights; otherwise it is Adam."""


@dataclass(frozen=True)
class HeldOutSet:
    load_inputs: InputLoader
    label_counts: Floats
    parts: Ints


class _Learner(nn.Module):
    def __init__(self, layers: nn.Module, head: Head, loss_function: nn.Module) -> None:
        super().__init__()
        self.layers, self.head, self.loss_function = layers, head, loss_function

    def compute_logits(self, inputs: Tensor) -> Tensor:
        with enable_mixed_precision(inputs.device):
            logits: Tensor = self.head(self.layers(inputs))
        return logits

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        loss: Tensor = self.loss_function(self.compute_logits(inputs), targets)
        return loss + self.head.penalty / 2 * self.head.linear.weight.square().sum()


def train_classifier(
    layers: nn.Module,
    head: Head,
    load_inputs: InputLoader,
    curriculum: Curriculum,
    schedule: Schedule,
    device: torch.device,
    held_out: HeldOutSet | None = None,
    checkpoint: Path | None = None,
    title: str = "Training",
) -> TrainingState:
    """Train `layers` and `head` in place."""
    learner = _Learner(layers, head, curriculum.loss_function).to(device).eval()
    stages = plan_stages(curriculum, schedule.steps)

    def load_batch(stage_index: int, step: int, rng: np.random.Generator) -> list[Tensor]:
        layers.train(not schedule.fine_tune)
        rows, targets = draw_batch(stages[stage_index], schedule.batch_size, rng)
        return [load_inputs(rows), torch.from_numpy(targets).to(device)]

    return run_training_loop(
        learner,
        _create_optimizers(learner, schedule),
        stages,
        load_batch,
        seed=schedule.seed,
        checkpoint=checkpoint,
        validate=partial(_validate, learner, held_out, curriculum, schedule) if held_out else None,
        title=title,
    )


def _create_optimizers(learner: _Learner, schedule: Schedule) -> list[torch.optim.Optimizer]:
    weights = [weight for weight in learner.layers.parameters() if weight.requires_grad]
    head, rate = list(learner.head.parameters()), schedule.learning_rate
    groups = [(list(learner.loss_function.parameters()), TotalVariationLoss.LEARNING_RATE)]
    optimizers: list[torch.optim.Optimizer] = []
    if schedule.sgd:
        optimizers.append(torch.optim.SGD(weights + head, rate, momentum=0.9, weight_decay=1e-4))
    else:
        # Adam moves each weight by about its rate, and a logit sums one such move per feature.
        head_rate = 0.2 / learner.head.linear.in_features if schedule.fine_tune else rate
        groups += [(head, head_rate), (weights, rate)]
    if adam_groups := [{"params": params, "lr": lr} for params, lr in groups if params]:
        optimizers.append(torch.optim.Adam(adam_groups, fused=True))
    return optimizers


@torch.no_grad()
def _validate(
    learner: _Learner, held_out: HeldOutSet, curriculum: Curriculum, schedule: Schedule
) -> Validation:
    """The likelihood goes through the transition matrix, so wrong labels are not penalized."""
    learner.eval()
    labels, rows = normalize_rows(held_out.label_counts), np.arange(len(held_out.parts))
    batches = np.array_split(rows, math.ceil(len(rows) / schedule.batch_size))
    logits = torch.cat([learner.compute_logits(held_out.load_inputs(batch)) for batch in batches])
    probabilities = softmax(logits.cpu().numpy(), axis=1)
    unbalanced = normalize_rows(probabilities * curriculum.targets.sum(0))
    log_likelihoods = (labels * np.log(unbalanced @ curriculum.get_transition() + 1e-6)).sum(1)
    agreement = float(labels[rows, probabilities.argmax(1)].mean())
    return Validation(log_likelihoods, agreement, held_out.parts)
