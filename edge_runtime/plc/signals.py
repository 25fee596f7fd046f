"""The signals that a bridge exchanges with a PLC, and the interface of a transport for them.

PLC programs depend on every code and on the field order, so neither may change.
"""

import asyncio
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from edge_runtime.protocol.messages import Result, Verdict

VERDICTS: dict[Verdict, int] = {"pass": 100, "reject": 200, "review": 300, "fault": 400}
"""No signal adjacent to `verdict` can be 100, so an off-by-one address never reads as a pass."""

REASONS = {
    "unsure": 1,
    "unfamiliar": 2,
    "no_model": 3,
    "no_rule": 4,
    "near_limit": 5,
    "unmeasured": 6,
    "too_many_defects": 7,
    "no_part": 10,
    "no_frame": 11,
    "unreadable": 12,
    "pixel_format": 13,
    "dark": 14,
    "saturated": 15,
    "flat": 16,
    "blurred": 17,
    "frozen": 18,
    "resolution": 19,
    "camera_settings": 20,
    "late_frame": 21,
    "unreadable_code": 22,
    "part_outside": 23,
    "lost_frame": 24,
    "extra_frame": 25,
    "wrong_serial": 26,
    "deadline": 30,
    "overload": 31,
    "wrong_product": 32,
    "stopping": 33,
    "bad_output": 34,
    "error": 35,
    "not_ready": 50,
    "overrun": 51,
    "no_reply": 52,
    "bad_serial": 53,
}
OTHER_REASON = 99
CONFIDENCE_SCALE = 10_000
MAX_UINT16 = 0xFFFF
MAX_SERIAL_BYTES = 64


class PlcInputs(NamedTuple):
    """What the PLC writes; None means not written. `serial` is UTF-8, or empty for none."""

    trigger_id: int | None = None
    product: int | None = None
    trigger: int | None = None
    result_ack: int | None = None
    serial: bytes | None = None


class InputSignals(NamedTuple):
    """The last written value of each field of `PlcInputs`."""

    trigger_id: int = 0
    product: int = 0
    trigger: int = 0
    result_ack: int = 0
    serial: bytes = b""


class StatusSignals(NamedTuple):
    ready: int = 0
    heartbeat: int = 0
    running_product: int = 0
    alarm: int = 0
    trigger_ack: int = 0


class ResultSignals(NamedTuple):
    overrun: int = 0
    result_valid: int = 0
    verdict: int = 0
    reason: int = 0
    result_id: int = 0
    class_code: int = 0
    confidence: int = 0
    seq_high: int = 0
    seq_low: int = 0
    defect_count: int = 0
    max_length_px: int = 0
    max_length_10um: int = 0
    result_serial: bytes = b""


class PlcOutputs(NamedTuple):
    """One consistent snapshot of what the PLC can read."""

    inputs: InputSignals
    status: StatusSignals
    result: ResultSignals

    def get_numbers(self) -> list[int]:
        """Return the values of `NUMERIC_OUTPUTS`."""
        return [*self.status, *self.result[:-1]]


NUMERIC_OUTPUTS = StatusSignals._fields + ResultSignals._fields[:-1]


class MasterConflictError(Exception):
    """A write was rejected because the master named in the message has not timed out."""


ApplyInputs = Callable[[str, PlcInputs], None]
"""Takes the peer and one atomic write. Raises ValueError or MasterConflictError to reject it."""
GetOutputs = Callable[[str], PlcOutputs]
"""Takes the peer. A call on behalf of the master counts as a request from it."""


class PlcTransport(Protocol):
    def check_setup(self) -> str:
        """Test the settings without writing to a PLC. Return a summary, or raise UserError."""

    async def serve_signals(
        self, apply_inputs: ApplyInputs, get_outputs: GetOutputs, result_event: asyncio.Event
    ) -> None:
        """Exchange signals until cancelled. Both callbacks must be called on the event loop.

        The bridge sets `result_event` when the station has replied to a trigger.
        """


async def wait_for_result(result_event: asyncio.Event, timeout_s: float) -> None:
    """Return once `result_event` is set, or after `timeout_s`, and clear the event."""
    timer = asyncio.get_running_loop().call_later(timeout_s, result_event.set)
    await result_event.wait()
    timer.cancel()
    result_event.clear()


def encode_fault(trigger_id: int, reason: str) -> ResultSignals:
    """Return the bridge's own fault, for a trigger that has no result from the station."""
    return ResultSignals(
        overrun=int(reason == "overrun"),
        result_valid=1,
        verdict=VERDICTS["fault"],
        reason=REASONS[reason],
        result_id=trigger_id,
    )


def _encode_max_length(lengths: Sequence[float | None], scale: int) -> int:
    """Round up, and saturate if a length is unknown, so that no size limit is met by mistake."""
    scaled = [MAX_UINT16 if each is None else math.ceil(round(scale * each, 6)) for each in lengths]
    return min(max(scaled, default=0), MAX_UINT16)


def encode_result(trigger_id: int, result: Result) -> ResultSignals:
    findings = result.cameras.values() if result.cameras else [result]
    defects = [defect for finding in findings for defect in finding.defects or []]
    serial = (result.serial or "").encode()
    return ResultSignals(
        overrun=int(result.reason == "overload"),
        result_valid=1,
        verdict=VERDICTS[result.verdict],
        reason=REASONS.get(result.reason, OTHER_REASON) if result.reason else 0,
        result_id=trigger_id,
        class_code=result.code or 0,
        confidence=round(CONFIDENCE_SCALE * (result.confidence or 0)),
        seq_high=result.seq >> 16 & MAX_UINT16,
        seq_low=result.seq & MAX_UINT16,
        defect_count=len(defects),
        max_length_px=_encode_max_length([defect.length_px for defect in defects], 1),
        max_length_10um=_encode_max_length([defect.length_mm for defect in defects], 100),
        # A truncated serial number could be another part's.
        result_serial=serial if len(serial) <= MAX_SERIAL_BYTES else b"",
    )
