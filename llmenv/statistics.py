"""Rates with their sample size and uncertainty."""

import math
from dataclasses import dataclass

_Z = 1.959963984540054  # The normal quantile for 95%.


@dataclass(frozen=True)
class Rate:
    """So many successes in so many independent trials."""

    successes: int
    total: int

    def __post_init__(self) -> None:
        if not 0 <= self.successes <= self.total:
            raise ValueError(f"cannot have {self.successes} successes in {self.total} trials")

    @property
    def value(self) -> float | None:
        """The share of successes, or None with no trials."""
        return self.successes / self.total if self.total else None

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson score interval, which stays honest at 0% and 100%."""
        wins, losses = self.successes, self.total - self.successes
        if not self.total:
            return 0.0, 1.0
        centre = wins + _Z**2 / 2
        spread = _Z * math.sqrt(wins * losses / self.total + _Z**2 / 4)
        scale = self.total + _Z**2
        return (centre - spread) / scale if wins else 0.0, (centre + spread) / scale if losses else 1.0

    def to_dict(self) -> dict[str, object]:
        return {
            "value": self.value,
            "successes": self.successes,
            "total": self.total,
            "interval": [*self.interval],
        }

    def __str__(self) -> str:
        if self.value is None:
            return "no data"
        low, high = self.interval
        return f"{self.value:.1%} ({low:.1%}–{high:.1%}, n={self.total:,})"
