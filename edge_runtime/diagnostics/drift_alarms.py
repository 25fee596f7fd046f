"""A camera's drift alarms, persisted so that a restart does not hide a drift."""

import logging
from collections.abc import Callable
from pathlib import Path

import msgspec

from edge_runtime.diagnostics.drift import AlarmChange, Baseline, DriftDetector
from edge_runtime.model.model_file import Model
from edge_runtime.protocol.messages import AlarmKind, Finding

log = logging.getLogger(__name__)

FORMAT = 1
DRIFT_ALARM_KINDS: tuple[AlarmKind, ...] = ("novelty", "brightness", "class_mix", "rejects")

SaveFile = Callable[[Path, bytes], object]


class _DriftFile(msgspec.Struct):
    digests: str = msgspec.field(default="", name="setup")
    baseline: Baseline | None = None
    raised: list[AlarmKind] = []
    format: int = FORMAT


class DriftAlarms:
    """Fits a new baseline for another model or camera file, or if `relearn` is set."""

    def __init__(
        self,
        path: Path,
        save_file: SaveFile,
        model: Model,
        camera_digest: str | None,
        reject_run: int,
        relearn: bool,
    ) -> None:
        self._path, self._save_file = path, save_file
        self._digests = f"{model.digest} {camera_digest}"
        stored, metadata = self._load_file(), model.metadata
        self._outdated: list[AlarmKind] = []
        if relearn or stored.digests != self._digests or stored.format != FORMAT:
            self._outdated, stored = stored.raised, _DriftFile()
        run_length = None if metadata.good is None else reject_run
        self._detector = DriftDetector(metadata.names, run_length, stored.baseline, stored.raised)
        self._is_dirty = stored.digests != self._digests

    @property
    def raised(self) -> list[AlarmKind]:
        return sorted({*self._detector.raised, *self._outdated})

    def observe_finding(self, finding: Finding) -> list[AlarmChange]:
        baseline = self._detector.baseline
        changes = [AlarmChange(kind, False, "fitting a new baseline") for kind in self._outdated]
        changes += self._detector.observe_finding(finding)
        if changes or self._is_dirty or self._detector.baseline is not baseline:
            self._is_dirty, self._outdated = False, []
            stored = _DriftFile(self._digests, self._detector.baseline, self.raised)
            self._save_file(self._path, msgspec.json.encode(stored))
        return changes

    def _load_file(self) -> _DriftFile:
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=_DriftFile)
        except FileNotFoundError:
            return _DriftFile()
        except msgspec.DecodeError:
            log.warning("%s is corrupt; fitting a new baseline.", self._path)
            return _DriftFile()
