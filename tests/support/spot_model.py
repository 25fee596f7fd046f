"""A tiled model whose evidence marks dark spots as `pore` and bright ones as `chip`."""

import cv2
import numpy as np
import onnx.parser

from edge_runtime.model.frame_spec import UNRESTRICTED
from edge_runtime.model.input_spec import InputSpec, Tiling
from edge_runtime.model.model_file import ClassInfo, Metadata, Reference, Thresholds, create_model

# A cell's evidence rises with the number of its pixels whose 3×3 neighbourhood lies in the class's
# range of grey levels. Novelty is 1 if a tile has a pure white pixel.
GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
spots (uint8[N, 73, 73, 1] tiles)
=> (float[N, 3] logits, float[N, 3, 16, 16] evidence, float[N] novelty)
<int64[2] first = {4, 4}, int64[2] last = {-5, -5}, int64[2] axes = {2, 3},
 float[1, 3, 1, 1] low = {999, 70, 215}, float[1, 3, 1, 1] high = {999, 135, 250},
 float[1, 3, 1, 1] gain = {0, 60, 60}, float[1, 3, 1, 1] bias = {0, -8, -8}, float white = {254}>
{
    pixels = Cast<to = 1>(tiles)
    planes = Transpose<perm = [0, 3, 1, 2]>(pixels)
    brightest = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(planes)
    negated = Neg(planes)
    negated_darkest = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(negated)
    darkest = Neg(negated_darkest)
    above = Greater(darkest, low)
    below = Less(brightest, high)
    in_range = And(above, below)
    flags = Cast<to = 1>(in_range)
    core = Slice(flags, first, last, axes)
    fractions = AveragePool<kernel_shape = [4, 4], strides = [4, 4]>(core)
    scaled = Mul(fractions, gain)
    evidence = Add(scaled, bias)
    logits = ReduceMax<axes = [2, 3], keepdims = 0>(evidence)
    is_white = Greater(planes, white)
    white_flags = Cast<to = 1>(is_white)
    novelty = ReduceMax<axes = [1, 2, 3], keepdims = 0>(white_flags)
}
"""


def create_spot_model(
    has_outlines=False, names=("good", "pore", "chip"), pass_at=0.9, offsets=(0, 0, 0)
):
    tiling = Tiling(
        scale=1, patch=4, margin=4, strongest=1, offsets=offsets, has_outlines=has_outlines
    )
    spec = InputSpec(73, 73, 1, tiling=tiling)
    black = cv2.imencode(".png", np.zeros(spec.shape, np.uint8))[1].tobytes()
    metadata = Metadata(
        classes=[ClassInfo(name, code) for code, name in enumerate(names, 1)],
        good="good",
        input=spec,
        frames=UNRESTRICTED,
        thresholds=Thresholds(pass_at, 0.5, 0.5),
        references=[Reference(black, [0, -8, -8], 0)],
    )
    return create_model(onnx.parser.parse_model(GRAPH), metadata, "spots.onnx")
