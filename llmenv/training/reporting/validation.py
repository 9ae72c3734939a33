"""Held-out evaluation during training, with the measures of `evaluate`."""

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

import torch
from torch import Tensor

from llmenv.common.errors import RunError
from llmenv.common.files.skips import Skips
from llmenv.common.options import ENDGAMES
from llmenv.evaluation.answers import collect_answers
from llmenv.evaluation.inputs import find_openings
from llmenv.evaluation.matches import Match, play_games
from llmenv.evaluation.puzzles import Puzzles, try_puzzles
from llmenv.evaluation.records import RecordWriter
from llmenv.evaluation.settings import Settings
from llmenv.evaluation.validity import Validity
from llmenv.games.held_out import held_out_starts
from llmenv.games.player import BasePlayer
from llmenv.games.puzzle import Puzzle
from llmenv.policies.lm.token_player import TokenPlayer
from llmenv.training.collection.puzzles import solver_positions
from llmenv.training.config.settings import EvaluationConfig


class Validator:
    """Evaluates on a fixed held-out set: every stage gets the same positions, openings and seeds."""

    def __init__(
        self, config: EvaluationConfig, player: TokenPlayer, opponent: BasePlayer, puzzles: Sequence[Puzzle]
    ) -> None:
        self.puzzles = puzzles
        self.config = config
        self.player = player
        self.opponent = opponent
        self.extra: dict[str, Callable[[], float]] = {}
        """Further measures by name, which the trainer's own model gives."""
        self.sample_game = ""
        """The text of one game of the last evaluation, a won one if there is any."""
        game = player.game.to("cpu")
        self.positions = held_out_starts(game, None if config.endgames else config.plies, config.positions)
        self._match = Settings(
            games=max(1, config.games), max_moves=config.moves, color="mover" if config.endgames else "alternate"
        )
        if config.endgames:
            self._openings = held_out_starts(game, None, self._match.games)
        else:
            self._openings = find_openings(game, self._match, Skips())

    def measured(self) -> Tensor:
        """The fingerprints of its won endings, and of each position in which a puzzle asks for a move."""
        parts = [self.positions, self._openings] if self.config.endgames else []
        parts += [solver_positions(self.positions.game, self.puzzles)] if self.puzzles else []
        return torch.cat([torch.zeros(0, dtype=torch.int64), *(each.game.fingerprint(each.state) for each in parts)])

    def example(self) -> str | None:
        """Where to try the model: None for the initial position, or a won ending with the first side to move."""
        if not self.config.endgames:
            return None
        game = self.positions.game
        starts = solver_positions(game, self.puzzles) if self.config.puzzles == ENDGAMES else self.positions
        return game.describe(starts.state.take(starts.state.turn.long().argmin()[None]))[0]

    @torch.no_grad()
    def __call__(self, games_file: Path | None = None) -> dict[str, float]:
        """The measures. `games_file` is replaced by the games, with every reply in them."""
        self.player.invalidate()
        usual = self._first_tries(temperature=1.0)
        cool = self._first_tries(temperature=0.5)
        return {
            "legal_rate": usual.legal_rate or 0.0,
            "variety": usual.distinct_per_position.value or 0.0,
            "distinct_moves": len(usual.moves),
            "move_entropy": usual.entropy,
            "cool_legal_rate": cool.legal_rate or 0.0,
            "cool_variety": cool.distinct_per_position.value or 0.0,
            **(self._solve() if self.puzzles else {}),
            **(self._games(games_file) if self.config.games else {}),
        }

    @torch.no_grad()
    def extras(self) -> dict[str, float]:
        return {name: measure() for name, measure in self.extra.items()}

    def _first_tries(self, temperature: float) -> Validity:
        samples = self.config.samples
        with self.player.configured(temperature=temperature, legal_only=False, attempts=1, strict=True):
            answers = collect_answers(self.player, self.positions, samples, self.player.batch, 0, reviewed=False)
            return Validity.of(dict(answers), len(self.positions), samples, attempts=1)

    def _solve(self) -> dict[str, float]:
        with self.player.configured(temperature=1.0, legal_only=False):
            tries = try_puzzles(self.player, self.positions.game, self.puzzles, self.player.batch, seed=0)
            tried = Puzzles.of(self.puzzles, tries)
        return {"puzzle_rate": tried.solved / tried.total, "puzzles": tried.total}

    def _games(self, file: Path | None) -> dict[str, float]:
        players = (self.player, self.opponent)
        names = ("model", self.config.opponent)
        with self.player.configured(legal_only=True), closing(RecordWriter(file)) as records:
            games = list(play_games(players, names, self._openings, self.player.batch, self._match, records=records))
        match = Match.of(games, len(games), names[1], self.config.moves)
        if not match.played:
            raise RunError(f"every game against {self.opponent.name} was stopped by a failed request")
        self.sample_game = max(match.played, key=lambda game: game.result or 0).text
        share = {outcome: rate.value or 0.0 for outcome, rate in match.outcomes.items()}
        lead = match.material_lead or 0.0
        return {
            "material_lead": lead,
            "material_margin": (match.material.interval or (lead, lead))[1] - lead,
            "wins": share["wins"] + share["forfeit_wins"],
            "draws": share["draws"],
            "losses": share["losses"] + share["forfeit_losses"],
            "score": match.score.value or 0.0,
        }
