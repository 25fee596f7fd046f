"""Making a model file of an ONNX graph."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import msgspec
import numpy as np
import onnx

from edge_runtime.backends.onnx_runtime import OnnxRuntime
from edge_runtime.common.images import Image, encode_image
from edge_runtime.errors import UserError
from edge_runtime.inspection.self_test import summarize_evidence
from edge_runtime.model.model_file import Metadata, Model, Reference, create_model

OPSET, IR_VERSION = 17, 8
"""The newest that every supported TensorRT and ONNX Runtime reads."""


def synthesize_tiles(examples: Sequence[Image]) -> Image:
    """Return a tile of seeded multi-scale noise for each of `examples` (H, W, C).

    Only the mean and standard deviation of each channel are kept, which puts the activations in
    a realistic range without disclosing a training image.
    """
    random, tiles = np.random.default_rng(0), []
    for example in examples:
        height, width = example.shape[:2]
        noise = np.zeros((height, width, 1))
        for step in (1, 2, 4, 8, 16, 32):
            octave = random.normal(size=(height // step + 2, width // step + 2))
            noise[..., 0] += cv2.resize(octave, (width, height), interpolation=cv2.INTER_CUBIC)
        noise = (noise - noise.mean()) / max(noise.std(), 1e-9)
        tiles.append(example.mean((0, 1)) + noise * example.std((0, 1)).clip(min=2))
    return np.stack(tiles).round().clip(0, 255).astype(np.uint8)


def compute_references(content: bytes, tiles: Image) -> list[Reference]:
    """Run the serialized graph `content` on `tiles` (N, H, W, C) and record its outputs."""
    outputs = OnnxRuntime(content).run(tiles)
    if not all(np.isfinite(output).all() for output in outputs):
        raise UserError("The exported graph gives outputs that are not numbers.")
    return [
        Reference(
            encode_image(tile, ".png"), logits.tolist(), novelty.item(), summarize_evidence(maps)
        )
        for tile, logits, novelty, maps in zip(tiles, *outputs, strict=True)
    ]


def embed_references(graph: onnx.ModelProto, metadata: Metadata, tiles: Image, path: Path) -> Model:
    """Complete `graph` with `metadata` and with its own outputs for the synthetic `tiles`."""
    graph.ir_version = IR_VERSION
    references = compute_references(graph.SerializeToString(), tiles)
    return create_model(graph, msgspec.structs.replace(metadata, references=references), path)
