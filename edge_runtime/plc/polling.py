"""The transport for protocols in which the bridge is the client, and polls the PLC's memory."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Protocol

from edge_runtime.common import systemd
from edge_runtime.common.log_filter import RepeatFilter
from edge_runtime.errors import UserError
from edge_runtime.plc.signals import (
    NUMERIC_OUTPUTS,
    ApplyInputs,
    GetOutputs,
    InputSignals,
    PlcInputs,
    PlcOutputs,
    ResultSignals,
    StatusSignals,
    wait_for_result,
)

log = logging.getLogger(__name__)
log.addFilter(RepeatFilter())

SIGNATURE = 17737
"""The first value of the PLC's block. Nothing is written to a block that lacks it."""
RECONNECT_INTERVAL_S = 0.5
PEER = "the PLC"
PAYLOAD_FIELDS = tuple(name for name in NUMERIC_OUTPUTS if name != "result_valid")


class PlcLinkError(UserError):
    """The PLC cannot be reached, or has not replied in time."""


class PlcLayoutError(UserError):
    """The PLC replies, but its block or tags are not the documented ones."""


class PlcConnection(Protocol):
    """Blocking requests, each of which raises PlcLinkError or PlcLayoutError if it fails."""

    def read_inputs(self) -> PlcInputs: ...

    def write_result_valid(self, value: int) -> None: ...

    def write_payload(self, values: Sequence[int], serial: bytes) -> None:
        """Write the values of `PAYLOAD_FIELDS` and the result's serial number."""

    def close(self) -> None: ...


def check_signature(actual: int, location: str) -> None:
    if actual != SIGNATURE:
        raise PlcLayoutError(
            f"{location} is {actual}; expected the signature {SIGNATURE}. Check that this is the "
            "memory that the PLC's program has for the bridge. Nothing was written to it."
        )


def read_stable_inputs(connection: PlcConnection, previous_trigger: int | None) -> PlcInputs:
    """Read again at a rising edge: a read can overlap the scan that sets the trigger's data."""
    inputs = connection.read_inputs()
    return connection.read_inputs() if inputs.trigger and not previous_trigger else inputs


def write_outputs(
    connection: PlcConnection, outputs: PlcOutputs, previous: PlcOutputs | None
) -> None:
    """Write so that the result never changes while `result_valid` is 1.

    A request is not atomic for the PLC's program. `previous` is what the PLC has, if known.
    """
    is_replaced = previous is None or previous.result not in (outputs.result, ResultSignals())
    if is_replaced or outputs.inputs.result_ack:  # A download may have restored an old 1.
        connection.write_result_valid(0)
    values = dict(zip(NUMERIC_OUTPUTS, outputs.get_numbers(), strict=True))
    connection.write_payload(
        [values[name] for name in PAYLOAD_FIELDS], outputs.result.result_serial
    )
    if outputs.result.result_valid:
        connection.write_result_valid(1)


@dataclass
class PollingTransport:
    description: str
    connect: Callable[[], PlcConnection]
    poll_interval_s: float
    _has_connected: bool = False

    def check_setup(self) -> str:
        with closing(self.connect()) as connection:
            connection.read_inputs()
        return f"{self.description} has the expected layout"

    async def serve_signals(
        self, apply_inputs: ApplyInputs, get_outputs: GetOutputs, result_event: asyncio.Event
    ) -> None:
        log.info("Polling %s every %g ms.", self.description, 1000 * self.poll_interval_s)
        systemd.send_notification("READY=1")
        while True:
            try:
                await self._poll_connection(apply_inputs, get_outputs, result_event)
            except (PlcLinkError, PlcLayoutError) as error:
                if isinstance(error, PlcLayoutError) and not self._has_connected:
                    raise
                log.warning("%s", error, extra={"subject": "link"})
            await asyncio.sleep(RECONNECT_INTERVAL_S)

    async def _poll_connection(
        self, apply_inputs: ApplyInputs, get_outputs: GetOutputs, result_event: asyncio.Event
    ) -> None:
        run_in_executor = asyncio.get_running_loop().run_in_executor
        connection = await asyncio.to_thread(self.connect)
        executor = ThreadPoolExecutor(1, "plc")  # One thread orders the requests and the close.
        written: PlcOutputs | None = None

        async def write_changes() -> None:
            nonlocal written
            outputs = get_outputs("")  # Only a completed read shows that the link is up.
            if written is None or outputs[1:] != written[1:]:
                await run_in_executor(executor, write_outputs, connection, outputs, written)
                written, self._has_connected = outputs, True

        try:
            inputs = await run_in_executor(executor, connection.read_inputs)
            # The PLC may have restarted, and then reuses ids: drop any earlier result.
            apply_inputs(PEER, PlcInputs(result_ack=1))
            await write_changes()
            log.info("Connected to %s.", self.description, extra={"subject": "link"})
            while True:
                next_poll_time, was_high = time.monotonic() + self.poll_interval_s, inputs.trigger
                inputs = await run_in_executor(executor, read_stable_inputs, connection, was_high)
                try:
                    apply_inputs(PEER, inputs)
                except ValueError as error:
                    raise PlcLayoutError(f"In {self.description}, {error}.") from error
                if inputs.trigger and not was_high:  # A fast result saves a write.
                    await wait_for_result(result_event, self.poll_interval_s)
                await write_changes()
                while (remaining_s := next_poll_time - time.monotonic()) > 0:
                    await wait_for_result(result_event, remaining_s)
                    await write_changes()
        except asyncio.CancelledError:
            if written is not None:
                executor.submit(_clear_outputs, connection)
            raise
        finally:
            executor.submit(connection.close)
            executor.shutdown(wait=False)


def _clear_outputs(connection: PlcConnection) -> None:
    with suppress(UserError):
        cleared = PlcOutputs(InputSignals(), StatusSignals(), ResultSignals())
        write_outputs(connection, cleared, previous=None)
