"""Logs a run's progress to the terminal, `metrics.jsonl`, a tracker and a plot."""

import json
import time
from collections.abc import Callable
from contextlib import closing
from statistics import fmean
from typing import Any

from rich.console import Console
from torch import nn

from llmenv.common.quoting import counted
from llmenv.runs.folder import RunFolder
from llmenv.runs.signals import uninterrupted
from llmenv.training.config.settings import TrainConfig
from llmenv.training.reporting.completions import FORMAT_VERSION, Completion
from llmenv.training.reporting.curves import plot_curves
from llmenv.training.reporting.loggers import LOGGERS
from llmenv.training.reporting.metrics import has_collapsed
from llmenv.training.reporting.result import STAGES

Metrics = dict[str, Any]

METRICS, COMPLETIONS = "metrics.jsonl", "completions.jsonl"
_RESULTS = "won {wins:.0%}  drawn {draws:.0%}  lost {losses:.0%}  "
_LINES = {
    "warmup": {"loss": "loss {:.3f}"},
    "ppo": {
        "legal_rate": "legal {:.0%}  ",
        "reward": "reward {:+.2f}  ",
        "variety": "variety {:.1f} bits  ",
        "reply_tokens": "{:.0f} tokens a reply  ",
        "tokens_per_second": "{:.0f} tokens/s",
    },
    "evaluation": {
        "puzzle_rate": "puzzles {:.0%}  ",
        "legal_rate": "legal {:.0%} on unseen positions",
        "variety": ", with {:.1f} distinct moves in each",
    },
}
_RECENT = 10  # Iterations whose games a line of progress counts.
_PAUSE = 10.0  # Seconds between lines of progress.


class Monitor:
    """Writes each line of metrics on the main rank. Other ranks only count the lines.

    Args:
        lines: How many of `metrics.jsonl` and of `completions.jsonl` to keep from before a resume.
    """

    def __init__(
        self,
        folder: RunFolder,
        logger: str,
        lines: tuple[int, int],
        callback: Callable[[Metrics], None] | None,
        main: bool = True,
    ) -> None:
        self.folder = folder
        self.callback = callback
        self.lines = dict(zip((METRICS, COMPLETIONS), lines, strict=True))
        self.main = main
        self.console = Console(stderr=True, quiet=not self.main, markup=False, highlight=False, force_jupyter=False)
        self.history: list[Metrics] = []
        if main:
            self._rewind(METRICS, lambda line: self.history.append(json.loads(line)))
            self._rewind(COMPLETIONS)
        self._logger = LOGGERS[logger if self.main else "none"](folder.path, resumed=lines[0] > 0)
        self._shown = -_PAUSE
        self._collapsed = 0
        self._table: list[Completion] = []  # The latest sample, until the logger has it.
        self._table_due = 0.0

    def say(self, message: str) -> None:
        self.console.print(message, soft_wrap=True)

    def introduce(self, config: TrainConfig, model: nn.Module, remarks: list[str]) -> None:
        size = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        budget = f"{config.minutes:g} minutes" if config.iterations is None else counted(config.iterations, "iteration")
        name = config.model.name or "the built-in model"
        first = f"Training {name} ({size / 1e6:.1f}M trainable weights) for {budget}, in {self.folder.path}"
        self.say("\n".join([first, *remarks]))

    def log(self, metrics: Metrics, progress: float) -> None:
        self._append(METRICS, [metrics])
        if not self.main:
            return
        self.history.append(metrics)
        phase, step = metrics["phase"], metrics["iteration"]
        scalars = {f"{phase}/{name}": metrics[name] for name in metrics.keys() - {"phase", "iteration", "stage"}}
        self._logger.log(scalars, phase, step)
        if self.callback is not None:
            self.callback(metrics)
        elif phase == "evaluation" or time.monotonic() - self._shown >= _PAUSE:
            self._shown = time.monotonic()
            minutes, seconds = divmod(int(metrics["seconds"]), 60)
            place = STAGES[metrics["stage"]] if phase == "evaluation" else f"{phase} {step} ({progress:.0%})"
            self.say(f"{minutes:3}:{seconds:02}  {place:20}{self._describe(metrics)}")
        if phase == "ppo":
            self._collapsed = self._collapsed + 1 if has_collapsed(metrics) else 0
            if self._collapsed == 3:
                self.say(
                    f"Warning: the policy has collapsed onto about {2 ** metrics['move_entropy']:.0f} moves, of "
                    f"{metrics['choices']:.0f} a position. Raise reward.variety or ppo.kl, or lower ppo.lr."
                )

    def log_completions(self, completions: list[Completion], iteration: int) -> None:
        if completions:
            self._table = [{"iteration": iteration} | each for each in completions]
            self._append(COMPLETIONS, [{"format_version": FORMAT_VERSION} | each for each in self._table])
            if time.monotonic() >= self._table_due:
                self._show_table()

    def _show_table(self) -> None:
        table, self._table = self._table, []
        if table:
            self._logger.log_table(list(table[0]), [list(row.values()) for row in table], table[0]["iteration"])
            self._table_due = time.monotonic() + self._logger.table_pause

    def _append(self, name: str, lines: list[Metrics]) -> None:
        self.lines[name] += len(lines)
        if self.main:
            with self.folder.writing(name), (self.folder.path / name).open("a", encoding="utf-8") as file:
                file.writelines(json.dumps(line, allow_nan=False) + "\n" for line in lines)

    def _rewind(self, name: str, keep: Callable[[bytes], object] = bytes) -> None:
        """Drop what was logged after the checkpoint, as it will be logged again. The other lines go to `keep`."""
        with (self.folder.path / name).open("a+b") as file:
            file.seek(0)
            count = size = 0
            while count < self.lines[name] and (line := file.readline()).endswith(b"\n"):
                keep(line)
                count, size = count + 1, size + len(line)
            file.truncate(size)
        self.lines[name] = count  # The user may have shortened the file.

    def _describe(self, metrics: Metrics) -> str:
        text = "".join(part.format(metrics[key]) for key, part in _LINES[metrics["phase"]].items() if key in metrics)
        if metrics["phase"] != "ppo":
            return _RESULTS.format(**metrics) + text if "draws" in metrics else text
        if "legal_rate" not in metrics:  # The replies are longer than `ppo.steps`.
            text = f"no attempt ended  {text}"
        recent = [line for line in self.history[-_RECENT:] if line.get("episodes")]
        if all(line["episode_length"] <= 1 for line in recent):
            return f"won {metrics['wins']:.0%}  {text}" if any(line["wins"] for line in recent) else text
        weights = [line["episodes"] for line in recent]
        shares = {key: fmean([line[key] for line in recent], weights) for key in ("wins", "draws", "losses")}
        return _RESULTS.format(**shares) + text

    def log_game(self, game: str, iteration: int) -> None:
        if game and self.main:
            with (self.folder.path / "games.txt").open("a", encoding="utf-8") as file:
                file.write(game + "\n\n")
            self._logger.log_game(game, iteration)

    def plot(self) -> None:
        if self.main:
            with uninterrupted():
                plot_curves(self.history, self.folder.path / "curves.png")

    def close(self) -> None:
        with closing(self._logger):
            self._show_table()
