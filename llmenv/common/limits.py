"""Limits on sizes, and the error message for running out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from llmenv.common.errors import RunError

MAX_ROWS = 2**22
"""Games or positions in one batch or pool."""
MAX_GAMES = 1_000_000
MAX_ANSWERS = 10_000_000
"""Positions × samples."""
MAX_MOVES = 1_000_000

_NO_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")


@contextmanager
def memory_advice(settings: str) -> Iterator[None]:
    """Turn an out-of-memory error into a `RunError` that names the `settings` to lower. Torch has no one class."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        full = isinstance(error, MemoryError) or any(words in str(error).lower() for words in _NO_MEMORY)
        if isinstance(error, RunError) or not full:
            raise
        raise RunError(f"out of memory: lower {settings}") from error
