"""What `evaluate` returns, and comparing such results."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmenv.evaluation import page, summary, terminal
from llmenv.evaluation.matches import Match
from llmenv.evaluation.puzzles import Puzzles
from llmenv.evaluation.summary import Row, Section
from llmenv.evaluation.validity import Validity
from llmenv.games.errors import InputError
from llmenv.games.files.skips import Skips
from llmenv.games.files.text import FilePath
from llmenv.games.game import Game
from llmenv.games.quoting import printable
from llmenv.statistics import difference


@dataclass(frozen=True, repr=False)
class Evaluation:
    """A player's measures. A part that was not asked for is None. It prints as a table, and draws itself."""

    player: str
    game: Game
    setup: dict[str, Any]
    validity: Validity | None
    games: Match | None
    puzzles: Puzzles | None
    skipped: Skips
    """Bad records in the input files."""
    finished_positions: int = 0
    """Given positions that were left out because the game is over in them."""

    def to_dict(self) -> dict[str, Any]:
        """What `llmenv eval --json` prints."""
        parts = {"validity": self.validity, "games": self.games, "puzzles": self.puzzles}
        skipped = {"count": self.skipped.count, "first": [skip._asdict() for skip in self.skipped.first]}
        return {
            "player": self.player,
            "game": self.game.name,
            "setup": self.setup,
            **{name: part.to_dict() for name, part in parts.items() if part},
            "skipped": skipped | {"finished_positions": self.finished_positions},
        }

    def save_report(self, path: FilePath) -> None:
        """Write one HTML page that needs no other file."""
        Path(path).write_text(page.render_report(self, whole=True), encoding="utf-8")

    def sections(self) -> list[Section]:
        has_material = type(self.game).material is not Game.material
        return [
            *(summary.validity_sections(self.validity) if self.validity else []),
            *(summary.match_sections(self.games, has_material) if self.games else []),
            *(summary.puzzle_sections(self.puzzles) if self.puzzles else []),
        ]

    def caption(self) -> str:
        """The game and the setup, on one line."""
        shown = {name: value for name, value in self.setup.items() if name != "template" and value is not False}
        words = [name.replace("_", " ") + ("" if value is True else f" {value}") for name, value in shown.items()]
        return printable(" · ".join([self.game.name, *words]))

    def notes(self) -> list[str]:
        """What was left out of the measures."""
        counts = {
            "Failed requests, left out of the rates": self.validity and self.validity.failed_requests,
            "Games stopped by a failed request, left out": self.games and self.games.aborted,
            "Puzzles stopped by a failed request, left out": self.puzzles and self.puzzles.failed_requests,
            "Positions left out because the game is over": self.finished_positions,
        }
        skipped = [printable(line) for line in self.skipped.summary().splitlines()]
        return [f"{what}: {count:,}" for what, count in counts.items() if count] + skipped

    def __repr__(self) -> str:
        return terminal.as_text(terminal.summary_table(self))

    def _repr_html_(self) -> str:
        return page.render_report(self, whole=False)


@dataclass(frozen=True, repr=False)
class Comparison:
    """Results side by side. With two, the last column is the second minus the first."""

    results: dict[str, Evaluation]

    def table(self) -> tuple[list[str], list[tuple[str, list[Row | None]]]]:
        """The headings of the columns, and each measure's label with its row in each column."""
        columns = [
            {row.label: row for section in result.sections() if section.about for row in section.rows}
            for result in self.results.values()
        ]
        headings = [printable(name) for name in self.results]
        if len(columns) == 2:
            old, new = columns
            columns.append({label: _change(row, old[label]) for label, row in new.items() if label in old})
            headings.append("Difference")
        labels = dict.fromkeys(label for column in columns for label in column)
        return headings, [(label, [column.get(label) for column in columns]) for label in labels]

    def __repr__(self) -> str:
        return terminal.as_text(terminal.comparison_table(*self.table()))

    def _repr_html_(self) -> str:
        return page.render_comparison(*self.table())


def compare(*results: Evaluation, **named: Evaluation) -> Comparison:
    """Set results side by side, under their players' names or under given ones: `compare(before=a, after=b)`."""
    if len(results) + len(named) < 2 or not all(isinstance(each, Evaluation) for each in (*results, *named.values())):
        raise InputError("compare needs two or more results of evaluate")
    columns: dict[str, Evaluation] = {}
    for result in results:
        columns[_unused(result.player, columns | named)] = result
    return Comparison(columns | named)


def _change(new: Row, old: Row) -> Row:
    return Row(new.label, difference(new.measure, old.measure), "+z" + new.spec.removeprefix("+z"))


def _unused(name: str, taken: Mapping[str, object]) -> str:
    return name if name not in taken else f"{name} ({len(taken) + 1})"
