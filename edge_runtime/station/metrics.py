"""Prometheus metrics, served over HTTP. docs/operations.md lists them."""

from collections.abc import Callable
from typing import Any, get_args

import prometheus_client as prometheus

from edge_runtime.errors import UserError
from edge_runtime.protocol.messages import AlarmKind, Heartbeat, Result, Verdict

BUCKETS_S = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5)


class Metrics:
    def __init__(self, address: str, station: str) -> None:
        registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]

        def create_metric(
            metric_type: Callable[..., Any], name: str, text: str, *labels: str, **options: Any
        ) -> Any:
            return metric_type(
                f"edge_inspect_{name}", text, ["station", *labels], registry=registry, **options
            )

        counter, gauge, histogram = prometheus.Counter, prometheus.Gauge, prometheus.Histogram
        results = create_metric(counter, "results", "Results by verdict.", "verdict")
        alarms = create_metric(gauge, "alarm", "1 while the alarm is raised.", "alarm")
        self._station = station
        self._results = {name: results.labels(station, name) for name in get_args(Verdict)}
        self._alarms = {name: alarms.labels(station, name) for name in get_args(AlarmKind)}
        self._faults = create_metric(counter, "faults", "Faults by reason.", "reason")
        self._camera_results = create_metric(
            counter, "camera_results", "Each camera's verdicts.", "camera", "verdict"
        )
        self._skipped, self._unjournalled, self._dropped, self._ready = (
            metric.labels(station)
            for metric in (
                create_metric(counter, "skipped_frames", "Frames that were not inspected."),
                create_metric(counter, "unjournalled_results", "Results that the journal lacks."),
                create_metric(
                    counter, "dropped_images", "Images that came too fast for the archive."
                ),
                create_metric(gauge, "ready", "1 while the next part can be inspected."),
            )
        )
        self._latency, self._processing = (
            create_metric(histogram, f"{name}_seconds", text, buckets=BUCKETS_S).labels(station)
            for name, text in [
                ("latency", "Trigger or capture to verdict."),
                ("processing", "Decoded frame to verdict."),
            ]
        )
        self._last_dropped_count = 0
        host, _, port = address.rpartition(":")
        try:
            self._server = prometheus.start_http_server(
                int(port), host.strip("[]") or "127.0.0.1", registry
            )[0]
        except (OSError, ValueError, OverflowError) as error:
            cause = error.strerror if isinstance(error, OSError) else "not a port"
            raise UserError(
                f"Cannot serve metrics on {address}: {cause}. Give --metrics a free PORT or "
                "HOST:PORT, such as 9108."
            ) from error

    def record_result(self, result: Result) -> None:
        self._results[result.verdict].inc()
        self._latency.observe(result.latency_ms / 1000)
        if result.processing_ms:
            self._processing.observe(result.processing_ms / 1000)
        if result.verdict == "fault":
            self._faults.labels(self._station, result.reason).inc()
        for camera, finding in (result.cameras or {}).items():
            self._camera_results.labels(self._station, camera, finding.verdict).inc()
        if result.skipped_before:
            self._skipped.inc(result.skipped_before)
        if not result.journalled:
            self._unjournalled.inc()

    def record_heartbeat(self, heartbeat: Heartbeat, dropped_count: int) -> None:
        self._ready.set(heartbeat.ready)
        for name, gauge in self._alarms.items():
            gauge.set(name in heartbeat.alarms)
        self._dropped.inc(dropped_count - self._last_dropped_count)
        self._last_dropped_count = dropped_count

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
