"""A camera's own settings: the requested values, and those read back from it."""

import math
from dataclasses import dataclass, replace
from typing import Any

from msgspec import UNSET, UnsetType

RELATIVE_TOLERANCE = 0.02
"""How far a driver may round a value of `ROUNDED_CONTROLS`."""
ROUNDED_CONTROLS = "exposure", "gain", "frame_rate"
GENICAM_CONTROLS = "offset_x", "offset_y", "trigger_source", "features"


@dataclass(frozen=True)
class Controls:
    """None leaves a setting unchanged; read back, it means that the camera does not report it."""

    width: int | None = None
    height: int | None = None
    pixel_format: str | None = None
    exposure: float | None = None
    gain: float | None = None
    # Later fields default to UNSET, which keeps the digest of a camera file without them.
    frame_rate: float | UnsetType | None = UNSET
    offset_x: int | UnsetType | None = UNSET
    offset_y: int | UnsetType | None = UNSET
    trigger_source: str | UnsetType | None = UNSET
    """Off, Software, or an input such as Line1."""
    features: tuple[str, ...] | UnsetType | None = UNSET
    """GenICam features as Name=Value, or commands as Name, applied in order."""

    def get_set_values(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value not in (None, UNSET, ())}

    @property
    def has_hardware_trigger(self) -> bool:
        return self.trigger_source not in (None, UNSET, "Off", "Software")

    def bypass_hardware_trigger(self) -> "Controls":
        """Return controls that validate a wired trigger input, but expose frames on request."""
        if not self.has_hardware_trigger:
            return self
        features = (*(self.features or ()), f"TriggerSource={self.trigger_source}")
        return replace(self, trigger_source="Software", features=features)

    def __str__(self) -> str:
        return ", ".join(
            f"{name.replace('_', ' ')} {' '.join(value) if name == 'features' else value}"
            for name, value in self.get_set_values().items()
        )


NO_CONTROLS = Controls()


def find_mismatches(requested: Controls, actual: Controls) -> list[str]:
    """Describe each requested value that the camera did not accept."""
    actual_values = actual.get_set_values()

    def is_accepted(name: str, expected: Any) -> bool:
        if name in ROUNDED_CONTROLS and name in actual_values:
            return math.isclose(expected, actual_values[name], rel_tol=RELATIVE_TOLERANCE)
        return bool(expected == actual_values.get(name))

    return [
        f"{name.replace('_', ' ')} is {actual_values.get(name, 'not settable')} instead of {value}"
        for name, value in requested.get_set_values().items()
        if not is_accepted(name, value)
    ]
