"""The PLC handshake, as a state machine without addresses, sockets, threads or a clock.

The result signals are zero, or they answer the latest rising edge of `trigger`. Every method
first applies the timeouts, so a bridge that has stalled exposes no stale result.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from edge_runtime.plc.signals import (
    MAX_SERIAL_BYTES,
    MAX_UINT16,
    InputSignals,
    MasterConflictError,
    PlcInputs,
    PlcOutputs,
    ResultSignals,
    StatusSignals,
    encode_fault,
    encode_result,
)
from edge_runtime.plc.trigger_timing import PollHistory
from edge_runtime.protocol.messages import Result
from edge_runtime.protocol.replies import Status

INPUT_LIMITS = {"trigger_id": MAX_UINT16, "product": MAX_UINT16, "trigger": 1, "result_ack": 1}


@dataclass(frozen=True, eq=False)
class TriggerJob:
    """One part for the station. Ids repeat, so a reply belongs to this object and not to an id."""

    trigger_id: int
    product: str | None
    serial: str | None
    raised_after: float
    """The earliest time at which the PLC can have raised the trigger."""
    timeout_s: float

    @property
    def deadline(self) -> float:
        return self.raised_after + self.timeout_s


class Handshake:
    """`products` maps the PLC's numbers to product names. Times are monotonic, in seconds."""

    def __init__(
        self, products: Mapping[int, str], master_timeout_s: float, station_timeout_s: float
    ) -> None:
        self._products: dict[int, str | None] = {**products} or {0: None}
        self._master_timeout_s, self._station_timeout_s = master_timeout_s, station_timeout_s
        self.master: str | None = None
        """The one peer that may write, until it times out."""
        self._station: Status | None = None
        self._master_deadline = self._station_deadline = math.inf
        self._polls, self._heartbeat = PollHistory(), 0
        self._inputs, self._result = InputSignals(), ResultSignals()
        self._is_armed = self._has_edge = False
        """Whether `trigger` was last written as 0, and whether its present 1 was a rising edge."""
        self._job: TriggerJob | None = None

    def get_outputs(self, now: float, peer: str) -> PlcOutputs:
        self.apply_timeouts(now)
        if peer == self.master:
            self._master_deadline = now + self._master_timeout_s
            self._polls.record_request(now)
        return PlcOutputs(self._inputs, self._get_status(), self._result)

    def apply_inputs(
        self, now: float, peer: str, inputs: PlcInputs, arrived_after: float
    ) -> TriggerJob | None:
        """Apply one write atomically, and return the part to inspect, if there is one.

        The write reached this process between `arrived_after` and `now`. A write that raises
        ValueError or MasterConflictError changes nothing.
        """
        self.apply_timeouts(now)
        written = {name: value for name, value in inputs._asdict().items() if value is not None}
        for name, limit in INPUT_LIMITS.items():
            if not 0 <= written.get(name, 0) <= limit:
                raise ValueError(f"{name} is {written[name]}; expected 0 to {limit}")
        if self.master not in (None, peer):
            raise MasterConflictError(self.master)
        self.master, self._master_deadline = peer, now + self._master_timeout_s
        previous, current = self._inputs, self._inputs._replace(**written)
        self._inputs, is_idle = current, not (current.trigger or current.result_ack)
        self._polls.record_request(now, ends_handshake=is_idle and previous.result_ack == 1)
        if current.result_ack:
            self._job, self._result = None, ResultSignals()
        if not current.trigger:
            # Only an explicit 0 arms: the initial 0 says nothing about the PLC's output.
            self._is_armed, self._has_edge = self._is_armed or inputs.trigger == 0, False
        elif self._is_armed:
            self._is_armed, self._has_edge = False, True
            return self._start_job(arrived_after)
        elif self._has_edge and (
            current.trigger_id != previous.trigger_id or current.product != previous.product
        ):
            self._set_fault("overrun")  # Another part, and the 0 between the two was not written.
        return None

    def update_station(self, now: float, status: Status) -> None:
        self.apply_timeouts(now)
        if self._station and self._station.heartbeat.run != status.heartbeat.run:
            self._reset()
        self._station, self._station_deadline = status, now + self._station_timeout_s
        self._heartbeat = self._heartbeat % MAX_UINT16 + 1

    def complete_job(self, now: float, job: TriggerJob, result: Result | None) -> None:
        """Apply the station's reply to `job`; `result` is None if there was none."""
        self.apply_timeouts(now)
        if job is self._job and self._station:
            self._job = None
            # Another station may have bound the control address since the last status.
            expected = self._station.heartbeat.station, job.trigger_id
            if result and (result.station, result.trigger_id) == expected:
                self._result = encode_result(job.trigger_id, result)
            else:
                self._result = encode_fault(job.trigger_id, "no_reply")

    def apply_timeouts(self, now: float) -> None:
        if now > self._master_deadline:
            self.master, self._master_deadline, self._inputs = None, math.inf, InputSignals()
            self._reset()
        if now > self._station_deadline:
            self._station, self._station_deadline = None, math.inf
            self._reset()
        if (job := self._job) and now > job.deadline:
            self._job, self._result = None, encode_fault(job.trigger_id, "deadline")

    def get_pending_changeover(self) -> str | None:
        """Return the requested product if it is not the running one and no part is in progress."""
        requested = self._products.get(self._inputs.product)
        if self._station and not self._job and requested != self._station.heartbeat.product:
            return requested
        return None

    def _start_job(self, arrived_after: float) -> TriggerJob | None:
        inputs, station = self._inputs, self._station
        serial = inputs.serial.decode(errors="ignore")
        if self._job or self._result.result_valid:
            self._set_fault("overrun")
        elif not (station and station.heartbeat.triggered):
            self._set_fault("not_ready")
        elif inputs.product not in self._products:
            self._set_fault("wrong_product")
        elif serial.encode()[:MAX_SERIAL_BYTES] != inputs.serial:
            self._set_fault("bad_serial")
        else:
            raised_after = arrived_after
            if station.trigger_window_ms is not None:  # A recording waits for a master that pauses.
                raised_after = min(arrived_after, self._polls.get_earliest_edge_time())
            product, timeout_s = self._products[inputs.product], (station.deadline_ms or 0) / 1000
            self._job = TriggerJob(
                inputs.trigger_id, product, serial or None, raised_after, timeout_s
            )
        return self._job

    def _set_fault(self, reason: str) -> None:
        self._job, self._result = None, encode_fault(self._inputs.trigger_id, reason)

    def _reset(self) -> None:
        self._is_armed = self._has_edge = False
        self._job, self._result = None, ResultSignals()

    def _get_status(self) -> StatusSignals:
        if not self._station:
            return StatusSignals(trigger_ack=int(self._has_edge))
        station, requested = self._station.heartbeat, self._inputs.product
        running = [n for n, name in self._products.items() if name in (None, station.product)]
        is_busy = self._job or self._result.result_valid or self._inputs.result_ack
        can_inspect = station.ready and station.triggered and requested in running
        return StatusSignals(
            ready=int(can_inspect and self._is_armed and not is_busy),
            heartbeat=self._heartbeat,
            running_product=requested if requested in running else min(running, default=0),
            alarm=int(bool(station.alarms)),
            trigger_ack=int(self._has_edge),
        )
