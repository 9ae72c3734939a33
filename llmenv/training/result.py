"""What a run leaves behind, and its before/after table."""

from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from llmenv.training.settings import Evaluation

STAGES = {"before": "before", "warmup": "after warm-up", "ppo": "after PPO"}


@dataclass(frozen=True)
class TrainResult:
    folder: Path
    """The run folder. The model is in its `model/`."""
    scores: dict[str, dict[str, float]]
    """The held-out measures at each stage: `before`, `warmup` (if there was one) and `ppo`."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """The lines of `metrics.jsonl`."""
    _evaluation: Evaluation = field(repr=False)

    def __rich__(self) -> Table:
        head, *rows = self._cells()
        table = Table(box=box.SIMPLE_HEAD, caption=self._caption(), caption_justify="left")
        for number, name in enumerate(head):
            table.add_column(name, justify="right" if number else "left")
        for row in rows:
            table.add_row(*row)
        return table

    def _repr_html_(self) -> str:
        rows = (
            "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
            for tag, row in zip(["th", *["td"] * 99], self._cells(), strict=False)
        )
        return f"<table>{''.join(rows)}</table><p>{escape(self._caption())}</p>"

    def _cells(self) -> list[list[str]]:
        samples, moves = self._evaluation.samples, self._evaluation.moves
        rows = {
            "legal_rate": ("Legal at first try", "{:.1%}"),
            "variety": (f"Distinct legal moves in {samples} samples", "{:.1f}"),
            "distinct_moves": ("Distinct moves in all", "{:.0f}"),
            "move_entropy": ("Move entropy, bits", "{:.1f}"),
            "cool_legal_rate": ("Legal at temperature 0.5", "{:.1%}"),
            "cool_variety": ("Distinct at temperature 0.5", "{:.1f}"),
            "material_lead": (f"Material lead after {moves} moves", "{:+.1f}"),
            "material_margin": ("  give or take (95%)", "{:.1f}"),
            "wins": ("Games won", "{:.0%}"),
            "losses": ("Games lost", "{:.0%}"),
        }
        columns = list(self.scores.values())
        return [["", *(STAGES[stage] for stage in self.scores)]] + [
            [label, *(pattern.format(column[key]) for column in columns)]
            for key, (label, pattern) in rows.items()
            if all(key in each for each in columns) and ("material" not in key or any(each[key] for each in columns))
        ]

    def _caption(self) -> str:
        wanted = self._evaluation
        games = f"; {wanted.games} legal-only games against random" if wanted.games else ""
        return f"{wanted.positions} unseen random-play positions at plies {wanted.plies[0]}-{wanted.plies[1]}{games}."
