"""The training loop of every model family: stages, checkpoints and data parallelism."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from calibration.stats.arrays import Floats, Ints, compute_paired_gain
from edge_runtime.errors import UserError
from trainer.output.progress import track_progress
from trainer.training.checkpoint import (
    HistoryEntry,
    TrainingState,
    get_weights,
    load_checkpoint,
    save_checkpoint,
)
from trainer.training.devices import get_autocast_dtype
from trainer.training.distributed import get_rank, get_world_size
from trainer.training.stages import Stage

log = logging.getLogger(__name__)

HISTORY_LENGTH = 6
MAX_HISTORY_INTERVAL = 200
"""Steps between history entries."""
CHECKPOINT_INTERVAL_S = 10.0
"""The first and last history entries are checkpointed, and others at this minimum interval."""


@dataclass(frozen=True)
class Validation:
    log_likelihoods: Floats
    """(N,) of each held-out image's labels."""
    agreement: float
    parts: Ints


def run_training_loop(
    learner: nn.Module,
    optimizers: list[torch.optim.Optimizer],
    stages: Sequence[Stage],
    load_batch: Callable[[int, int, np.random.Generator], Sequence[Tensor]],
    *,
    seed: int,
    checkpoint: Path | None = None,
    validate: Callable[[], Validation] | None = None,
    title: str = "Training",
) -> TrainingState:
    """Minimize `learner(*load_batch(stage_index, step, rng))` in place.

    Each parameter group's `lr` is its peak rate. The last stage's weights are kept, unless
    `validate` shows that an earlier stage was significantly better. `rng` and PyTorch are seeded
    from `seed` and the step, so a run that resumes from `checkpoint` is bit-identical.
    """
    device, step_count = next(learner.parameters()).device, stages[-1].end
    uses_float16 = device.type == "cuda" and get_autocast_dtype(device) == torch.float16
    scaler = torch.amp.GradScaler(enabled=uses_float16)
    state, best_weights = TrainingState(), dict[str, Tensor]()
    if checkpoint and checkpoint.exists():
        state, best_weights = load_checkpoint(checkpoint, learner, optimizers)
        scaler.load_state_dict(state.loss_scale)
        log.info("%s: resuming at step %d of %d.", title, state.step, step_count)
    model = learner
    if get_world_size() > 1:
        model = DistributedDataParallel(learner, find_unused_parameters=True)

    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    peak_rates = [group["lr"] for group in groups]
    history_interval = min(MAX_HISTORY_INTERVAL, math.ceil(step_count / HISTORY_LENGTH))
    losses: list[Tensor] = []
    next_save_time = 0.0
    for step in track_progress(range(state.step, step_count), title, step_count - state.step):
        stage_index = next(index for index, stage in enumerate(stages) if step < stage.end)
        rng = np.random.default_rng([seed, step])
        torch.manual_seed(int(rng.integers(2**32)) + get_rank())
        loss = model(*load_batch(stage_index, step, rng))
        scaler.scale(loss).backward()
        for group, peak_rate in zip(groups, peak_rates, strict=True):
            group["lr"] = peak_rate * stages[stage_index].get_rate_factor(step)
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        losses.append(loss.detach())

        state.step, ends_stage = step + 1, step + 1 == stages[stage_index].end
        if state.step % history_interval and not ends_stage:
            continue
        entry = HistoryEntry(state.step, stage_index, torch.stack(losses).mean().item())
        if not math.isfinite(entry.loss):
            raise UserError(f"Training diverged at step {step}. Give a lower --learning-rate.")
        state.entries.append(entry)
        losses.clear()
        if validate:
            validation = validate()
            entry.held_out_loss = -float(validation.log_likelihoods.mean())
            entry.held_out_agreement = validation.agreement
            if ends_stage and not _is_significantly_worse(validation, state.best_scores):
                state.best_stage, best_weights = stage_index, get_weights(learner)
                state.best_scores = validation.log_likelihoods.tolist()
        is_due = time.monotonic() >= next_save_time or state.step == step_count
        if checkpoint and is_due and get_rank() == 0:
            state.loss_scale = scaler.state_dict()
            save_checkpoint(checkpoint, state, learner, best_weights, optimizers)
            next_save_time = time.monotonic() + CHECKPOINT_INTERVAL_S
    if best_weights and state.best_stage < len(stages) - 1:
        log.info("Keeping stage %d: later ones were worse on held-out parts.", state.best_stage + 1)
        learner.load_state_dict(best_weights)
    learner.eval()
    return state


def draw_batch(stage: Stage, batch_size: int, rng: np.random.Generator) -> tuple[Ints, Floats]:
    """Return the rows and targets of this process's shard of a batch."""
    world_size = get_world_size()
    rows, targets = stage.draw_samples(math.ceil(batch_size / world_size) * world_size, rng)
    return rows[get_rank() :: world_size], targets[get_rank() :: world_size]


def _is_significantly_worse(validation: Validation, best_scores: list[float]) -> bool:
    if not best_scores:
        return False
    differences = validation.log_likelihoods - np.array(best_scores)
    gain, error = compute_paired_gain(differences, np.ones(len(differences)), validation.parts)
    return gain < -2 * error - 0.02
