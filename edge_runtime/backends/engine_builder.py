"""Building a TensorRT engine with NVIDIA's Polygraphy, in a process of its own.

Usage: python -m edge_runtime.backends.engine_builder ENGINE BATCH HEIGHT WIDTH CHANNELS < MODEL
"""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from edge_runtime.errors import UserError
from edge_runtime.model.model_file import INPUT

MIN_VERSION = "10.3"
WORKSPACE_BYTES = 2**30
"""TensorRT's default is all of the GPU's memory, which on a Jetson is the station's too."""


def import_tensorrt() -> Any:
    """Return the TensorRT module, or say how to install a supported one."""
    try:
        from polygraphy import config, mod
        from polygraphy.logger import G_LOGGER
        from polygraphy.mod.trt_importer import lazy_import_trt

        # By default Polygraphy logs on stdout, which is for results.
        G_LOGGER.use_python_logging_system = True
        G_LOGGER.colors = False
        G_LOGGER.module_severity = G_LOGGER.WARNING
        tensorrt = lazy_import_trt()
        if not tensorrt.is_installed():
            raise ModuleNotFoundError("No module named 'tensorrt'")
        version: str = tensorrt.__version__
    except Exception as error:
        raise UserError(
            f'TensorRT cannot be loaded ({error}). Run pip install ".[tensorrt]" on a PC. On a '
            'Jetson, run pip install ".[jetson]" in a venv made with --system-site-packages.'
        ) from error
    if not config.USE_TENSORRT_RTX and mod.version(version) < mod.version(MIN_VERSION):
        raise UserError(
            f"TensorRT {version} is too old. Install {MIN_VERSION} or later, as in JetPack 6.1."
        )
    return tensorrt


def serialize_engine(content: bytes, max_shape: tuple[int, ...]) -> bytes:
    """Build the ONNX graph `content` for batches of one tile up to `max_shape`."""
    tensorrt = import_tensorrt()
    from polygraphy.backend import trt

    # Strong typing takes the precision from the graph, the only way that TensorRT 11 has.
    network = trt.network_from_onnx_bytes(content, strongly_typed=True)
    config = trt.CreateConfig(
        profiles=[trt.Profile().add(INPUT, (1, *max_shape[1:]), max_shape, max_shape)],
        memory_pool_limits={tensorrt.MemoryPoolType.WORKSPACE: WORKSPACE_BYTES},
    )
    return bytes(trt.engine_bytes_from_network(network, config))


def main() -> None:
    from polygraphy.exception import PolygraphyException

    with suppress(OSError):  # If memory runs out, Linux is to kill this process, not the station.
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        engine = serialize_engine(sys.stdin.buffer.read(), tuple(map(int, sys.argv[2:])))
    except (PolygraphyException, UserError) as error:
        sys.exit(str(error))
    Path(sys.argv[1]).write_bytes(engine)


if __name__ == "__main__":
    main()
