"""Errors whose message is written for the user."""


class UserError(Exception):
    """An error that the user can correct. The message says what was received and what to do."""


class FrameError(UserError):
    """One image cannot be inspected. `reason` is the word that its `fault` carries."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def explain_import_error(error: ImportError, extra: str) -> str:
    """Say which extra brings a library that is missing or will not load."""
    is_missing = isinstance(error, ModuleNotFoundError)
    cause = f"{error.name} is not installed" if is_missing else f"A library will not load ({error})"
    return (
        f"{cause}. It comes with the `{extra}` extra: "
        f'run pip install ".[{extra}]" in the edge-inspect directory.'
    )
