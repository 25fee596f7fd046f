"""The auditor: a frozen network, stronger than the deployed one, whose features audit labels."""

import logging
import math

import numpy as np
import torch
from torch import Tensor, nn

from calibration.stats.arrays import Floats
from edge_runtime.errors import UserError
from trainer.data.row_file import RowFile
from trainer.settings import AUTO, NONE, PRETRAINED, Settings
from trainer.training.backbone import Normalize, compute_weights_digest, create_timm_model
from trainer.training.feature_cache import FeatureCache

log = logging.getLogger(__name__)

AUDITOR = "vit_small_patch14_dinov2.lvd142m"
PATCH_SIDE, PATCH_COUNT = 14, 144
BLOCK_INDICES = [5, 8, 11]


def get_auditor_features(tiles: RowFile, settings: Settings, cache: FeatureCache) -> Floats:
    """Return the class token and mean patch token (N, D) of three blocks; D is 0 if disabled."""
    rows, no_features = np.arange(len(tiles)), np.empty((len(tiles), 0), np.float32)
    if settings.auditor == NONE or (settings.auditor == AUTO and settings.weights != PRETRAINED):
        return no_features
    aspect = tiles.shape[0] / tiles.shape[1]
    size = [PATCH_SIDE * round(math.sqrt(PATCH_COUNT * ratio)) for ratio in (aspect, 1 / aspect)]
    weights = PRETRAINED if settings.auditor == AUTO else settings.auditor
    try:
        model = create_timm_model(AUDITOR, weights, "--auditor", img_size=size)
    except UserError as error:
        if settings.auditor != AUTO:
            raise
        log.warning("%s\nThe audit uses the backbone alone, and finds fewer wrong labels.", error)
        return no_features
    normalize = Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    cache.move_to_device(nn.ModuleList([normalize, model]))
    capabilities = torch.cpu.get_capabilities()
    has_bfloat16 = cache.device.type == "cpu" and bool(capabilities.get("avx512_bf16"))

    def compute_features(batch: Tensor) -> list[Tensor]:
        pixels = nn.functional.interpolate(normalize(batch), size, mode="bilinear", antialias=True)
        with torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16):
            outputs = model.get_intermediate_layers(
                pixels, BLOCK_INDICES, return_prefix_tokens=True, norm=True
            )
        pooled = [torch.cat([tokens[:, 0], patches.mean(1)], 1) for patches, tokens in outputs]
        return [torch.cat(pooled, 1).float()]

    keys = [compute_weights_digest(AUDITOR, model)]
    features: Floats = cache.get_outputs(
        compute_features, keys, tiles, rows, "Running the auditor"
    )[0][rows]
    return features
