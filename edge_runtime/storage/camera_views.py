"""A result as one view per camera, so that one camera and several are handled alike."""

import msgspec

from edge_runtime.protocol.messages import Result


def list_camera_views(result: Result) -> list[Result]:
    """Return `result` once per camera, with that camera's finding, model and frame.

    The view that decided the verdict comes first. A result without `cameras` is its own view.
    """
    views = [
        msgspec.structs.replace(
            result, **msgspec.structs.asdict(details), camera=name, cameras=None
        )
        for name, details in (result.cameras or {}).items()
    ]
    return sorted(views, key=lambda view: view.camera != result.camera) or [result]
