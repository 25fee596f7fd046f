"""Holds the last error for some time, so that an intermittent failure does not flap an alarm."""

import time


class ErrorLatch:
    def __init__(self) -> None:
        self._detail, self._expiry = "", 0.0

    def record_error(self, detail: str, hold_s: float = 3.0) -> None:
        self._detail, self._expiry = detail, max(self._expiry, time.monotonic() + hold_s)

    @property
    def detail(self) -> str | None:
        return self._detail if time.monotonic() < self._expiry else None
