"""Turning a PyTorch network into a model file, and verifying that the two agree."""

import io
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

from edge_runtime.backends.base import Outputs
from edge_runtime.common.images import Image
from edge_runtime.errors import UserError
from edge_runtime.inspection.inspector import Inspector
from edge_runtime.inspection.tiles import predict
from edge_runtime.inspection.verdicts import compute_probabilities
from edge_runtime.model.model_file import EVIDENCE, INPUT, LOGITS, NOVELTY, Metadata, Model
from export.reference_outputs import OPSET, embed_references, synthesize_tiles

MAX_PROBABILITY_DIFFERENCE = 1e-3
"""The max_difference difference in a probability between PyTorch and the exported file."""


def export_network(
    network: nn.Module, metadata: Metadata, references: Sequence[Image], path: Path
) -> Model:
    """`network` maps uint8 tiles to logits, evidence and novelty. Nothing is written.

    `references` are example tiles. The file contains noise of their brightness, not their pixels.
    """
    buffer, tiles = io.BytesIO(), synthesize_tiles(references)
    try:
        with warnings.catch_warnings():
            # The tracing exporter is deprecated, but writes opset 17 with no conversion.
            warnings.simplefilter("ignore")
            torch.onnx.export(
                network.eval(),
                (torch.from_numpy(tiles),),
                buffer,  # type: ignore[arg-type]
                dynamo=False,
                opset_version=OPSET,
                input_names=[INPUT],
                output_names=[LOGITS, EVIDENCE, NOVELTY],
                dynamic_axes={name: {0: "batch"} for name in (INPUT, LOGITS, EVIDENCE, NOVELTY)},
            )
    except RuntimeError as error:
        raise UserError(
            f"This network cannot be written as ONNX ({str(error)[:200]}). Try another --backbone."
        ) from error
    return embed_references(onnx.load_from_string(buffer.getvalue()), metadata, tiles, path)


@torch.no_grad()
def verify_agreement(
    network: nn.Module, model: Model, model_inputs: Iterable[Image], paths: Sequence[Path]
) -> float:
    """Compare PyTorch on the cached `model_inputs` with the station's code on the files at `paths`.

    Returns the max_difference difference in a probability.
    """

    def run_network(tiles: Image) -> Outputs:
        logits, evidence, novelty = (output.numpy() for output in network(torch.tensor(tiles)))
        return Outputs(logits, novelty, evidence)

    inspector, max_difference = Inspector(model, "cpu"), 0.0
    findings = [inspection.finding for inspection in inspector.examine_files(paths)]
    for model_input, path, finding in zip(model_inputs, paths, findings, strict=True):
        if finding.label is None and finding.reason not in ("bad_output", "error", "unreadable"):
            continue  # The image faults before the network runs.
        logits = predict(run_network, model_input, model.metadata).logits
        expected = np.array(compute_probabilities(logits, model.metadata.temperature))
        actual = list(finding.probabilities.values()) if finding.probabilities else np.nan
        difference = float(np.abs(expected - actual).max())
        if not difference <= MAX_PROBABILITY_DIFFERENCE:
            raise UserError(
                f"The exported model differs from the trained network on {path}, by "
                f"{difference:.3g} in a probability, so it was not written. If the file has "
                "not changed since training began, try another --backbone."
            )
        max_difference = max(max_difference, difference)
    return max_difference
