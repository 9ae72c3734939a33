"""What `evaluate` returns."""

from dataclasses import dataclass, field
from typing import Any

from rich.console import RenderableType

from llmenv.common.files.skips import Skips
from llmenv.common.files.text import FilePath
from llmenv.common.files.writing import write_whole
from llmenv.common.quoting import printable
from llmenv.evaluation import page, summary, terminal
from llmenv.evaluation.journal import Usage
from llmenv.evaluation.matches import DECISIVE_LEAD, Match
from llmenv.evaluation.puzzles import Puzzles
from llmenv.evaluation.summary import Row, Section, Summary
from llmenv.evaluation.validity import Validity
from llmenv.games.game import Game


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
    usage: Usage = field(default_factory=Usage)
    opponent_usage: Usage = field(default_factory=Usage)
    stopped: str | None = None
    """Why it ended early, if it did. The measures are then of what was finished."""

    def to_dict(self) -> dict[str, Any]:
        """What `llmenv eval --json` prints."""
        parts = {"validity": self.validity, "games": self.games, "puzzles": self.puzzles}
        skipped = {"count": self.skipped.count, "first": [skip._asdict() for skip in self.skipped.first]}
        return {
            "player": self.player,
            "game": self.game.name,
            "setup": self.setup,
            **{name: part.to_dict() for name, part in parts.items() if part},
            "usage": self.usage.to_dict() | ({"opponent": self.opponent_usage.to_dict()} if self.games else {}),
            "stopped": self.stopped,
            "skipped": skipped | {"finished_positions": self.finished_positions},
        }

    def save_report(self, path: FilePath) -> None:
        """Write one HTML page that needs no other file."""
        write_whole(path, [self._page(whole=True)])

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
        """What was left out of the measures, and what they cost."""
        counts = {
            "Failed requests, left out of the rates": self.validity and self.validity.failed_requests,
            "Replies cut off by the token limit, left out of the rates": self.validity and self.validity.cut_off,
            "Refusals, left out of the rates": self.validity and self.validity.refused,
            "Games without an answer (cut off or refused), left out": self.games and self.games.unanswered,
            "Puzzles without an answer (cut off or refused), left out": self.puzzles and self.puzzles.unanswered,
            f"Truncated games, which Elo counts as won with a lead of {DECISIVE_LEAD} and else as drawn": (
                self.games and self.games.outcomes["truncated"].successes
            ),
            "Games stopped by a failed request, left out": self.games and self.games.aborted,
            "Puzzles stopped by a failed request, left out": self.puzzles and self.puzzles.failed_requests,
            "Positions left out because the game is over": self.finished_positions,
        }
        skipped = [printable(line) for line in self.skipped.summary().splitlines()]
        stopped = [printable(f"Stopped early, so only what was finished is counted: {self.stopped}")] * bool(
            self.stopped
        )
        usages = {"Used": self.usage, "The opponent used": self.opponent_usage}
        used = [f"{who}: {usage}" for who, usage in usages.items() if usage.prompt_tokens or usage.moves]
        return stopped + [f"{what}: {count:,}" for what, count in counts.items() if count] + skipped + used

    def summary(self) -> Summary:
        return Summary(self.player, self.caption(), self.sections(), self.notes())

    def rows(self) -> list[Row]:
        """The measures without their breakdowns, for `compare`."""
        return [row for section in self.sections() if section.about for row in section.rows]

    def __rich__(self) -> RenderableType:
        return terminal.summary_table(self.summary())

    def __repr__(self) -> str:
        return terminal.as_text(self)

    def _repr_html_(self) -> str:
        return self._page(whole=False)

    def _page(self, whole: bool) -> str:
        answers = self.validity.answers if self.validity else []
        return page.render_report(self.summary(), self.to_dict(), self.game, answers, whole=whole)
