"""The loaded model, camera file and rules of each camera of a product, and inspecting with them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from edge_runtime.camera.controls import NO_CONTROLS, Controls
from edge_runtime.common.images import Image
from edge_runtime.diagnostics.drift_alarms import DriftAlarms
from edge_runtime.errors import FrameError
from edge_runtime.inspection.heatmap import Inspection
from edge_runtime.inspection.image_quality import History
from edge_runtime.inspection.inspector import CameraState, Inspector
from edge_runtime.inspection.verdicts import create_fault
from edge_runtime.protocol.messages import AlarmKind, Finding
from edge_runtime.station.shadow import Shadow


@dataclass(frozen=True)
class CameraRuntime:
    state: CameraState
    configured: str = ""
    """Identifies the configured model, by path and content. Deploys apply only on top of it."""
    inspector: Inspector | None = None
    drift: DriftAlarms | None = None
    shadow: Shadow | None = None

    @property
    def model_digest(self) -> str | None:
        return self.inspector.model.digest if self.inspector else None

    @property
    def controls(self) -> Controls:
        return self.state.correction.camera.controls if self.state.correction else NO_CONTROLS

    @cached_property
    def digests(self) -> dict[str, str | None]:
        """The fields of a result that identify what produced it."""
        correction, rules = self.state.correction, self.state.rules
        return {
            "model": self.model_digest,
            "camera_file": correction.digest if correction else None,
            "rules": rules.digest if rules else None,
        }


@dataclass(frozen=True)
class ProductRuntime:
    """Immutable. The loop takes one for each part, so a change falls between two parts."""

    product: str | None
    cameras: Mapping[str, CameraRuntime]
    """By camera name, which is empty on a station without named cameras."""

    @property
    def first_camera(self) -> CameraRuntime:
        return next(iter(self.cameras.values()))

    def get_drift_alarms(self) -> set[AlarmKind]:
        return {kind for c in self.cameras.values() if c.drift for kind in c.drift.raised}

    def replace_cameras(self, cameras: Mapping[str, CameraRuntime]) -> "ProductRuntime":
        return replace(self, cameras={**self.cameras, **cameras})

    def inspect_images(
        self, images: Mapping[str, Image], histories: Mapping[str, History | None]
    ) -> dict[str, Inspection]:
        """Inspect each camera's image. Cameras that share a model run as one batch."""
        batches: dict[Inspector | None, list[str]] = {}
        for name in images:
            batches.setdefault(self.cameras[name].inspector, []).append(name)
        inspections: dict[str, Inspection] = {}
        for inspector, names in batches.items():
            states = [replace(self.cameras[n].state, history=histories[n]) for n in names]
            batch = [images[name] for name in names]
            if inspector:
                inspections.update(zip(names, inspector.inspect_batch(batch, states), strict=True))
            else:
                inspections.update(zip(names, map(_collect_image, batch, states), strict=True))
        return inspections


def _collect_image(image: Image, state: CameraState) -> Inspection:
    finding, correction = Finding(verdict="review", reason="no_model"), state.correction
    if correction is None:
        return Inspection(finding, image)
    try:
        return Inspection(finding, correction.apply(image), camera_stamp=correction.stamp)
    except FrameError as error:
        return Inspection(create_fault(error.reason), image)
