"""Showing a run as it goes: the terminal, `metrics.jsonl`, a TorchRL logger and a plot."""

import time
from collections.abc import Callable
from pathlib import Path
from textwrap import indent
from typing import Any

from rich.console import Console

from llmenv.games.errors import InputError
from llmenv.training.folder import RunFolder
from llmenv.training.parts import Parts
from llmenv.training.result import STAGES
from llmenv.training.statistics import has_collapsed

Metrics = dict[str, Any]

_SHOWN = {
    "warmup": "loss {loss:.3f}",
    "ppo": "legal {legal_rate:.0%}  reward {reward:+.2f}  variety {variety:.1f} bits  {tokens_per_second:.0f} tokens/s",
    "evaluation": "legal {legal_rate:.0%} on unseen positions, with {variety:.1f} distinct moves in each",
}
_CURVES = [
    ("warmup", "loss", "Warm-up loss (nats a move)"),
    ("ppo", "legal_rate", "Legal rate"),
    ("ppo", "reward", "Reward an attempt"),
    ("ppo", "variety", "Variety (bits a legal move)"),
    ("ppo", "kl", "KL from the sampling policy"),
    ("ppo", "clip_fraction", "Clip fraction"),
    ("ppo", "explained_variance", "Explained variance"),
    ("ppo", "tokens_per_second", "Tokens a second"),
]
_PAUSE = 10.0  # Seconds between lines of progress.


def check_logger(name: str) -> None:
    from importlib.util import find_spec

    if name not in ("none", "csv") and find_spec(name) is None:
        raise InputError(f"logger={name} needs the {name} package: install it, or set logger=none")


class Monitor:
    """On ranks other than the main one, it only counts."""

    def __init__(self, folder: RunFolder, logger: str, lines: int, callback: Callable[[Metrics], None] | None) -> None:
        self.folder, self.callback, self.lines, self.main = folder, callback, lines, folder.cluster.main
        self.console = Console(stderr=True, quiet=not self.main, markup=False, highlight=False, force_jupyter=False)
        self.history = folder.rewind_metrics(lines) if self.main else []
        self._logger, self._shown, self._collapsed = None, -_PAUSE, 0
        if self.main and logger != "none":
            from torchrl.record.loggers import get_logger

            self._logger = get_logger(logger, str(folder.path), logger)

    def say(self, message: str) -> None:
        self.console.print(message, soft_wrap=True)

    def introduce(self, parts: Parts) -> None:
        settings, model = parts.settings, parts.model
        size = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        budget = f"{settings.iterations} iterations" if settings.minutes is None else f"{settings.minutes:g} minutes"
        name = settings.model.name or "the built-in model"
        self.say(f"Training {name} ({size / 1e6:.1f}M weights) for {budget}, in {self.folder.path}")
        if model.slow:
            self.say(f"This model takes the slow path, without a cache: {model.slow}.")
        if parts.skips.count:
            self.say(parts.skips.summary())
        if parts.teacher is not None and (games := parts.teacher.games) is not None:
            counts = f"{len(games.held_out):,} held out, {games.repeats:,} repeats dropped"
            self.say(f"Warm-up on {len(games.train):,} games; {counts}.")

    def log(self, metrics: Metrics, progress: float) -> None:
        self.lines += 1
        if not self.main:
            return
        self.folder.append_metrics(metrics)
        self.history.append(metrics)
        phase, step = metrics["phase"], metrics["iteration"]
        if self._logger is not None:
            for name in metrics.keys() - {"phase", "iteration", "stage"}:
                self._logger.log_scalar(f"{phase}/{name}", metrics[name], step)
        if self.callback is not None:
            self.callback(metrics)
        elif phase == "evaluation" or time.monotonic() - self._shown >= _PAUSE:
            self._shown = time.monotonic()
            minutes, seconds = divmod(int(metrics["seconds"]), 60)
            place = STAGES[metrics["stage"]] if phase == "evaluation" else f"{phase} {step} ({progress:.0%})"
            self.say(f"{minutes:3}:{seconds:02}  {place:20}{_SHOWN[phase].format(**metrics)}")
        if phase == "ppo":
            self._collapsed = self._collapsed + 1 if has_collapsed(metrics) else 0
            if self._collapsed == 3:
                self.say(
                    f"Warning: the policy has collapsed onto about {2 ** metrics['move_entropy']:.0f} moves, of "
                    f"{metrics['choices']:.0f} a position. Raise reward.variety or ppo.kl, or lower ppo.lr."
                )

    def log_game(self, game: str, iteration: int) -> None:
        if game and self.main:
            with (self.folder.path / "games.txt").open("a", encoding="utf-8") as file:
                file.write(game + "\n\n")
            if hasattr(getattr(self._logger, "experiment", None), "add_text"):
                self._logger.experiment.add_text("sample game", indent(game, "    "), iteration)  # type: ignore[union-attr]

    def plot(self) -> None:
        if self.main:
            plot_curves(self.history, self.folder.path / "curves.png")

    def close(self) -> None:
        if self._logger is not None:
            self._logger.close()


def plot_curves(history: list[Metrics], path: Path) -> None:
    """Each metric against minutes, with a running mean."""
    import numpy as np
    from matplotlib.figure import Figure

    # These two are measured before each gradient step, so with one step a batch they show only rounding.
    idle = () if any(m.get("updates", 0) > 1 for m in history) else ("kl", "clip_fraction")
    logged = [
        (title, [(m["seconds"] / 60, m[key]) for m in history if m["phase"] == phase])
        for phase, key, title in _CURVES
        if key not in idle
    ]
    series = [(title, np.array(points)) for title, points in logged if points]
    if not series:
        return
    rows = (len(series) + 2) // 3
    figure = Figure(figsize=(10, 2.6 * rows), layout="constrained")
    for number, (title, points) in enumerate(series, start=1):
        axes, window = figure.add_subplot(rows, 3, number), max(1, len(points) // 30)
        smooth = np.lib.stride_tricks.sliding_window_view(points, window, axis=0).mean(2)
        axes.plot(*points.T, color="#2a6fbb", alpha=0.2, linewidth=0.6)
        axes.plot(*smooth.T, color="#2a6fbb", marker="." if len(points) < 5 else "")
        axes.set_title(title, fontsize=10, loc="left")
        axes.set_xlabel("minutes", fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)
