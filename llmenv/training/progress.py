"""How far a run has come, and when it must stop."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType

from llmenv.training.cluster import Cluster
from llmenv.training.settings import Settings


@dataclass
class Progress:
    """What a checkpoint holds besides tensors."""

    phase: str = "warmup"
    warmup_steps: int = 0
    iterations: int = 0
    seconds: float = 0.0
    warmup_seconds: float = 0.0
    metric_lines: int = 0
    best: float | None = None
    scores: dict[str, dict[str, float]] = field(default_factory=dict)

    def of_warmup(self, settings: Settings) -> float:
        """From 0 to 1: by its steps or by its share of the minutes, whichever runs out first."""
        by_time = (
            0.0 if settings.minutes is None else _share(self.seconds, 60 * settings.minutes * settings.warmup.share)
        )
        return max(by_time, _share(self.warmup_steps, settings.warmup.steps))

    def of_ppo(self, settings: Settings) -> float:
        if settings.minutes is None:
            return _share(self.iterations, settings.iterations or 0)
        return _share(self.seconds - self.warmup_seconds, 60 * settings.minutes - self.warmup_seconds)

    @contextmanager
    def timed(self, cluster: Cluster) -> Iterator[None]:
        """Count a piece of work. All ranks agree on the time, so they stop together."""
        start = time.perf_counter()
        yield
        self.seconds += cluster.max([time.perf_counter() - start])[0]


def _share(part: float, whole: float) -> float:
    return 1.0 if part >= whole else part / whole


class Interrupts:
    """Holds back Ctrl-C and SIGTERM until the run can save. A second Ctrl-C stops it at once."""

    def __init__(self) -> None:
        self.received, self._when = 0, 0.0

    def __enter__(self) -> "Interrupts":
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        self._usual = {number: signal.signal(number, self._note) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._usual.items():
            signal.signal(number, handler)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        # A launcher passes on the Ctrl-C that its workers have had already, so that one comes twice.
        if self.received and number == signal.SIGINT and time.monotonic() - self._when > 1:
            raise KeyboardInterrupt
        self.received, self._when = number, time.monotonic()
