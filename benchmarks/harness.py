"""Timing, and the rows of the table."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

Work = Callable[[], float]
"""Does some work, and returns how many units of it."""


@dataclass(frozen=True)
class Setup:
    device: torch.device
    repeats: int
    model: str
    compile: bool


@dataclass(frozen=True)
class Result:
    name: str
    unit: str
    value: float
    baseline: str = ""
    baseline_value: float | None = None
    target: float | None = None
    """For the ratio."""
    lower_is_better: bool = False

    @property
    def ratio(self) -> float | None:
        return self.value / self.baseline_value if self.baseline_value else None


def race(setup: Setup, *works: Work, repeats: int | None = None) -> list[float]:
    """The best speed of each, in units a second. They take turns, so that a busy spell slows all alike."""
    best = [0.0] * len(works)
    for _ in range(repeats or setup.repeats):
        for number, work in enumerate(works):
            start = now(setup.device)
            units = work()
            best[number] = max(best[number], units / (now(setup.device) - start))
    return best


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
