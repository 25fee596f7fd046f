"""Any timm network as a sequence of layers, which can be truncated or partly frozen."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from edge_runtime.errors import UserError
from trainer.data.input_sizes import SizePolicy
from trainer.data.row_file import compute_cache_key
from trainer.settings import INCEPTION, PRETRAINED, RANDOM, Settings

INCEPTION_DEPTHS = {3: "Mixed_5d", 5: "Mixed_6b", 8: "Mixed_6e", 11: "Mixed_7c"}
"""The last layer of a truncated Inception, by its number of blocks."""
TOP_WEIGHT_FRACTION = 0.1
"""The top layers hold at least this fraction of the weights."""


@dataclass(frozen=True)
class Backbone:
    name: str
    layers: nn.Sequential
    depths: dict[int | None, int]
    """For each number of Inception blocks, the number of `layers` to keep. None: all of them."""
    fixed_size: bool
    pretrained: bool
    digest: str

    def copy_trunk(self, blocks: int | None) -> nn.Sequential:
        return copy.deepcopy(slice_layers(self.layers, 0, self.depths[blocks]))

    def check_size(self, side: int) -> None:
        try:
            self.layers(torch.zeros(1, side, side, 1))
        except (RuntimeError, AssertionError) as error:
            raise UserError(
                f"{self.name} cannot take {side}×{side} images ({error}). Try another --size."
            ) from error


class Normalize(nn.Module):
    """Maps (N, H, W, C) pixels from 0 to 255, grey or RGB, to a backbone's three channels."""

    scale: Tensor
    shift: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        channel_std = torch.tensor(std).view(1, -1, 1, 1)
        self.register_buffer("scale", 1 / (255 * channel_std))
        self.register_buffer("shift", -torch.tensor(mean).view(1, -1, 1, 1) / channel_std)

    def forward(self, tiles: Tensor) -> Tensor:
        # TensorRT accepts uint8 only as the input of a cast, so that precedes the transpose.
        pixels = tiles.float().permute(0, 3, 1, 2) * self.scale + self.shift
        return pixels.contiguous(memory_format=torch.channels_last)


def slice_layers(trunk: nn.Sequential, start: int = 0, stop: int | None = None) -> nn.Sequential:
    return nn.Sequential(*list(trunk)[start:stop]).eval()


def load_backbone(name: str, weights: str, seed: int) -> Backbone:
    torch.manual_seed(seed)
    model = create_timm_model(name, weights)
    config = model.pretrained_cfg
    names, model_layers = _split_into_layers(model, torch.rand(1, *config["input_size"]))
    depths: dict[int | None, int] = {None: len(model_layers) + 1}
    if _is_inception(name):
        depths = {blocks: names.index(last) + 2 for blocks, last in INCEPTION_DEPTHS.items()}
    layers = nn.Sequential(Normalize(config["mean"], config["std"]), *model_layers).eval()
    fixed_size = config.get("fixed_input_size", False)
    return Backbone(
        name, layers, depths, fixed_size, weights != RANDOM, compute_weights_digest(name, layers)
    )


def compute_weights_digest(name: str, module: nn.Module) -> str:
    return compute_cache_key(
        name, *(tensor.cpu().numpy() for tensor in module.state_dict().values())
    )


def get_size_policy(settings: Settings) -> SizePolicy:
    """Return the input sizes of a whole-frame model, without loading its weights."""
    if settings.size:
        return SizePolicy(settings.size, is_fixed=True)
    name = settings.get_backbone_name(INCEPTION)
    _check_name(name)
    config: Any = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    return SizePolicy(config.input_size[-1], config.fixed_input_size, allows_size_search(settings))


def allows_size_search(settings: Settings) -> bool:
    """The search needs pretrained features, and the first paper's method keeps all blocks."""
    is_inception = _is_inception(settings.get_backbone_name(INCEPTION))
    return is_inception and settings.weights != RANDOM and settings.method != "density-peaks"


def unfreeze_top(trunk: nn.Sequential) -> int:
    """Make the last weights trainable, and return the index of the first layer that has any."""
    remaining = TOP_WEIGHT_FRACTION * sum(weight.numel() for weight in trunk.parameters())
    for index in reversed(range(len(trunk))):
        is_unsplit = isinstance(trunk[index], _UnsplitModel)
        for weight in reversed(list(trunk[index].parameters())):
            if remaining > 0 or not is_unsplit:
                remaining -= weight.requires_grad_().numel()
        if remaining <= 0:
            return index
    return 0


def create_timm_model(name: str, weights: str, flag: str = "--weights", **options: Any) -> Any:
    """Return the frozen network `name` without its classifier. `flag` is named in errors."""
    _check_name(name)
    is_file = weights not in (PRETRAINED, RANDOM)
    if is_file and not Path(weights).is_file():
        raise UserError(f"{flag} {weights} is neither a keyword of that option nor a file.")
    overlay = {"file": weights, "custom_load": False} if is_file else None
    try:
        model = timm.create_model(
            name, weights != RANDOM, pretrained_cfg_overlay=overlay, num_classes=0, **options
        )
    except Exception as error:  # timm propagates whatever the hub client or file reader raises.
        cause = str(error).strip().split("\n")[0][:200]
        if is_file:
            raise UserError(f"{weights} does not hold weights for {name}: {cause}") from error
        raise UserError(
            f"Cannot get the weights of {name}: {cause}\nWithout internet, fetch its "
            f"model.safetensors from huggingface.co/timm elsewhere, and give it as {flag}."
        ) from error
    return model.eval().requires_grad_(False)


def _check_name(name: str) -> None:
    if not timm.is_model(name) or ("." in name and name not in timm.list_pretrained()):
        raise UserError(f"timm has no network {name!r}. `timm.list_models()` lists the names.")


def _is_inception(name: str) -> bool:
    return name.split(".")[0] == INCEPTION


@torch.no_grad()
def _split_into_layers(model: Any, sample: Tensor) -> tuple[list[str], list[nn.Module]]:
    """Return the children of `model` if running them in order reproduces its features."""
    expected = model.forward_features(sample)
    names: list[str] = []
    layers: list[nn.Module] = []
    output = sample
    for name, child in model.named_children() if _is_nchw(model, expected) else ():
        for layer in child if type(child) is nn.Sequential else [child]:
            try:
                output = layer(output)
            except (RuntimeError, TypeError, ValueError, NotImplementedError):
                return [""], [_UnsplitModel(model)]
            names.append(name)
            layers.append(layer)
            if output.shape == expected.shape and torch.equal(output, expected):
                return names, layers
    return [""], [_UnsplitModel(model)]


def _is_nchw(model: Any, features: Tensor) -> bool:
    return features.dim() == 4 and getattr(model, "output_fmt", "NCHW") == "NCHW"


class _UnsplitModel(nn.Module):
    """A network that is not sequential, such as a transformer, with (N, C, h, w) output."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        features: Tensor = self.model.forward_features(pixels)
        if features.dim() == 3:
            patches = features[:, getattr(self.model, "num_prefix_tokens", 0) :].transpose(1, 2)
            count = int(patches.shape[2])
            rows = max(n for n in range(1, int(count**0.5) + 1) if count % n == 0)
            return patches.reshape(-1, int(patches.shape[1]), rows, count // rows)
        return features if _is_nchw(self.model, features) else features.permute(0, 3, 1, 2)
