"""Writes each change of a product's configuration to the audit trail."""

from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from edge_runtime.common.credentials import may_contain_credentials
from edge_runtime.common.images import format_path
from edge_runtime.protocol.audit import AuditAction, AuditEvent, CameraConfiguration
from edge_runtime.sources.target import get_public_name
from edge_runtime.station.runtime import ProductRuntime
from edge_runtime.station.settings import Settings
from edge_runtime.storage.audit_trail import AuditTrail
from edge_runtime.storage.state_directory import StateDirectory


class Author(NamedTuple):
    """Who requested a change, and why. `client` is the key or the operating system's user."""

    client: str | None = None
    by: str | None = None
    reason: str | None = None


class AuditRecorder:
    def __init__(self, settings: Settings, state: StateDirectory) -> None:
        self.trail = AuditTrail(state.directory)
        self._state = state
        self._settings = _encode_settings(settings)
        self._files: dict[str, bytes] = {}

    def add_file(self, digest: str, suffix: str, content: bytes) -> None:
        """Register a camera file or rules file, to be stored with the next event."""
        self._files[digest + suffix] = content

    def record_change(self, action: AuditAction, runtime: ProductRuntime, author: Author) -> None:
        """Record `runtime` as its product's configuration from the next seq on. Raises OSError."""
        files, cameras = dict(self._files), []
        for name, camera in runtime.cameras.items():
            thresholds = {}
            if inspector := camera.inspector:
                files[f"{inspector.model.digest}.onnx"] = inspector.model.content
                thresholds = msgspec.to_builtins(inspector.model.metadata.thresholds)
            cameras.append(
                CameraConfiguration(camera=name or None, thresholds=thresholds, **camera.digests)
            )
        event = AuditEvent(
            time=datetime.now(timezone.utc),
            action=action,
            after_seq=self._state.seq,
            product=runtime.product,
            cameras=cameras,
            settings=self._settings,
            **author._asdict(),
        )
        self.trail.record_event(event, files)


def _encode_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings as JSON values, without credentials and the one-off `relearn`."""
    values: dict[str, Any] = msgspec.to_builtins(settings, enc_hook=_encode_path)
    del values["relearn"]
    for table in (values, *values["cameras"].values()):
        for key in ("camera", "source"):
            if address := table[key]:
                is_secret = may_contain_credentials(address)
                table[key] = get_public_name(address) if is_secret else format_path(address)
    return values


def _encode_path(path: Path) -> str:
    return format_path(str(path))
