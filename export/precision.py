"""Putting FP16 or INT8 into an ONNX graph. The head always stays in FP32."""

import contextlib
import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

from edge_runtime.common.images import Image
from edge_runtime.model.model_file import EVIDENCE, INPUT

Target = Literal["cpu", "tensorrt"]

SCHEMES: dict[Target, dict[str, Any]] = {
    # Weights of seven bits cannot saturate on a processor without VNNI, so all CPUs agree.
    "cpu": {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True},
    # TensorRT takes only symmetric int8, and no quantised bias or constant.
    "tensorrt": {
        "activation_type": quantization.QuantType.QInt8,
        "op_types_to_quantize": ["Conv", "Gemm", "MatMul"],
        "extra_options": {
            "ActivationSymmetric": True,
            "WeightSymmetric": True,
            "QuantizeBias": False,
            "AddQDQPairToWeight": True,
            "DedicatedQDQPair": True,
            "OpTypesToExcludeOutputQuantization": ["Conv", "Gemm", "MatMul"],
        },
    },
}


def to_fp16(content: bytes) -> onnx.ModelProto:
    graph = onnx.load_from_string(content)
    with _suppress_logging():
        fp16_graph = convert_float_to_float16(
            graph, keep_io_types=True, node_block_list=_find_float_nodes(graph)
        )
    # ONNX Runtime 1.30 adds the same cast once for each float node that reads a tensor.
    nodes = {node.SerializeToString(): node for node in fp16_graph.graph.node}
    fp16_graph.graph.ClearField("node")
    fp16_graph.graph.node.extend(nodes.values())
    OnnxModel(fp16_graph).topological_sort(is_deterministic=True)  # The casts are added at the end.
    converted: onnx.ModelProto = fp16_graph
    return converted


def to_int8(
    content: bytes, tiles: Sequence[Image], target: Target, keep_float: Sequence[str] = ()
) -> onnx.ModelProto:
    """Quantise with the ranges that `tiles` produce, except for the nodes in `keep_float`."""
    graph = onnx.load_from_string(content)
    with tempfile.TemporaryDirectory() as directory, _suppress_logging():
        output = Path(directory, "int8.onnx")
        quantization.quantize_static(
            graph,
            output,
            _TileReader(tiles),
            per_channel=True,
            weight_type=quantization.QuantType.QInt8,
            nodes_to_exclude=[*_find_float_nodes(graph), *keep_float],
            **SCHEMES[target],
        )
        quantised = onnx.load(output)
    used = {node.domain for node in quantised.graph.node}
    imports = [entry for entry in quantised.opset_import if entry.domain in used]
    del quantised.opset_import[:]
    quantised.opset_import.extend(imports)
    return quantised


def rank_by_sensitivity(content: bytes, tiles: Sequence[Image]) -> list[list[str]]:
    """Return the nodes, grouped by convolution, with the most sensitive to INT8 first.

    A tensor has one INT8 step for all its channels. The sensitivity is that step's rounding noise
    against each channel's own variance, which is large where one channel has a far larger range.
    """
    graph = onnx.load_from_string(content)
    float_nodes, groups = set(_find_float_nodes(graph)), list[list[onnx.NodeProto]]()
    for node in graph.graph.node:
        if node.name not in float_nodes and node.op_type == "Conv":
            groups.append([node])
        elif node.name not in float_nodes and groups:
            groups[-1].append(node)
    names = sorted({name for conv, *_ in groups for name in (conv.input[0], conv.output[0])})
    if not names:
        return []
    graph.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    moments: dict[str, list[Any]] = {name: [] for name in names}
    peaks = dict.fromkeys(names, 0.0)
    for tile in tiles:
        for name, maps in zip(names, session.run(names, {INPUT: tile[None]}), strict=True):
            channels = maps.reshape(maps.shape[1], -1)
            moments[name].append([channels.mean(1), np.square(channels).mean(1)])
            peaks[name] = max(peaks[name], float(np.abs(maps).max()))

    def compute_sensitivity(name: str) -> float:
        mean, square = np.mean(moments[name], axis=0)
        noise, variance = (peaks[name] / 127) ** 2 / 12, (square - mean**2).clip(0)
        return float(np.mean(noise / (noise + variance + 1e-30), where=variance > 0))

    groups.sort(
        key=lambda group: (
            -max(compute_sensitivity(group[0].input[0]), compute_sensitivity(group[0].output[0]))
        )
    )
    return [[node.name for node in group] for group in groups]


def _find_float_nodes(graph: onnx.ModelProto) -> list[str]:
    """The nodes before the first convolution, and the head that follows the feature maps."""
    nodes = list(graph.graph.node)
    first = next((index for index, node in enumerate(nodes) if node.op_type == "Conv"), 0)
    after = {next(node for node in nodes if EVIDENCE in node.output).input[0]}
    needed = set(after)
    for node in reversed(nodes):
        if needed.intersection(node.output):
            needed.update(node.input)
    head = [n for n in nodes if not needed.intersection(n.output) or n.name.startswith("/head/")]
    pixels = {INPUT}
    for node in nodes[:first]:
        if pixels.intersection(node.input):
            pixels.update(node.output)
    return [node.name for node in head + [n for n in nodes if pixels.intersection(n.output)]]


class _TileReader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, tiles: Sequence[Image]) -> None:
        self._feeds = ({INPUT: tile[None]} for tile in tiles)

    def get_next(self) -> dict[str, Image] | None:
        return next(self._feeds, None)


@contextlib.contextmanager
def _suppress_logging() -> Iterator[None]:
    """ONNX Runtime's converters log advice for their own developers."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
