"""The result of `train`, and its table of measures by stage."""

from dataclasses import dataclass, field
from html import escape
from pathlib import Path
from typing import Any

from rich.console import Group
from rich.text import Text

from llmenv.common.result_table import ResultTable
from llmenv.common.statistics import Estimate, Rate
from llmenv.evaluation.summary import Measure
from llmenv.training.config.settings import EvaluationConfig

STAGES = {"before": "before", "warmup": "after warm-up", "ppo": "after PPO"}


@dataclass(frozen=True)
class TrainResult:
    folder: Path
    """The run folder. The model is in its `model/`."""
    scores: dict[str, dict[str, float]]
    """The held-out measures at each stage: `before`, `warmup` (if there was one) and `ppo`."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """The lines of `metrics.jsonl`."""
    _evaluation: EvaluationConfig = field(repr=False)
    position: str | None = field(default=None, repr=False)
    """An unseen won ending to try the model in, if it was measured on those."""

    @property
    def player(self) -> str:
        """The final model's name, as `evaluate` takes it."""
        return str(self.folder)

    def measures(self) -> list[Measure]:
        """The last stage's main measures with their intervals, for `compare`."""
        config = self._evaluation
        *_, scores = self.scores.values()
        if not scores:  # Only the main process measures.
            return []
        tries = config.positions * config.samples
        variety = Estimate(scores["variety"], config.positions)
        rows = [Measure("Legal at first try", Rate(round(scores["legal_rate"] * tries), tries, config.positions))]
        if config.samples > 1:
            rows.append(Measure(f"Distinct legal moves in {config.samples} samples", variety, ".2f"))
        if count := int(scores.get("puzzles", 0)):
            rows.append(Measure("Puzzles solved", Rate(round(scores["puzzle_rate"] * count), count)))
        for key in ("wins", "draws", "losses") if "wins" in scores else ():
            rows.append(Measure(key.title(), Rate(round(scores[key] * config.games), config.games)))
        if "material_lead" in scores:
            lead, margin = scores["material_lead"], scores["material_margin"]
            rows.append(Measure("Material lead", Estimate(lead, config.games, (lead - margin, lead + margin)), "+z.1f"))
        return rows

    def __rich__(self) -> Group:
        return Group(Text(), self.table(), Text(), Text(self.caption(), "dim"))

    def _repr_html_(self) -> str:
        return f"{self.table().html()}<p>{escape(self.caption())}</p>"

    def table(self) -> ResultTable:
        """The held-out measures, with a column for each stage."""
        samples, moves = self._evaluation.samples, self._evaluation.moves
        labels = {
            "wins": ("Games won", "{:.1%}"),
            "draws": ("Games drawn", "{:.1%}"),
            "losses": ("Games lost", "{:.1%}"),
            "score": ("Score, with cut games as draws", "{:.1%}"),
            "puzzle_rate": ("Puzzles solved", "{:.1%}"),
            "legal_rate": ("Legal at first try", "{:.1%}"),
            "variety": (f"Distinct legal moves in {samples} samples", "{:.1f}"),
            "distinct_moves": ("Distinct moves in all", "{:.0f}"),
            "move_entropy": ("Move entropy, bits", "{:.1f}"),
            "cool_legal_rate": ("Legal at temperature 0.5", "{:.1%}"),
            "cool_variety": ("Distinct at temperature 0.5", "{:.1f}"),
            "material_lead": (f"Material lead after {moves} moves", "{:+.1f}"),
            "material_margin": ("  give or take (95%)", "{:.1f}"),
        }
        if samples == 1:  # These would repeat the legal rates.
            del labels["variety"], labels["cool_variety"]
        columns = list(self.scores.values())
        rows = [
            [label, *(pattern.format(column[key]) for column in columns)]
            for key, (label, pattern) in labels.items()
            if all(key in each for each in columns) and ("material" not in key or any(each[key] for each in columns))
        ]
        return ResultTable(["", *(STAGES[stage] for stage in self.scores)], rows)

    def caption(self) -> str:
        config = self._evaluation
        low, high = config.plies
        kind = "won endings" if config.endgames else f"random-play positions at plies {low}-{high}"
        games = f"; {config.games} legal-only games of up to {config.moves} moves against {config.opponent}"
        count = max((scores.get("puzzles", 0) for scores in self.scores.values()), default=0)
        source = f"puzzles of {Path(config.puzzles).name}" if config.puzzle_file else "mates in one in won endings"
        puzzles = f"; {count} unseen {source}, at first try with the whole vocabulary open" if count else ""
        return f"{config.positions} unseen {kind}{puzzles}{games if config.games else ''}."
