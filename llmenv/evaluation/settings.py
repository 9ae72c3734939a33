"""What to measure, and how."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

import torch

from llmenv.common.errors import InputError
from llmenv.common.files.text import FilePath
from llmenv.common.limits import MAX_ANSWERS, MAX_GAMES, MAX_MOVES, MAX_ROWS
from llmenv.games.game import Game
from llmenv.games.record import Record
from llmenv.games.starts import Starts
from llmenv.games.styles import Style
from llmenv.players import PlayerLike
from llmenv.prompts import PROMPT_OPTIONS
from llmenv.transforms.rewards import Rewards, Term, as_terms

_COUNTS = {
    "samples": (0, MAX_ANSWERS),
    "limit": (1, math.inf),
    "attempts": (1, math.inf),
    "games": (0, MAX_GAMES),
    "max_moves": (1, MAX_MOVES),
    "batch": (1, MAX_ROWS),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `evaluate` and of `llmenv eval`."""

    game: str | Game | None = None
    """The default is the one on the model's card, else chess."""
    format: str | Style | None = None
    """This and the next nine set a language model's prompt, as in `find_player`."""
    template: str | None = None
    answer: str | None = None
    reasoning: int | None = None
    list_moves: bool = False
    system: str | None = None
    turns: int | None = None
    follow_up: str | None = None
    feedback: bool | str | None = None
    chat_options: Mapping[str, Any] | None = None
    temperature: float | None = None
    """The default is 1, or that of a ready-made player."""
    attempts: int | None = None
    """Tries at a move before it counts as failed or forfeits a game. The default is 5, or the player's."""
    legal_only: bool = False
    """Hold local models to legal moves in games and puzzles. Validity always has the whole vocabulary."""

    positions: Starts | FilePath | Sequence[str | Record] | None = None
    """For validity: a file, one position or a list. By default, positions after random play."""
    plies: tuple[int, int] | None = None
    """How far into a game the positions lie. The default is 0–80 for random play, and anywhere in a file's games."""
    samples: int | None = None
    """First tries in each position: by default 8, or 1 for an engine or an endpoint. With 0, skip validity."""
    limit: int | None = None
    """The most positions, and the most puzzles. The default is all that a file lists, or 200 from games."""

    games: int = 0
    opponent: PlayerLike = "random"
    openings: FilePath | None = None
    """A file that games start from. By default they start after four random plies."""
    color: Literal["alternate", "mover"] = "alternate"
    """The player takes each side of an opening in turn, or always the side that is to move."""
    max_moves: int = 200
    """The player's moves before a game is truncated."""
    puzzles: FilePath | None = None
    engine: str | None = None
    """A UCI engine that measures centipawn loss, as in `stockfish,depth=10`."""

    rewards: Rewards | None = None
    """Functions `f(turn) -> float` by name, as in `train`. Each is averaged over legal first tries, and over games."""
    save_answers: FilePath | None = None
    save_games: FilePath | None = None
    report: FilePath | None = None
    max_cost: float | None = None
    """Stop asking once endpoints with prices have cost this much."""
    strict: bool = False
    """Stop at a bad record in a file, instead of skipping it."""
    device: str | torch.device = "cpu"
    batch: int | None = None
    """Rows that are played at once. The default is 64 for a large model on the CPU, and otherwise 512."""
    seed: int = 0
    progress: bool = False
    """Show progress bars on a terminal's stderr."""

    terms: dict[str, Term] = field(init=False)

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Settings":
        known = [each.name for each in fields(cls) if each.init]
        if unknown := options.keys() - known:
            raise InputError(f"unknown option {min(unknown)!r}: there are {', '.join(known)}")
        return cls(**options)

    @property
    def prompt(self) -> dict[str, Any]:
        """The options of `find_player` that are set."""
        return {name: value for name in PROMPT_OPTIONS if (value := getattr(self, name)) is not None}

    def __post_init__(self) -> None:
        object.__setattr__(self, "terms", as_terms({} if self.rewards is None else self.rewards))
        for name, (least, most) in _COUNTS.items():
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int) or value < least):
                raise InputError(f"{name} must be a whole number from {least} up, not {value!r}")
            if value is not None and value > most:
                raise InputError(f"{name} is {value:,}, over the limit of {most:,}")
        if self.max_cost is not None and not self.max_cost > 0:
            raise InputError(f"max_cost must be above 0, not {self.max_cost}")
        if self.temperature is not None and not 0 <= self.temperature < float("inf"):
            raise InputError(f"the temperature must be 0 or more, not {self.temperature}")
        if self.plies is not None and not 0 <= self.plies[0] <= self.plies[1] <= 10_000:
            raise InputError(f"plies must go from low to high within 0–10,000, not {self.plies[0]}–{self.plies[1]}")
        if self.color not in ("alternate", "mover"):
            raise InputError(f"color must be alternate or mover, not {self.color!r}")
        if self.samples == 0 and not (self.games or self.puzzles):
            raise InputError("with 0 samples, no games and no puzzles there is nothing to measure")
        if self.samples == 0 and (self.save_answers or self.positions is not None):
            raise InputError("positions and saved answers need at least 1 sample")
        if not self.games and (self.save_games or self.openings or self.opponent != "random"):
            raise InputError("an opponent, openings and saved games need a number of games, as in --games 20")
