"""What to measure, and how."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Literal, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, SkipValidation, model_validator

from llmenv.common.errors import InputError
from llmenv.common.files.text import FilePath
from llmenv.common.limits import MAX_ANSWERS, MAX_GAMES, MAX_MOVES, MAX_ROWS
from llmenv.games.game import Game
from llmenv.games.held_out import names_endgames
from llmenv.games.record import Record
from llmenv.games.starts import Starts
from llmenv.games.task_files import TaskLike
from llmenv.players import PlayerLike, PlayerOptions
from llmenv.transforms.rewards import Rewards, Term, as_terms, refuse_reply_terms


class Settings(PlayerOptions, arbitrary_types_allowed=True):
    """The options of `evaluate` and of `llmenv eval`."""

    game: SkipValidation[str | Game | None] = None
    """The default is the one on the model's card, else chess."""

    positions: SkipValidation[Starts | FilePath | Sequence[str | Record] | None] = None
    """For validity: a file, one position, a list or `endgames`. By default, positions after random play."""
    plies: tuple[NonNegativeInt, Annotated[int, Field(le=10_000)]] | None = None
    """How far into a game the positions lie. The default is 0–80 for random play, and anywhere in a file's games."""
    samples: Annotated[int, Field(ge=0, le=MAX_ANSWERS)] | None = None
    """First tries in each position: by default 8, or 1 for an engine or an endpoint. With 0, skip validity."""
    limit: PositiveInt | None = None
    """The most positions, puzzles, and questions of a file. The default is all that a file lists, or 200 from games."""

    task: SkipValidation[Sequence[TaskLike]] = ()
    """Tasks for a language model: names, files or `Task`s. All but files are asked in the positions for validity."""
    task_tokens: Annotated[int, Field(ge=1, le=2**20)] = 512
    """The room for an answer to a task, beside the budget for reasoning. A chat endpoint keeps its own limit."""

    games: Annotated[int, Field(ge=0, le=MAX_GAMES)] = 0
    opponent: SkipValidation[PlayerLike] = "random"
    openings: FilePath | None = None
    """A file that games start from, or `endgames`. By default they start after four random plies."""
    color: Literal["alternate", "mover"] = Field(
        default_factory=lambda given: "mover" if names_endgames(given.get("openings")) else "alternate"
    )
    """The player takes each side of an opening in turn, or always the side to move, as by default in `endgames`."""
    max_moves: Annotated[int, Field(ge=1, le=MAX_MOVES)] = 200
    """The player's moves before a game is truncated."""
    puzzles: FilePath | None = None
    """A file of puzzles, or `endgames` for mates in one."""
    puzzle_samples: Annotated[int, Field(ge=1, le=10_000)] = 1
    """Tries of each puzzle, for pass@k."""
    engine: str | None = None
    """A UCI engine that measures centipawn loss and accuracy, as in `stockfish,depth=10`."""

    rewards: SkipValidation[Rewards | None] = None
    """Functions `f(turn) -> float` by name, as in `train`. Each is averaged over legal first tries, and over games."""
    save_answers: FilePath | None = None
    save_games: FilePath | None = None
    report: FilePath | None = None
    max_cost: Annotated[float, Field(gt=0, allow_inf_nan=True)] | None = None
    """Stop asking once endpoints with prices have cost this much."""
    strict: bool = False
    """Stop at a bad record in a file, instead of skipping it."""
    device: str | torch.device = "cpu"
    batch: Annotated[int, Field(ge=1, le=MAX_ROWS)] | None = None
    """Rows that are played at once. The default is 64 for a large model on the CPU, and otherwise 512."""
    seed: int = 0
    progress: bool = False
    """Show progress bars on a terminal's stderr."""

    @cached_property
    def terms(self) -> dict[str, Term]:
        return as_terms({} if self.rewards is None else self.rewards)

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        refuse_reply_terms(self.terms, "an evaluation rewards only legal moves: give a plain function")
        if self.plies is not None and self.plies[0] > self.plies[1]:
            raise InputError(f"plies must go from low to high, not {self.plies[0]}–{self.plies[1]}")
        if self.samples == 0 and not (self.games or self.puzzles or self.task):
            raise InputError("with 0 samples, no games, no puzzles and no task there is nothing to measure")
        if self.samples == 0 and (self.save_answers or (self.positions is not None and not self.task)):
            raise InputError("positions and saved answers need at least 1 sample")
        if self.puzzle_samples > 1 and not self.puzzles:
            raise InputError("puzzle samples need a file of puzzles, as in --puzzles FILE")
        if not self.games and (self.save_games or self.openings or self.opponent != "random"):
            raise InputError("an opponent, openings and saved games need a number of games, as in --games 20")
        return self
