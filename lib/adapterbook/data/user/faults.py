"""Refusing data that is too large, or that a library cannot read."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from adapterbook.errors import InputError

LIMITS = {
    "bytes": 2_000_000_000,
    "rows": 5_000_000,
    "lines": 30_000_000,
    "columns": 2_000,
    "characters in a cell": 1_000_000,
    "classes": 10_000,
    "tasks": 200,
    "images": 200_000,
    "pixels": 150_000_000,
    "bytes of reduced images": 4_000_000_000,
}


def within(limit: str, size: int, where: str) -> None:
    """Refuse a size that is past the named limit."""
    if size > LIMITS[limit]:
        raise InputError(f"{where} is past the limit of {LIMITS[limit]:,} {limit}. Use less data.")


@contextmanager
def explained(problem: str, remedy: str) -> Iterator[None]:
    """Turn a library's failure into a message. Decoders and clients raise many unrelated types."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        reason = re.sub(r" <_io.*?>", "", " ".join(str(error).split()))[:400]
        raise InputError(f"{problem} ({reason}). {remedy}") from error
