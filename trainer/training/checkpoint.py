"""The state of an unfinished training run, as safetensors."""

from collections import defaultdict
from pathlib import Path

import msgspec
import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from edge_runtime.common.files import write_atomically


class HistoryEntry(msgspec.Struct):
    """One point of the learning curves."""

    step: int
    stage: int
    loss: float
    held_out_loss: float | None = None
    held_out_agreement: float | None = None


class TrainingState(msgspec.Struct):
    step: int = 0
    entries: list[HistoryEntry] = []
    best_stage: int = 0
    best_scores: list[float] = []
    loss_scale: dict[str, int | float] = {}


def get_weights(module: nn.Module) -> dict[str, Tensor]:
    state = module.state_dict()
    return {name: state[name].cpu().clone(memory_format=torch.contiguous_format) for name in state}


def save_checkpoint(
    path: Path,
    state: TrainingState,
    model: nn.Module,
    best_weights: dict[str, Tensor],
    optimizers: list[torch.optim.Optimizer],
) -> None:
    groups = {"model": get_weights(model), "best": best_weights}
    for optimizer_index, optimizer in enumerate(optimizers):
        for parameter_index, moments in optimizer.state_dict()["state"].items():
            groups[f"{optimizer_index}:{parameter_index}"] = moments
    tensors = {
        f"{group}/{name}": tensor.cpu().contiguous()
        for group, group_tensors in groups.items()
        for name, tensor in group_tensors.items()
    }
    metadata = {"state": msgspec.json.encode(state).decode()}
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def load_checkpoint(
    path: Path, model: nn.Module, optimizers: list[torch.optim.Optimizer]
) -> tuple[TrainingState, dict[str, Tensor]]:
    """Restore `model` and `optimizers`; return the training state and the best weights."""
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    with safetensors.safe_open(path, "pt") as file:
        state = msgspec.json.decode(file.metadata()["state"], type=TrainingState)
        for key in file.keys():  # noqa: SIM118 - the file is not iterable
            group, name = key.split("/", 1)
            groups[group][name] = file.get_tensor(key).clone()
    model.load_state_dict(groups["model"])
    for optimizer_index, optimizer in enumerate(optimizers):
        names = [group for group in groups if group.startswith(f"{optimizer_index}:")]
        saved = {int(name.split(":")[1]): groups[name] for name in names}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": saved})
        # Fused Adam pairs elements by memory offset, so each moment needs its parameter's strides.
        for parameter, moments in optimizer.state.items():
            for name, moment in moments.items():
                if moment.shape == parameter.shape:
                    moments[name] = torch.empty_like(parameter).copy_(moment)
    return state, groups["best"]
