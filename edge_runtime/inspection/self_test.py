"""The start-up self-test: a backend must reproduce the model file's reference outputs."""

import math

import cv2
import numpy as np

from edge_runtime.backends.base import Backend, Outputs
from edge_runtime.common.images import Image
from edge_runtime.errors import UserError
from edge_runtime.inspection.tiles import Maps, get_batch_size, get_tile_side
from edge_runtime.model.input_spec import InputSpec
from edge_runtime.model.model_file import Metadata, Model, Reference

SUMMARY_SIDE = 6


def decode_reference_tile(reference: Reference, metadata: Metadata) -> Image:
    tile = cv2.imdecode(np.frombuffer(reference.png, np.uint8), cv2.IMREAD_UNCHANGED)
    return np.reshape(np.array(tile), metadata.input.shape)


def summarize_evidence(evidence: Maps) -> list[float]:
    """Average `evidence` (K, h, w) over a grid that still reveals a flipped or shifted map."""
    size = min(SUMMARY_SIDE, evidence.shape[2]), min(SUMMARY_SIDE, evidence.shape[1])
    grids = [cv2.resize(plane, size, interpolation=cv2.INTER_AREA) for plane in evidence]
    summary: list[float] = np.ravel(grids).astype(float).round(4).tolist()
    return summary


def run_self_test(backend: Backend, model: Model, frame_count: int = 1) -> None:
    """Raise UserError unless all outputs match, alone and in the batch of `frame_count` frames."""
    metadata, references = model.metadata, model.metadata.references
    if not references:
        raise UserError(f"{model.path} has no reference images. Train it again.")
    tiles = np.stack([decode_reference_tile(reference, metadata) for reference in references])
    indices = np.arange(_count_batch_tiles(metadata.input, frame_count)) % len(references)
    batches = [[index] for index in range(len(references))]
    for batch in [*batches, indices.tolist()] if len(indices) > 1 else batches:
        try:
            outputs = backend.run(tiles[batch])
            comparisons = [
                comparison
                for row, index in enumerate(batch)
                for comparison in _compare_outputs(outputs, row, references[index])
            ]
        except Exception as error:
            raise UserError(f"{backend.name} cannot run {model.path}: {error}") from error
        for name, difference, scale in comparisons:
            if not difference <= (tolerance := scale * metadata.reference_tolerance):
                raise UserError(
                    f"{backend.name} does not reproduce the reference outputs of {model.path} "
                    f"at batch size {len(batch)}: {name} is off by {difference:.3g}, and "
                    f"{tolerance:.3g} is allowed. Copy the model again, name another of its "
                    "files, or choose another --backend."
                )


def _count_batch_tiles(spec: InputSpec, frame_count: int) -> int:
    """The batch size that `frame_count` frames of the largest training size produce."""
    if spec.tiling is None:
        return frame_count
    border = get_tile_side(0, spec.tiling.margin)
    tile_count = math.ceil(spec.tiling.largest / ((spec.height - border) * (spec.width - border)))
    return min(get_batch_size(spec), max(2, tile_count * frame_count))


def _compare_outputs(
    outputs: Outputs, row: int, reference: Reference
) -> list[tuple[str, float, float]]:
    """Return each output's name, largest difference and tolerance multiplier."""
    logits, evidence = np.array(reference.logits), outputs.evidence[row]
    if isinstance(reference.evidence, list):
        differences = np.abs(np.subtract(summarize_evidence(evidence), reference.evidence))
    else:  # Format 1 stores no evidence, but each logit lies between its map's mean and maximum.
        differences = np.maximum(evidence.mean((1, 2)) - logits, logits - evidence.max((1, 2)))
    novelty_difference = abs(outputs.novelty[row].item() - reference.novelty)
    return [
        ("a logit", float(np.abs(outputs.logits[row] - logits).max()), 1),
        ("the novelty", novelty_difference, max(1, reference.novelty)),
        ("the evidence", float(differences.max()), 1),
    ]
