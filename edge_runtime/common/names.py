"""How the names that people type are compared."""

import unicodedata
from functools import lru_cache


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Names that differ only in case, spacing, Unicode form or a final stop are the same."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
