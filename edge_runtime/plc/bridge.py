"""Connects a PLC transport to a station. Blocking requests run on threads, the rest on one loop.

The bridge subscribes to nothing. A verdict can reach it only as the reply to its own trigger, so
neither a replayed result nor another client's can reach the PLC.
"""

import asyncio
import logging
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from edge_runtime.client import Client, NoReply, Refused
from edge_runtime.common import systemd
from edge_runtime.common.log_filter import RepeatFilter
from edge_runtime.plc.handshake import Handshake, TriggerJob
from edge_runtime.plc.signals import PlcInputs, PlcOutputs, PlcTransport
from edge_runtime.plc.trigger_timing import EventLoopMonitor
from edge_runtime.protocol.messages import Result
from edge_runtime.protocol.replies import Status

log = logging.getLogger(__name__)
log.addFilter(RepeatFilter())

STATUS_INTERVAL_S = 0.1
STATUS_TIMEOUT_S = 1.0
TRIGGER_THREAD_COUNT = 8
"""One part is inspected at a time, but each job that the master has cancelled may hold a thread."""


@dataclass(frozen=True)
class BridgeSettings:
    products: dict[int, str]
    control: str
    keys: Path | None
    station: str | None
    master_timeout_s: float
    station_timeout_s: float


def run_bridge(settings: BridgeSettings, transport: PlcTransport) -> None:
    """Serve until SIGINT or SIGTERM. The station need not be running."""
    with Client(settings.control, settings.keys, STATUS_TIMEOUT_S) as client:
        asyncio.run(_Bridge(settings, client).serve_transport(transport))


class _Bridge:
    def __init__(self, settings: BridgeSettings, client: Client) -> None:
        self._settings, self._client = settings, client
        timeouts_s = settings.master_timeout_s, settings.station_timeout_s
        self._handshake = Handshake(settings.products, *timeouts_s)
        self._loop_monitor = EventLoopMonitor()
        self._result_event = asyncio.Event()
        self._executor = ThreadPoolExecutor(TRIGGER_THREAD_COUNT, "trigger")
        self._idle_clients: dict[float, Client] = {}
        """A connection that is ready for the next trigger, by its timeout."""

    async def serve_transport(self, transport: PlcTransport) -> None:
        stop_event = asyncio.Event()
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)
        coroutines = (
            transport.serve_signals(self._apply_inputs, self._get_outputs, self._result_event),
            self._poll_station(),
            self._loop_monitor.record_ticks(),
            stop_event.wait(),
        )
        try:  # asyncio.run cancels the remaining tasks.
            tasks = map(asyncio.create_task, coroutines)
            for task in (await asyncio.wait(list(tasks), return_when=asyncio.FIRST_COMPLETED))[0]:
                task.result()
        finally:
            self._executor.shutdown(wait=False, cancel_futures=True)

    def _apply_inputs(self, peer: str, inputs: PlcInputs) -> None:
        arrived_after = self._loop_monitor.get_earliest_arrival_time()
        if job := self._handshake.apply_inputs(time.monotonic(), peer, inputs, arrived_after):
            self._submit_job(job)

    def _get_outputs(self, peer: str) -> PlcOutputs:
        return self._handshake.get_outputs(time.monotonic(), peer)

    async def _poll_station(self) -> None:
        handshake, master = self._handshake, None
        while True:
            status = await self._request_status("station", self._client.status)
            if status and self._accept_status(status):
                await self._select_product()
            handshake.apply_timeouts(time.monotonic())
            if handshake.master != master:
                if master := handshake.master:
                    log.info("The master is %s.", master)
                else:
                    log.warning("The master has timed out; the result is cleared.")
            systemd.send_notification("WATCHDOG=1")
            await asyncio.sleep(STATUS_INTERVAL_S)

    async def _select_product(self) -> None:
        if (product := self._handshake.get_pending_changeover()) and (
            status := await self._request_status("product", lambda: self._client.select(product))
        ):
            log.info("Changed over to %s.", product, extra={"subject": "product"})
            self._accept_status(status)

    async def _request_status(self, subject: str, request: Callable[[], Status]) -> Status | None:
        try:
            return await asyncio.to_thread(request)
        except (NoReply, Refused) as error:
            log.warning("%s", error, extra={"subject": subject})
            return None

    def _accept_status(self, status: Status) -> bool:
        """Pass `status` to the handshake, unless it comes from the wrong station."""
        heartbeat, settings, extra = status.heartbeat, self._settings, {"subject": "station"}
        name = f"The station {heartbeat.station!r} at {settings.control}"
        if settings.station not in (None, heartbeat.station):
            log.warning("%s is not %s. Check --control.", name, settings.station, extra=extra)
            return False
        self._handshake.update_station(time.monotonic(), status)
        if not heartbeat.triggered:
            log.warning("%s is free-running. Start it with --triggered.", name, extra=extra)
        elif unknown := {*settings.products.values()} - {*status.products}:
            log.warning("%s has no product %s. Check --product.", name, min(unknown), extra=extra)
        else:
            log.info("%s is connected (run %s).", name, heartbeat.run, extra=extra)
        return True

    def _submit_job(self, job: TriggerJob) -> None:
        idle_client = self._idle_clients.pop(job.timeout_s, None)

        def complete_job(future: asyncio.Future[tuple[Client, Result | None]]) -> None:
            if not future.cancelled():
                client, result = future.result()
                self._handshake.complete_job(time.monotonic(), job, result)
                self._result_event.set()
                if self._idle_clients.setdefault(job.timeout_s, client) is not client:
                    client.close()

        loop = asyncio.get_running_loop()
        future = loop.run_in_executor(self._executor, self._send_trigger, job, idle_client)
        future.add_done_callback(complete_job)

    def _send_trigger(self, job: TriggerJob, client: Client | None) -> tuple[Client, Result | None]:
        client = client or Client(self._settings.control, self._settings.keys, job.timeout_s)
        age_ms = 1000 * (time.monotonic() - job.raised_after)
        try:
            # No retry: no reply counts after the deadline, and a restart resets the handshake.
            result = client.trigger(
                job.trigger_id,
                job.product,
                retries=0,
                raised_at=job.raised_after,
                serial=job.serial,
            )
        except (NoReply, Refused) as error:
            log.warning("Trigger %d failed: %s", job.trigger_id, error)
            return client, None
        if result.reason == "late_frame":
            log.warning(
                "Trigger %d has no frame in its exposure window, and was up to %.0f ms old when "
                "sent. If this recurs, shorten the PLC's poll interval.",
                job.trigger_id,
                age_ms,
            )
        return client, result
