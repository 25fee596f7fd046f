"""The model file: an ONNX graph whose metadata holds all that a station needs to know."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from edge_runtime.common.files import compute_digest, decode_versioned, read_limited
from edge_runtime.errors import UserError
from edge_runtime.inspection.image_quality import QualityLimits
from edge_runtime.model.frame_spec import FrameSpec
from edge_runtime.model.input_spec import InputSpec

if TYPE_CHECKING:
    import onnx

FORMAT = 2
"""Format 2 adds `frames`. A model without it is still written as format 1."""
MAX_FILE_BYTES = 2**31
METADATA_KEY = "edge_inspect"
METADATA_FIELD = 14
"""The number of `metadata_props` in ONNX's ModelProto."""
MAIN_FILE = "model.onnx"
FP16_FILE = "model.fp16.onnx"
INT8_FILE = "model.int8.onnx"
INT8_TRT_FILE = "model.int8-trt.onnx"
FAST_FILE = "model.fast.onnx"
INPUT = "tiles"
LOGITS = "logits"
EVIDENCE = "evidence"
NOVELTY = "novelty"
OUTPUTS = [LOGITS, NOVELTY, EVIDENCE]

Probability = Annotated[float, msgspec.Meta(ge=0, le=1)]


class ClassInfo(msgspec.Struct, frozen=True):
    name: str
    code: Annotated[int, msgspec.Meta(ge=1, le=65535)]
    """What the PLC sees. Zero is reserved for "no class"."""
    grade: float | None = None
    """The class's position on the scale of an ordinal model."""


class Thresholds(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass_at: Probability = 0.9
    """A part passes only if the good class is the likeliest, with more than this probability."""
    reject_at: Probability = 0.5
    """The probability of "not good" that rejects; without a good class, of the likeliest class."""
    novelty_limit: Annotated[float, msgspec.Meta(ge=0)] | None = None
    """An image with more novelty than this gives `review`, however confident its class."""


class Reference(msgspec.Struct, frozen=True):
    png: bytes
    logits: list[float]
    novelty: float
    evidence: list[float] | msgspec.UnsetType = msgspec.UNSET
    """See `summarize_evidence`."""


# Unknown and missing fields are refused, so that no check is silently skipped. Defaults apply only
# in code; a field that older files lack must default to UNSET.
class Metadata(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format: int = 1
    classes: Annotated[list[ClassInfo], msgspec.Meta(min_length=2)]
    good: str | None
    input: InputSpec
    frames: FrameSpec | msgspec.UnsetType = msgspec.UNSET
    temperature: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    """Probabilities are softmax(logits / temperature)."""
    thresholds: Thresholds = Thresholds()
    picture: QualityLimits | None = None
    calibration: dict[str, Any] | None = None
    """The record of how the thresholds were chosen. A station ignores it."""
    references: list[Reference] = []
    reference_tolerance: float = 0.1
    """The self-test's tolerance: absolute, but relative for a novelty above 1."""
    parent: str | None = None
    """For a variant, the digest of the model.onnx that it was made from."""

    def __post_init__(self) -> None:
        if len(set(self.names)) < len(self.names):
            raise ValueError(f"a class name appears twice in {self.names}")
        if self.good is not None and self.good not in self.names:
            raise ValueError(f"the good class {self.good!r} is not among {self.names}")
        if self.format > 1 and self.frames is msgspec.UNSET:
            raise ValueError("missing field `frames`")
        if self.input.tiling and self.good is None:
            raise ValueError("a patch model needs a good class")

    @property
    def names(self) -> list[str]:
        return [info.name for info in self.classes]

    @property
    def measures_defects(self) -> bool:
        """Whether `evidence` and `novelty` are local enough to size defects and tolerate them."""
        return self.input.tiling is not None and self.input.tiling.offsets is not msgspec.UNSET

    @property
    def good_index(self) -> int | None:
        return None if self.good is None else self.names.index(self.good)


@dataclass(frozen=True)
class Model:
    path: Path
    content: bytes
    metadata: Metadata
    digest: str


def load_model(path: Path | str) -> Model:
    """Open a model directory, or one ONNX file from it."""
    path = Path(path)
    if path.is_dir():
        path /= MAIN_FILE
    if not path.is_file():
        raise UserError(f"No model at {path}. Run `trainer fit`, or name a model directory.")
    content = read_limited(path, MAX_FILE_BYTES)
    try:
        entries = (
            dict(_parse_fields(data)) for n, data in _parse_fields(content) if n == METADATA_FIELD
        )
        text = {entry.get(1): entry.get(2, b"") for entry in entries}[METADATA_KEY.encode()]
        metadata = decode_versioned(text, Metadata, FORMAT, f"{path} has model")
        _require_fields(msgspec.json.decode(text), msgspec.to_builtins(metadata))
    except (DecodeError, KeyError, TypeError, UnicodeError, msgspec.DecodeError) as error:
        raise UserError(
            f"{path} is corrupt or was not written by `trainer fit` ({error}). Copy it again."
        ) from error
    return Model(path, content, metadata, compute_digest(content))


def _require_fields(stored: Any, decoded: Any) -> None:
    """Raise ValidationError where decoding filled in a default that `stored` does not contain."""
    if isinstance(decoded, dict):
        for name, value in decoded.items():
            if name not in stored:
                raise msgspec.ValidationError(f"missing field `{name}`")
            _require_fields(stored[name], value)
    elif isinstance(decoded, list | tuple):
        if len(stored) != len(decoded):
            raise msgspec.ValidationError(f"expected {len(decoded)} values in {stored}")
        for pair in zip(stored, decoded, strict=True):
            _require_fields(*pair)


def _parse_fields(message: bytes) -> list[tuple[int, Any]]:
    """A protobuf message's fields by number. Importing onnx would double a station's start."""
    fields: Any = UnknownFieldSet(Empty.FromString(message))
    return [(field.field_number, field.data) for field in fields]


def create_model(graph: onnx.ModelProto, metadata: Metadata, path: Path) -> Model:
    """Set a graph's metadata and return the model that `path` would hold. Nothing is written."""
    content = serialize_with_metadata(graph, metadata)
    return Model(path, content, _set_format(metadata), compute_digest(content))


def _set_format(metadata: Metadata) -> Metadata:
    version = 1 if metadata.frames is msgspec.UNSET else FORMAT
    return msgspec.structs.replace(metadata, format=version)


def serialize_with_metadata(graph: onnx.ModelProto, metadata: Metadata) -> bytes:
    """Set a graph's metadata and return the content of its model file."""
    graph.ClearField("metadata_props")
    text = msgspec.json.encode(_set_format(metadata)).decode()
    graph.metadata_props.add(key=METADATA_KEY, value=text)
    content: bytes = graph.SerializeToString()
    return content


def compute_graph_digest(content: bytes) -> str:
    """Identify a model file's network, whatever its thresholds and other metadata."""
    import onnx

    graph = onnx.load_from_string(content)
    graph.ClearField("metadata_props")
    return compute_digest(graph.SerializeToString(deterministic=True))
