"""Logs a recurring condition once per change instead of once per occurrence."""

import logging

MAX_SUBJECTS = 1024


class RepeatFilter(logging.Filter):
    """Drops a record whose message repeats the last one with the same `extra={"subject": ...}`.

    Records without a subject always pass. Add the filter to a module's logger.
    """

    def __init__(self) -> None:
        super().__init__()
        self._last_messages: dict[str, str] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if (subject := getattr(record, "subject", None)) is None:
            return True
        if len(self._last_messages) > MAX_SUBJECTS:
            self._last_messages.clear()
        previous = self._last_messages.get(subject)
        self._last_messages[subject] = message = record.getMessage()
        return message != previous
