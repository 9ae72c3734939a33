"""How far a run has come."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from llmenv.training.config.settings import TrainConfig
from llmenv.training.world import World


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

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def shortfalls(self, config: TrainConfig) -> list[str]:
        """A sentence for each stage that a budget in minutes took through under half of the expected steps."""
        stages = [
            ("The warm-up took {:,} steps", self.warmup_steps, self.warmup_seconds, config.warmup.pace),
            ("PPO took {:,} iterations", self.iterations, self.seconds - self.warmup_seconds, config.ppo.pace),
        ]
        return [
            f"{text.format(steps)}, where the recipe expects {pace * seconds / 60:,.0f} in that time."
            for text, steps, seconds, pace in stages
            if config.minutes is not None and steps < pace * seconds / 60 / 2
        ]

    def of_warmup(self, config: TrainConfig) -> float:
        """From 0 to 1: by its steps or by its share of the minutes, whichever runs out first."""
        by_time = 0.0 if config.minutes is None else _share(self.seconds, 60 * config.minutes * config.warmup.share)
        return max(by_time, _share(self.warmup_steps, config.warmup.steps))

    def of_ppo(self, config: TrainConfig) -> float:
        if config.minutes is None:
            return _share(self.iterations, config.iterations or 0)
        return _share(self.seconds - self.warmup_seconds, 60 * config.minutes - self.warmup_seconds)

    @contextmanager
    def timed(self, world: World) -> Iterator[None]:
        """Count a piece of work. All ranks agree on the time, so they stop together."""
        start = time.perf_counter()
        yield
        self.seconds += world.max([time.perf_counter() - start])[0]


def _share(part: float, whole: float) -> float:
    return 1.0 if part >= whole else part / whole
