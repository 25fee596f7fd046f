"""Executes each request on a thread where it delays neither inspection nor a deadline."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from edge_runtime.common.images import format_path
from edge_runtime.errors import UserError
from edge_runtime.protocol import requests
from edge_runtime.protocol.audit import find_audit_event
from edge_runtime.protocol.replies import Done, Error, History, Page, Picture, Refused
from edge_runtime.station.audit_recorder import Author
from edge_runtime.station.control_socket import Peer, Response, Send
from edge_runtime.station.inspection_loop import InspectionLoop
from edge_runtime.station.previews import Previews, shrink_jpeg
from edge_runtime.station.products import Products
from edge_runtime.station.result_dispatcher import ResultDispatcher
from edge_runtime.station.supervisor import Supervisor
from edge_runtime.station.work_queue import WorkQueue
from edge_runtime.station.worker import Job, Worker
from edge_runtime.storage.audit_trail import AuditTrail
from edge_runtime.storage.image_store import ORIGINAL, OVERLAY
from edge_runtime.storage.journal import find_gaps
from edge_runtime.storage.result_store import ResultStore

log = logging.getLogger(__name__)

MAX_QUEUED_REQUESTS = 32


class Workers(NamedTuple):
    storage: Worker
    previews: Worker
    models: Worker


class _BoundedQueue:
    """Submits jobs to a thread, and replies `busy` when MAX_QUEUED_REQUESTS are queued."""

    def __init__(self, submit: Callable[[Job], None]) -> None:
        self._submit, self._slots = submit, threading.Semaphore(MAX_QUEUED_REQUESTS)

    def submit_job(self, job: Job, send: Send) -> None:
        if self._slots.acquire(blocking=False):
            self._submit(partial(self._run_job, job))
        else:
            message = f"{MAX_QUEUED_REQUESTS} requests of this type are queued. Retry later."
            send(Error(code="busy", message=message))

    def _run_job(self, job: Job) -> None:
        self._slots.release()
        job()


class RequestHandler:
    def __init__(
        self,
        station: str,
        loop: InspectionLoop,
        products: Products,
        work_queue: WorkQueue,
        dispatcher: ResultDispatcher,
        supervisor: Supervisor,
        result_store: ResultStore,
        audit_trail: AuditTrail,
        workers: Workers,
    ) -> None:
        self._station, self._loop, self._products = station, loop, products
        self._work_queue, self._dispatcher, self._supervisor = work_queue, dispatcher, supervisor
        self._result_store, self._audit_trail = result_store, audit_trail
        self._previews = Previews(loop.channels)
        self._loop_queue = _BoundedQueue(work_queue.add_item)
        self._storage_queue, self._preview_queue, self._model_queue = (
            _BoundedQueue(worker.submit) for worker in workers
        )

    def handle_request(self, request: requests.Request, peer: Peer) -> None:
        """Called on the control thread."""
        send = peer.send
        job = partial(_send_reply, send, partial(self._execute_request, request, peer))
        match request:
            case requests.Trigger():
                add_trigger = self._work_queue.add_trigger
                _send_reply(send, partial(add_trigger, request, send, peer.arrived_after))
            case requests.GetStatus() | requests.SetContext():
                job()
            case requests.Select():
                self._loop_queue.submit_job(job, send)
            case requests.Deploy() | requests.Rollback():
                _send_reply(send, partial(self._submit_model_change, request, job, send))
            case requests.Preview():
                self._preview_queue.submit_job(job, send)
            case _:
                self._storage_queue.submit_job(job, send)

    def _submit_model_change(
        self, request: requests.Deploy | requests.Rollback, job: Job, send: Send
    ) -> None:
        """Resolve `product` on arrival, because a changeover can precede the job."""
        if request.product is None and self._products.names:
            if self._work_queue.has_pending_task:
                raise UserError("A changeover is in progress. Name the product with --product.")
            request.product = self._products.running.product
        self._model_queue.submit_job(job, send)

    def _execute_request(self, request: requests.Request, peer: Peer) -> Response:
        match request:
            case requests.SetContext():
                self._work_queue.context = request.context
            case requests.Select() | requests.Deploy() | requests.Rollback():
                self._apply_change(request, peer.key_name)
            case requests.Preview():
                last_result = self._dispatcher.last_result
                return self._previews.render_preview(
                    request, last_result.camera if last_result else None
                )
            case requests.Replay():
                return self._read_page(request)
            case requests.Search():
                return self._result_store.search(request)
            case requests.GetCounts():
                return self._result_store.count(request)
            case requests.GetLots():
                return self._result_store.count_lots(request)
            case requests.GetImage():
                return self._read_image(request)
            case requests.GetHistory():
                return self._read_history(request.seq)
            case requests.Keep():
                self._result_store.keep(request.seq, request.keep)
                return Done()
        return self._supervisor.get_status()

    def _apply_change(
        self, request: requests.Select | requests.Deploy | requests.Rollback, key_name: str | None
    ) -> None:
        author = Author(f"key {key_name}" if key_name else request.user, request.by, request.reason)
        if isinstance(request, requests.Select):
            self._loop.select_product(request.product, author)
            return
        arguments = request.product, request.camera, request.shadow, author
        if isinstance(request, requests.Deploy):
            self._products.deploy_model(Path(request.path), *arguments)
        else:
            self._products.roll_back_model(*arguments)

    def _read_page(self, request: requests.Replay) -> Page:
        after, latest = request.after, self._dispatcher.seq
        last_seq = max(after, latest if request.through is None else min(latest, request.through))
        results, through = self._result_store.read(after, last_seq, request.limit)
        for result in results:
            result.replayed = True
        missing = find_gaps((result.seq for result in results), after, through)
        return Page(
            station=self._station, results=results, missing=missing, through=through, latest=latest
        )

    def _read_image(self, request: requests.GetImage) -> tuple[Picture, bytes]:
        suffix = OVERLAY if request.overlay else ORIGINAL
        content = self._result_store.read_image(request.seq, suffix, request.camera)
        reply = Picture(
            media_type="image/jpeg" if request.overlay else "image/png",
            result=self._result_store.get_result(request.seq),
        )
        return reply, shrink_jpeg(content, request.longest) if request.longest else content

    def _read_history(self, seq: int | None) -> History:
        events = self._audit_trail.list_events()
        if seq is None:
            return History(events=events)
        if (result := self._result_store.get_result(seq)) is None:
            raise Refused("not_found", f"The journal has no result with seq {seq}.")
        event = find_audit_event(events, result)
        return History(events=[event] if event else [])


def _send_reply(send: Send, execute: Callable[[], Response | None]) -> None:
    """Send the response of `execute`, or its error. None means that the reply is deferred."""
    try:
        response = execute()
    except UserError as error:
        code = error.code if isinstance(error, Refused) else "refused"
        response = Error(code=code, message=format_path(str(error)))
    except Exception as error:
        log.error("A request failed: %s", error)
        response = Error(code="failed", message=format_path(f"The station failed: {error}."))
    if response is not None:
        send(response)
