"""From frames to findings: the one path that the station, calibration and export all run."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from msgspec import UNSET

from edge_runtime.backends.base import BackendName
from edge_runtime.backends.factory import open_backend
from edge_runtime.camera.correction import CorrectedFrame, Correction
from edge_runtime.common.images import Image, read_image
from edge_runtime.common.log_filter import RepeatFilter
from edge_runtime.common.thread_map import map_in_threads
from edge_runtime.errors import FrameError
from edge_runtime.inspection.defect_rules import RuleEvaluator
from edge_runtime.inspection.heatmap import Inspection, create_fault_inspection
from edge_runtime.inspection.image_quality import History, find_quality_fault, measure_quality
from edge_runtime.inspection.postprocessing import interpret_prediction
from edge_runtime.inspection.rules_file import DefectRules
from edge_runtime.inspection.self_test import decode_reference_tile, run_self_test
from edge_runtime.inspection.tiles import predict_batch
from edge_runtime.inspection.verdicts import Observation
from edge_runtime.model.frame_spec import (
    check_frame_size,
    is_grey,
    read_camera_stamp,
    require_camera_file,
)
from edge_runtime.model.input_spec import to_model_input
from edge_runtime.model.model_file import Model
from edge_runtime.model.variants import load_variant
from edge_runtime.protocol.messages import Finding

log = logging.getLogger(__name__)
log.addFilter(RepeatFilter())


@dataclass(frozen=True)
class CameraState:
    """What differs between the cameras that share one model."""

    correction: Correction | None = None
    rules: DefectRules | None = None
    history: History | None = None


class BatchInspector(Protocol):
    def inspect_batch(
        self, images: Sequence[Image], cameras: Sequence[CameraState]
    ) -> list[Inspection]:
        """Inspect one frame of each camera. Never raises; a bad frame faults only its own entry."""


class _Input(NamedTuple):
    """A frame that has been prepared for the network."""

    frame: CorrectedFrame
    model_input: Image
    brightness: float
    fault_reason: str | None
    rules: RuleEvaluator | None


class Inspector:
    """Runs a model, once the backend has reproduced the model's reference outputs.

    `batch_size` is the number of frames that `inspect_batch` will be given at once.
    """

    def __init__(
        self,
        model: Model,
        backend: BackendName = "auto",
        threads: int = 0,
        correction: Correction | None = None,
        rules: DefectRules | None = None,
        batch_size: int = 1,
    ) -> None:
        self.model, self._batch_size = model, batch_size
        self.camera_digest = None if correction is None else correction.digest
        self._camera = CameraState(correction, rules)
        self._evaluators: dict[tuple[str | None, str | None], RuleEvaluator | None] = {}
        self._get_evaluator(self._camera)
        self.backend = open_backend(model, backend, threads)
        self.run_self_test()
        metadata = model.metadata
        if metadata.frames is UNSET:  # The references of format 1 are training images.
            tiles = (decode_reference_tile(stored, metadata) for stored in metadata.references)
            self._accepts_grey = any(map(is_grey, tiles))
        else:
            self._accepts_grey = metadata.frames.accepts_grey
        measure_quality(np.zeros(metadata.input.shape, np.uint8))  # Fills a cache.

    def run_self_test(self) -> None:
        """Raise UserError unless the backend reproduces the model's reference outputs."""
        run_self_test(self.backend, self.model, self._batch_size)

    def check_camera(self, camera: CameraState) -> None:
        """Raise UserError unless the model can inspect raw frames with `camera`."""
        if camera.correction is None:
            require_camera_file(self.model, None)
        self._get_evaluator(camera)

    def inspect(self, image: Image, history: History | None = None) -> Finding:
        """Inspect a grey or BGR image. Every failure gives `fault`, none an exception.

        Give the frames of a live source one `History`, to detect when it freezes or changes size.
        """
        return self.examine(image, history).finding

    def examine(self, image: Image, history: History | None = None) -> Inspection:
        """Like `inspect`, but with the heatmap and the corrected image that it lies on."""
        return self.inspect_batch([image], [replace(self._camera, history=history)])[0]

    def observe(self, image: Image) -> Observation:
        """Run `inspect` up to `decide_verdict`, so that several thresholds can be tried."""
        return self.examine(image).observation

    def observe_files(self, paths: Iterable[Path]) -> Iterator[Observation]:
        return (inspection.observation for inspection in self.examine_files(paths))

    def inspect_file(self, path: Path | str) -> Finding:
        return self.examine_file(path).finding

    def examine_file(self, path: Path | str) -> Inspection:
        """Like `examine`. A PNG that the camera file has corrected already is taken as it is."""
        return self._run_network([self._prepare_file(path)])[0]

    def examine_files(self, paths: Iterable[Path]) -> Iterator[Inspection]:
        """Like `examine_file` for each, with the next files decoded while the network runs."""
        return (self._run_network([item])[0] for item in map_in_threads(self._prepare_file, paths))

    def inspect_batch(
        self, images: Sequence[Image], cameras: Sequence[CameraState]
    ) -> list[Inspection]:
        """See `BatchInspector`."""
        pairs = enumerate(zip(images, cameras, strict=True))
        return self._run_network([self._prepare_frame(*pair, index) for index, pair in pairs])

    def _get_evaluator(self, camera: CameraState) -> RuleEvaluator | None:
        """Check a camera file and its rules against the model, once for each combination."""
        correction, rules = camera.correction, camera.rules
        key = correction.digest if correction else None, rules.digest if rules else None
        if key not in self._evaluators:
            if correction:
                require_camera_file(self.model, correction)
            metadata = self.model.metadata
            self._evaluators[key] = RuleEvaluator(rules, metadata, correction) if rules else None
        return self._evaluators[key]

    def _prepare_file(self, path: Path | str) -> _Input | Inspection:
        try:
            image = read_image(path)
        except FrameError as error:
            return _report_failure(error, None, 0)
        correction = self._camera.correction
        stamp = correction.stamp if correction else None
        is_corrected = stamp is not None and stamp == read_camera_stamp(path)
        return self._prepare_frame(image, self._camera, 0, is_corrected)

    def _prepare_frame(
        self, image: Image, camera: CameraState, index: int, is_corrected: bool = False
    ) -> _Input | Inspection:
        """Return the network's input, or the fault of a frame that cannot be prepared."""
        metadata, correction, history = self.model.metadata, camera.correction, camera.history
        try:
            if correction and not is_corrected:
                frame = correction.correct_frame(image)
            else:
                frame = CorrectedFrame(image, correction)
            if history:
                history.require_same_size(image)
            model_input = to_model_input(frame.image, metadata.input)
            check_frame_size(frame.image, metadata)
            quality = measure_quality(model_input)
            reason = find_quality_fault(quality, metadata.picture)
            if not reason and not self._accepts_grey and is_grey(frame.image):
                raise FrameError(
                    "pixel_format",
                    "Got a grey frame, but the model was trained on colour images. "
                    "Set the camera to a colour pixel format, or retrain on grey images.",
                )
            if not reason and history and history.repeats(model_input):
                reason = "frozen"
            rules = self._get_evaluator(camera)
            return _Input(frame, model_input, round(quality.brightness, 2), reason, rules)
        except Exception as error:
            return _report_failure(error, image, index)

    def _run_network(self, items: Sequence[_Input | Inspection]) -> list[Inspection]:
        metadata, inspections = self.model.metadata, []
        inputs = [i.model_input for i in items if isinstance(i, _Input) and not i.fault_reason]
        try:
            predictions = iter(predict_batch(self.backend.run, inputs, metadata) if inputs else ())
            for item in items:
                if isinstance(item, Inspection):
                    inspections.append(item)
                    continue
                frame = item.frame
                if item.fault_reason:
                    inspection = create_fault_inspection(item.fault_reason, frame.image)
                else:
                    inspection = interpret_prediction(
                        next(predictions), frame, metadata, item.rules
                    )
                inspection.finding.brightness = item.brightness
                inspection.finding.pose = frame.get_frame_pose()
                stamp = frame.correction.stamp if frame.correction else None
                inspections.append(inspection._replace(camera_stamp=stamp))
        except Exception as error:
            return [
                item
                if isinstance(item, Inspection)
                else _report_failure(error, item.frame.image, i)
                for i, item in enumerate(items)
            ]
        return inspections


def _report_failure(error: Exception, image: Image | None, camera_index: int) -> Inspection:
    subject = {"subject": f"camera {camera_index}"}
    if isinstance(error, FrameError):
        log.warning("%s", error, extra=subject)
        return create_fault_inspection(error.reason, image)
    log.error("Inspection failed: %s", error, extra=subject)
    return create_fault_inspection("error", image)


def open_inspector(
    path: Path | str,
    backend: BackendName = "auto",
    threads: int = 0,
    correction: Correction | None = None,
    rules: DefectRules | None = None,
) -> Inspector:
    """Open a model file, or the variant in a model directory that is fastest on the backend."""
    inspector = Inspector(load_variant(path, backend), backend, threads, correction, rules)
    log.info("Running %s with %s.", inspector.model.path, inspector.backend.name)
    return inspector
