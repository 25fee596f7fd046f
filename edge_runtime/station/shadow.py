"""A shadow model: it inspects the running model's frames for comparison, and decides nothing."""

from edge_runtime.common.images import Image
from edge_runtime.inspection.inspector import CameraState, Inspector
from edge_runtime.protocol import replies
from edge_runtime.protocol.messages import Finding


class Shadow:
    def __init__(self, inspector: Inspector) -> None:
        self._inspector = inspector
        self.model_digest = inspector.model.digest
        self._compared_count = self._disagreed_count = 0

    def find_disagreement(
        self, image: Image, camera: CameraState, running: Finding
    ) -> Finding | None:
        """Return this model's finding if its verdict or label differs from `running`."""
        finding = self._inspector.inspect_batch([image], [camera])[0].finding
        differs = (finding.verdict, finding.label) != (running.verdict, running.label)
        self._compared_count += 1
        self._disagreed_count += differs
        return finding if differs else None

    def get_counts(self) -> replies.Shadow:
        return replies.Shadow(
            model=self.model_digest, compared=self._compared_count, disagreed=self._disagreed_count
        )
