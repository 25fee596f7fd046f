"""Making the FP16 and INT8 variants of a model, and putting each through the gate."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np
import onnx

from edge_runtime.common.images import Image
from edge_runtime.inspection.self_test import decode_reference_tile
from edge_runtime.model.model_file import FP16_FILE, INT8_FILE, INT8_TRT_FILE, Model, create_model
from export.gate import Gate, Outcome
from export.precision import Target, rank_by_sensitivity, to_fp16, to_int8
from export.reference_outputs import compute_references, embed_references, synthesize_tiles

log = logging.getLogger(__name__)

MIN_TOLERANCE = 0.5
FLOAT_FRACTIONS = (0.15, 0.4, 0.7)
"""Fractions of the convolutions to keep in float, one after another, until the gate is passed."""
MAX_TIME_RATIO = 0.95
"""A CPU variant must take less than this fraction of FP32's time."""


def fp16_variant(gate: Gate) -> Outcome:
    model = gate.baseline.model
    return gate.judge(_create_variant(to_fp16(model.content), model, FP16_FILE))


def int8_variant(gate: Gate, sample: Sequence[Image], target: Target) -> Outcome:
    """Quantise on `sample`, which the gate must not hold, with float layers if INT8 fails."""
    model, name = gate.baseline.model, INT8_FILE if target == "cpu" else INT8_TRT_FILE

    def quantize_and_gate(keep_float: list[str]) -> Outcome:
        graph = to_int8(model.content, sample, target, keep_float)
        return gate.judge(_create_variant(graph, model, name))

    def is_too_slow(outcome: Outcome) -> bool:
        return target == "cpu" and outcome.time_ms > MAX_TIME_RATIO * gate.baseline.time_ms

    outcome = quantize_and_gate([])
    ranked = rank_by_sensitivity(model.content, sample) if outcome.objections else []
    for count in sorted({math.ceil(fraction * len(ranked)) for fraction in FLOAT_FRACTIONS}):
        if not outcome.objections or is_too_slow(outcome) or count == len(ranked):
            break
        note = f"{count} of {len(ranked)} convolutions in float"
        log.info("%s: %s. Trying with %s.", name, outcome.objections[0], note)
        outcome = replace(
            quantize_and_gate([node for group in ranked[:count] for node in group]), note=note
        )
    if is_too_slow(outcome):
        return replace(outcome, objections=[*outcome.objections, "it is no faster than FP32 here"])
    return outcome


def _create_variant(graph: onnx.ModelProto, parent: Model, name: str) -> Model:
    # The parent's own references are training images if it has format 1.
    references = parent.metadata.references
    tiles = synthesize_tiles(
        [decode_reference_tile(stored, parent.metadata) for stored in references]
    )
    metadata = msgspec.structs.replace(parent.metadata, parent=parent.digest)
    variant = embed_references(graph, metadata, tiles, parent.path.with_name(name))
    pairs = zip(variant.metadata.references, compute_references(parent.content, tiles), strict=True)
    # Another backend rounds differently, by about as much as this precision differs from FP32.
    drift = max(
        np.abs(np.subtract(getattr(actual, name), getattr(expected, name))).max()
        for actual, expected in pairs
        for name in ("logits", "evidence")
    )
    tolerance = max(MIN_TOLERANCE, 2 * float(drift))
    metadata = msgspec.structs.replace(variant.metadata, reference_tolerance=tolerance)
    return create_model(graph, metadata, variant.path)
