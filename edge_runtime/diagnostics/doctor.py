"""Checks everything that a station needs on this device."""

from __future__ import annotations

import platform
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec

from edge_runtime.backends.base import BackendName
from edge_runtime.backends.factory import resolve_backend
from edge_runtime.errors import UserError, explain_import_error

# Each check imports what it needs, so that a missing library is a finding and not a crash.
if TYPE_CHECKING:
    from edge_runtime.camera.correction import Correction
    from edge_runtime.common.images import Image
    from edge_runtime.inspection.inspector import Inspector
    from edge_runtime.model.model_file import Model

TIMED_FRAME_COUNT = 50


class Check(msgspec.Struct):
    name: str
    verdict: Literal["ok", "fail", "skip"]
    detail: str
    """The result and, after a failure, the remedy."""


class _Skip(Exception):
    """A check does not apply, or lacks what an earlier one should have provided."""


class Doctor:
    def __init__(
        self,
        model: Path,
        backend: BackendName,
        camera: str | None,
        camera_file: Path | None,
        publish: str,
        control: str,
        fps: float | None,
    ) -> None:
        self._model_path = model
        self._requested_backend = backend
        self._camera = camera
        self._camera_file = camera_file
        self._correction: Correction | None = None
        self._addresses = {"publish": publish, "control": control}
        self._fps = fps
        self._backend: BackendName | None = None
        self._model: Model | None = None
        self._image: Image | None = None
        self._inspector: Inspector | None = None
        self._has_engine_failed = False

    def run_checks(self, bridge_checks: Sequence[Callable[[], str]] = ()) -> Iterator[Check]:
        steps: dict[str, Callable[[], str]] = {
            "versions": self._check_versions,
            "backend": self._check_backend,
            "genicam": self._list_genicam_cameras,
            "camera": self._check_camera,
            "ports": self._check_ports,
            "model": self._check_model,
            "engine": self._check_engine,
            "references": self._check_references,
            "timing": self._check_timing,
        }
        for name, step in [*steps.items(), *(("bridge", check) for check in bridge_checks)]:
            try:
                yield Check(name, "ok", step())
            except _Skip as reason:
                yield Check(name, "skip", str(reason))
            except ImportError as error:
                yield Check(name, "fail", explain_import_error(error, "cpu"))
            except UserError as error:
                yield Check(name, "fail", str(error))
            except OSError as error:
                yield Check(name, "fail", f"{error}. Check the path, its owner and the free space.")

    def _check_versions(self) -> str:
        import cv2
        import numpy
        import zmq

        gstreamer = "with" if cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER) else "without"
        return (
            f"edge-inspect {version('edge-inspect')}, Python {platform.python_version()} on "
            f"{platform.machine()}, NumPy {numpy.__version__}, OpenCV {cv2.__version__} "
            f"{gstreamer} GStreamer, ZeroMQ {zmq.zmq_version()}"
        )

    def _check_backend(self) -> str:
        backend = resolve_backend(self._requested_backend)
        if backend == "tensorrt":
            from edge_runtime.backends.tensorrt import describe_tensorrt

            detail = describe_tensorrt()
        else:
            from edge_runtime.backends.onnx_runtime import describe_onnx_runtime

            detail = describe_onnx_runtime(cuda=backend == "cuda")
        self._backend = backend
        return detail

    def _list_genicam_cameras(self) -> str:
        from edge_runtime.sources.genicam.discovery import list_cameras

        try:
            cameras = list_cameras()
        except UserError as error:
            raise _Skip(f"{error}.") from error
        if not cameras:
            raise _Skip("No GigE Vision or USB3 Vision camera was found.")
        return ", ".join(map(str, cameras))

    def _check_camera(self) -> str:
        if self._camera is None:
            raise _Skip("Name one to try it, as in --camera 0.")
        from edge_runtime.camera.controls import NO_CONTROLS
        from edge_runtime.camera.correction import load_correction, require_match
        from edge_runtime.sources import open_camera

        correction = load_correction(self._camera_file) if self._camera_file else None
        controls = correction.camera.controls if correction else NO_CONTROLS
        frames = open_camera(self._camera, controls=controls.bypass_hardware_trigger())
        with closing(frames):
            frame = next(filter(None, frames))
        if frame.image is None:
            raise UserError(
                f"{frame.source} gave the fault {frame.fault}. Check the cable, and that the "
                "camera's packet size fits the network's MTU."
            )
        if correction:
            require_match(frame.image, correction.camera)
        self._image, self._correction = frame.image, correction
        return f"{frame.source} delivers {frame.image.dtype} with {frame.controls}"

    def _check_ports(self) -> str:
        import zmq

        from edge_runtime.protocol.sockets import bind

        with zmq.Context() as context, context.socket(zmq.PUB) as socket:
            for option, address in self._addresses.items():
                bind(socket, address, option)
        return f"{' and '.join(self._addresses.values())} are free"

    def _check_model(self) -> str:
        from edge_runtime.model.variants import load_variant

        self._model = load_variant(self._model_path, self._backend or "cpu")
        return f"{self._model.path} ({self._model.digest}): {', '.join(self._model.metadata.names)}"

    def _check_engine(self) -> str:
        model, backend = self._require_model_and_backend()
        if backend != "tensorrt":
            raise _Skip("Only TensorRT needs one.")
        from edge_runtime.backends.tensorrt import build_engine

        self._has_engine_failed = True
        path = build_engine(model)
        self._has_engine_failed = False
        return str(path)

    def _check_references(self) -> str:
        model, backend = self._require_model_and_backend()
        if self._has_engine_failed:
            raise _Skip("Fix the engine first.")
        from edge_runtime.inspection.inspector import Inspector

        self._inspector = Inspector(model, backend, correction=self._correction)
        return f"{len(model.metadata.references)} tiles give the recorded outputs"

    def _check_timing(self) -> str:
        if self._inspector is None:
            raise _Skip("Fix the failures above first.")
        from edge_runtime.inspection.self_test import decode_reference_tile

        metadata = self._inspector.model.metadata
        tiles = decode_reference_tile(metadata.references[0], metadata)[None]
        subject = "a reference tile" if self._image is None else "the camera's frame"
        times_ms = []
        for _ in range(TIMED_FRAME_COUNT):
            start_time = time.perf_counter()
            if self._image is None:
                self._inspector.backend.run(tiles)
            elif (finding := self._inspector.inspect(self._image)).label is None:
                raise UserError(
                    f"The network did not inspect {subject}: fault, {finding.reason}. "
                    "Check the lens cap, the light, the focus and the camera's pixel format."
                )
            times_ms.append(1000 * (time.perf_counter() - start_time))
        median = statistics.median(times_ms)
        detail = f"median {median:.2f} ms, max {max(times_ms):.2f} ms, on {subject}"
        if self._fps and median > 1000 / self._fps:
            raise UserError(
                f"{detail}: too slow for --fps {self._fps:g}. Make faster variants with "
                "`trainer export --fast`, or raise a Jetson's power mode with nvpmodel."
            )
        return detail

    def _require_model_and_backend(self) -> tuple[Model, BackendName]:
        if self._model is None or self._backend is None:
            raise _Skip("Fix the backend and the model first.")
        return self._model, self._backend
