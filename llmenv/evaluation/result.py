"""What `evaluate` returns."""

from dataclasses import dataclass, field
from typing import Any

from rich.console import RenderableType

from llmenv.common.files.skips import Skips
from llmenv.common.files.text import FilePath
from llmenv.common.files.writing import write_whole
from llmenv.common.quoting import printable
from llmenv.evaluation import page, summary, terminal
from llmenv.evaluation.matches import DECISIVE_LEAD, Match, Tally
from llmenv.evaluation.puzzles import Puzzles
from llmenv.evaluation.summary import Measure, Section, Summary
from llmenv.evaluation.validity import Validity
from llmenv.games.game import Game
from llmenv.runs.journal import Usage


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

    @property
    def incomplete(self) -> bool:
        """Whether a stop or a failed request left something unmeasured. The measures then have `bounds`."""
        return bool(self.stopped) or any(row.bounds for row in self.measures())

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
            "incomplete": self.incomplete,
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
        caption = f"{printable(self.game.name)} · {summary.describe_setup(self.setup)}"
        opponent = self.setup.get("opponent")
        return f"{caption} · opponent: {summary.describe_setup(opponent)}" if opponent else caption

    def notes(self) -> list[str]:
        """What is missing from the measures, which replies gave no answer, and what they cost."""
        counts = {}
        if validity := self.validity:
            counts["Failed requests for validity"] = validity.failed_requests
            counts["First tries that are missing"] = validity.missing
            counts |= summary.tally_counts(Tally(validity.cut_off, validity.refused), "First tries")
            counts |= summary.tally_counts(Tally(validity.retries_cut_off, validity.retries_refused), "Retries")
        if games := self.games:
            counts |= summary.missing_games([games])
            counts |= summary.tally_counts(games.tallies[0], "Replies in games")
            counts |= summary.tally_counts(games.tallies[1], "The opponent's replies")
            counts["Forfeits in which every try was cut off or refused"] = games.unanswered
            truncated = f"Truncated games, which Elo counts as won with a lead of {DECISIVE_LEAD} and else as drawn"
            counts[truncated] = games.outcomes["truncated"].successes
        if puzzles := self.puzzles:
            counts["Puzzles stopped by a failed request"] = puzzles.failed_requests
            counts["Puzzles left unfinished by the stop"] = puzzles.missing - puzzles.failed_requests
            counts |= summary.tally_counts(puzzles.tally, "Replies in puzzles")
        counts["Positions left out because the game is over"] = self.finished_positions
        skipped = [printable(line) for line in self.skipped.summary().splitlines()]
        stopped = [printable(f"Stopped early: {self.stopped}")] if self.stopped else []
        usages = {"Used": self.usage, "The opponent used": self.opponent_usage}
        used = [f"{who}: {usage}" for who, usage in usages.items() if usage.prompt_tokens or usage.moves]
        return stopped + summary.bounds_notes(self.measures()) + summary.count_notes(counts) + skipped + used

    def summary(self) -> Summary:
        return Summary(self.player, self.caption(), self.sections(), self.notes())

    def measures(self) -> list[Measure]:
        """The measures without their breakdowns, for `compare`."""
        return [row for section in self.sections() if section.about for row in section.measures]

    def __rich__(self) -> RenderableType:
        return terminal.summary_table(self.summary())

    def __repr__(self) -> str:
        return terminal.as_text(self)

    def _repr_html_(self) -> str:
        return self._page(whole=False)

    def _page(self, whole: bool) -> str:
        answers = self.validity.answers if self.validity else []
        return page.render_report(self.summary(), self.to_dict(), self.game, answers, whole=whole)
