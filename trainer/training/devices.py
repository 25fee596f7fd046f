"""The training device, and the process group for data-parallel training."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta

import torch
from torch import distributed

from edge_runtime.errors import UserError
from trainer.settings import Device
from trainer.training.distributed import get_world_size


def select_device(requested: Device | None) -> torch.device:
    if requested == "cuda" and not torch.cuda.is_available():
        raise UserError("PyTorch finds no CUDA device. Check the driver, or use --device cpu.")
    if requested == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    # A seed must determine the model on a GPU too.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    return device


def get_autocast_dtype(device: torch.device) -> torch.dtype:
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float16


def enable_mixed_precision(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast("cuda", get_autocast_dtype(device), enabled=device.type == "cuda")


@contextmanager
def open_process_group(device: torch.device) -> Iterator[None]:
    if get_world_size() == 1:
        yield
        return
    # The other ranks wait at a barrier while rank 0 decodes the images.
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, timeout=timedelta(days=1))
    try:
        yield
    finally:
        distributed.destroy_process_group()
