"""What follows a published result: preview, archive, drift alarms and the shadow model."""

from collections.abc import Mapping
from functools import partial

from edge_runtime.common.images import Image
from edge_runtime.diagnostics.drift_alarms import DRIFT_ALARM_KINDS
from edge_runtime.inspection.heatmap import Inspection
from edge_runtime.protocol.messages import Disagreement, Finding, Result
from edge_runtime.sources.base import Frame
from edge_runtime.station.camera_channel import CameraChannel, Snapshot
from edge_runtime.station.result_dispatcher import ResultDispatcher
from edge_runtime.station.runtime import CameraRuntime, ProductRuntime
from edge_runtime.station.worker import Worker
from edge_runtime.storage.archive import Archive


class PartMonitor:
    """Runs on the inspection loop's thread, and passes slow work to other threads."""

    def __init__(
        self,
        channels: Mapping[str, CameraChannel],
        dispatcher: ResultDispatcher,
        archive: Archive,
        shadow_worker: Worker,
    ) -> None:
        self._channels, self._dispatcher = channels, dispatcher
        self._archive, self._shadow_worker = archive, shadow_worker
        self._runtime: ProductRuntime | None = None

    def observe_part(
        self,
        result: Result,
        runtime: ProductRuntime,
        frames: Mapping[str, Frame],
        inspections: Mapping[str, Inspection],
    ) -> None:
        self._archive.offer_views(result, {name or None: i for name, i in inspections.items()})
        self._update_drift_alarms(runtime, inspections)
        can_compare = result.verdict != "fault" and not self._shadow_worker.queue_length
        for name, frame in frames.items():
            if frame.image is None:
                continue
            camera, inspection = runtime.cameras[name], inspections[name]
            self._channels[name].inspected_frame = Snapshot(inspection, result, frame.captured)
            if camera.shadow and can_compare:
                arguments = name, camera, frame.image, inspection.finding, result.seq
                self._shadow_worker.submit(partial(self._compare_shadow, *arguments))

    def _update_drift_alarms(
        self, runtime: ProductRuntime, inspections: Mapping[str, Inspection]
    ) -> None:
        """An alarm is raised while any camera has it."""
        if runtime is not self._runtime:
            self._runtime, raised = runtime, runtime.get_drift_alarms()
            for kind in DRIFT_ALARM_KINDS:
                self._dispatcher.set_alarm(kind, kind in raised, "the product or model has changed")
        for name, camera in runtime.cameras.items():
            changes = (
                camera.drift.observe_finding(inspections[name].finding) if camera.drift else ()
            )
            for kind, _, detail in changes:
                is_raised = kind in runtime.get_drift_alarms()
                self._dispatcher.set_alarm(kind, is_raised, f"{name}: {detail}" if name else detail)

    def _compare_shadow(
        self, name: str, camera: CameraRuntime, image: Image, running: Finding, seq: int
    ) -> None:
        assert camera.shadow is not None
        if finding := camera.shadow.find_disagreement(image, camera.state, running):
            self._dispatcher.publish_notice(
                Disagreement,
                seq=seq,
                model=camera.model_digest,
                camera=name or None,
                shadow_model=camera.shadow.model_digest,
                running=running,
                shadow=finding,
            )
