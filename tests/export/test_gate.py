from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch
from torch import nn

from edge_runtime import UserError
from edge_runtime.inspection.self_test import decode_reference_tile
from edge_runtime.inspection.verdicts import create_fault, decide_from_logits
from edge_runtime.model.input_spec import InputSpec
from edge_runtime.model.model_file import ClassInfo, Metadata
from export import variants
from export.gate import Gate, find_failures
from export.graph import export_network, verify_agreement

METADATA = Metadata(
    classes=[ClassInfo(name, code) for code, name in enumerate(["good", "rust", "dent"], 1)],
    good="good",
    input=InputSpec(8, 8, 1),
)
GOOD, RUST, DENT = (decide_from_logits(row.tolist(), 0, METADATA) for row in 9 * np.eye(3))
MAYBE_RUST, MAYBE_DENT = (decide_from_logits(row.tolist(), 0, METADATA) for row in np.eye(3)[1:])


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ([RUST] * 1000, [RUST] * 995 + [DENT] * 5, None),
        ([RUST] * 1000, [RUST] * 994 + [DENT] * 6, "6 of 1000 confident"),
        ([RUST] * 1000, [RUST] * 999 + [GOOD], "passes 1 of"),
        ([RUST] * 990 + [DENT] * 10, [RUST] * 991 + [DENT] * 9, "loses 1 of 10 dent"),
        ([MAYBE_RUST] * 100, [MAYBE_RUST] * 90 + [MAYBE_DENT] * 10, "10 of all 100"),
        ([RUST] * 100, [RUST] * 99 + [create_fault("blurred")], None),
        ([RUST] * 100, [RUST] * 40 + [create_fault("blurred")] * 60, "60 of all 100"),
    ],
)
def test_find_failures_applies_each_limit(before, after, expected):
    failures = find_failures(before, after)
    assert [expected in text for text in failures] == ([True] if expected else [])


@pytest.mark.parametrize("logits", [[1, 0, 0], [0, 0.1, 0], [0, 9, 0], [np.nan] * 3])
def test_any_change_to_pass_fails_the_gate_unless_the_part_is_known_good(logits):
    before, after = [GOOD] * 999 + [decide_from_logits(logits, 0, METADATA)], [GOOD] * 1000
    assert "it passes 1 of the parts that FP32 does not pass" in find_failures(before, after)
    assert not any("passes" in text for text in find_failures(before, after, [True] * 1000))


class QuantizationSensitiveNetwork(nn.Module):
    """Separates classes by brightness, beside a channel that is a thousand times larger."""

    def __init__(self, channel_gain):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Conv2d(2 if n else 1, 2, 1, bias=False) for n in range(6)))
        self.head = nn.Conv2d(2, 3, 1)
        with torch.no_grad():
            for layer in self.layers[2:]:
                layer.weight[..., 0, 0] = torch.eye(2)
            self.layers[0].weight[..., 0, 0] = torch.tensor([[1.0], [channel_gain]])
            self.layers[1].weight[..., 0, 0] = torch.tensor([[1.0, 0], [1, 0]])
            self.head.weight[..., 0, 0] = torch.tensor([[-40.0, 0], [0, 0], [40, 0]])
            self.head.bias[:] = torch.tensor([14.0, 0, -26])

    def forward(self, tiles):
        evidence = self.head(self.layers(tiles.float().permute(0, 3, 1, 2) / 255))
        return evidence.mean((2, 3)), evidence, evidence.amax((1, 2, 3)) * 0


TILES = list(
    (np.tile([50, 128, 205], 40)[:, None] + np.random.default_rng(0).integers(-9, 9, (120, 64)))
    .reshape(-1, 8, 8, 1)
    .astype(np.uint8)
)


def create_gate(channel_gain):
    model = export_network(
        QuantizationSensitiveNetwork(channel_gain), METADATA, TILES[:3], Path("model.onnx")
    )
    return Gate(model, TILES[30:], METADATA.names * 30, lambda variant: variant)


def test_model_files_contain_no_training_image():
    gate = create_gate(1)
    for model in (gate.baseline.model, variants.fp16_variant(gate).model):
        for reference, example in zip(model.metadata.references, TILES[:3], strict=True):
            tile = decode_reference_tile(reference, model.metadata)
            assert abs(np.corrcoef(tile.ravel(), example.ravel())[0, 1]) < 0.4
            assert tile.mean() == pytest.approx(example.mean(), abs=1)


def test_insensitive_model_is_fully_quantized():
    outcome = variants.int8_variant(create_gate(1), TILES[:30], "tensorrt")
    assert (outcome.objections, outcome.note, outcome.accuracy) == ([], "", 1)


def test_sensitive_model_keeps_float_layers_or_fails(monkeypatch):
    mixed = variants.int8_variant(create_gate(1000), TILES[:30], "tensorrt")
    assert (mixed.objections, mixed.note) == ([], "3 of 6 convolutions in float")
    nodes = onnx.load_from_string(mixed.model.content).graph.node
    assert any(node.op_type == "QuantizeLinear" for node in nodes)
    monkeypatch.setattr(variants, "FLOAT_FRACTIONS", ())
    failed = variants.int8_variant(create_gate(1000), TILES[:30], "tensorrt")
    assert "it passes 60 of the parts that FP32 does not pass" in failed.objections


def test_export_that_differs_from_its_network_is_rejected(tmp_path):
    network = QuantizationSensitiveNetwork(1)
    model = export_network(network, METADATA, TILES[:3], Path("model.onnx"))
    cv2.imwrite(str(tmp_path / "a.png"), TILES[1])
    assert verify_agreement(network, model, TILES[1:2], [tmp_path / "a.png"]) < 1e-5
    network.head.bias.data[0] += 3
    with pytest.raises(UserError, match="differs from the trained network"):
        verify_agreement(network, model, TILES[1:2], [tmp_path / "a.png"])
