"""A tiny model and its images, for tests that need a real model file but no training."""

from pathlib import Path

import cv2
import msgspec
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edge_runtime.model.frame_spec import UNRESTRICTED
from edge_runtime.model.input_spec import InputSpec
from edge_runtime.model.model_file import ClassInfo, Metadata, Reference, serialize_with_metadata

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
TIMEOUT_S = 90
"""How long a test waits for something that should come at once. Only a failure takes it."""

SIDE = 16
CLASSES = [ClassInfo("good", 1), ClassInfo("rust", 2), ClassInfo("stain", 3)]
BGR = {"good": (30, 200, 30), "rust": (30, 30, 200), "stain": (200, 30, 30)}
GAIN = 1 / 16
NOVELTY_GAIN = 0.32


def draw_part(label: str, height: int = 48, width: int = 64) -> np.ndarray:
    """A BGR image that the tiny model takes for `label`."""
    slope = np.linspace(0, 40, width)[None, :, None]
    return (np.full((height, width, 3), BGR[label]) + slope).astype(np.uint8)


def add_sensor_noise(light: np.ndarray, seed: int = 0, noise: float = 2) -> np.ndarray:
    """What a sensor with this much noise makes of the light."""
    noise_values = np.random.default_rng(seed).normal(0, noise, light.shape)
    return np.clip(light + noise_values, 0, 255).round().astype(np.uint8)


def draw_surface(
    seed: int, brightness: float = 120, height: int = 96, width: int = 96
) -> np.ndarray:
    """The light from a grey surface with detail at every scale, as a real one has."""
    random = np.random.default_rng(seed)
    layers = [random.normal(size=(height // step, width // step)) for step in (2, 4, 8, 16)]
    texture = sum(
        cv2.resize(layer, (width, height), interpolation=cv2.INTER_CUBIC) for layer in layers
    )
    return brightness * (1 + 0.08 * texture)


def compute_expected_logits(tiles: np.ndarray) -> np.ndarray:
    """What the tiny model computes: the mean green, red and blue of RGB tiles."""
    return tiles.mean(axis=(1, 2))[:, [1, 0, 2]] * GAIN


def compute_expected_novelty(tiles: np.ndarray) -> np.ndarray:
    """The tiny model's novelty is its lowest logit: about 1 for a part, and more for a pale one."""
    return compute_expected_logits(tiles).min(axis=1) * NOVELTY_GAIN


def build_tiny_graph(gain: float = GAIN, novelty_gain: float = NOVELTY_GAIN) -> onnx.ModelProto:
    weights = (np.eye(3)[[1, 0, 2]] * gain).astype(np.float32).reshape(3, 3, 1, 1)
    graph = helper.make_graph(
        [
            helper.make_node("Cast", ["tiles"], ["pixels"], to=TensorProto.FLOAT),
            helper.make_node("Transpose", ["pixels"], ["planes"], perm=[0, 3, 1, 2]),
            helper.make_node("Conv", ["planes", "weights"], ["evidence"]),
            helper.make_node("ReduceMean", ["evidence"], ["logits"], axes=[2, 3], keepdims=0),
            helper.make_node("ReduceMin", ["logits"], ["lowest"], axes=[1], keepdims=0),
            helper.make_node("Mul", ["lowest", "scale"], ["novelty"]),
        ],
        "tiny",
        [helper.make_tensor_value_info("tiles", TensorProto.UINT8, ["N", SIDE, SIDE, 3])],
        [
            helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["N", 3]),
            helper.make_tensor_value_info("evidence", TensorProto.FLOAT, ["N", 3, SIDE, SIDE]),
            helper.make_tensor_value_info("novelty", TensorProto.FLOAT, ["N"]),
        ],
        [
            numpy_helper.from_array(weights, "weights"),
            numpy_helper.from_array(np.array([novelty_gain], np.float32), "scale"),
        ],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def build_tiny_metadata(**changes) -> Metadata:
    tiles = np.stack([draw_part(label, SIDE, SIDE)[..., ::-1] for label in BGR])
    references = [
        Reference(cv2.imencode(".png", tile)[1].tobytes(), logits.tolist(), float(novelty))
        for tile, logits, novelty in zip(
            tiles, compute_expected_logits(tiles), compute_expected_novelty(tiles), strict=True
        )
    ]
    metadata = Metadata(
        format=2,
        classes=CLASSES,
        good="good",
        input=InputSpec(SIDE, SIDE, 3),
        frames=UNRESTRICTED,
        references=references,
    )
    return msgspec.structs.replace(metadata, **changes)


def write_model(path: Path, graph: onnx.ModelProto | None = None, **changes) -> Path:
    """Write the tiny model, with `changes` to its metadata."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(
        serialize_with_metadata(graph or build_tiny_graph(), build_tiny_metadata(**changes))
    )
    return path
