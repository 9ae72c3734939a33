"""Ctrl-C and SIGTERM."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from llmenv.common.errors import Terminated


@contextmanager
def handling(handler: Callable[[int], None], *numbers: int) -> Iterator[None]:
    """Pass these signals, by default Ctrl-C and SIGTERM, to `handler`. Only the main thread can."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers or (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, lambda number, _: handler(number)))
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Deliver Ctrl-C and SIGTERM only after the block, however many come."""
    received: list[int] = []
    try:
        with handling(received.append):
            yield
    finally:
        for number in received:
            signal.raise_signal(number)


def terminate(_number: int) -> None:
    raise Terminated


class Interrupts:
    """A handler that notes a signal, so that training can save first. A second Ctrl-C stops it at once."""

    received, _when = 0, 0.0

    def __call__(self, number: int) -> None:
        # A launcher passes on the Ctrl-C that its workers have had already, so that one comes twice.
        if self.received and number == signal.SIGINT and time.monotonic() - self._when > 1:
            raise KeyboardInterrupt
        self.received, self._when = number, time.monotonic()
