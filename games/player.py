"""Whatever chooses whole moves."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from llmenv.common.errors import InputError, RunError
from llmenv.games.game import NO_MOVE, Game
from llmenv.games.games import Games
from llmenv.games.record import Record
from llmenv.games.starts import Starts


class Player(Protocol):
    """Whatever chooses whole moves. One that reads tensors on the host sets `on_host = True`."""

    def __call__(self, games: Games, mask: Tensor) -> Tensor:
        """[B] A legal move where `mask` [B] is true, or `NO_MOVE` to resign. Other rows are ignored."""


class Reply(NamedTuple):
    """One try at a move."""

    text: str
    """As the player wrote it."""
    answer: str
    """The part where its format has the move, or all of it if the markers are missing."""
    move: int = NO_MOVE
    """The code, or `NO_MOVE` if the answer is no legal move in the format's notation and markers."""
    error: str | None = None
    """Why the request failed. Then the player has given no answer, legal or not."""


class BasePlayer(ABC):
    """A `Player` with all that evaluation, training and play ask of one, so that none asks what kind it is."""

    on_host = False
    game: Game | None = None
    """The game that it was made for, if it cannot play any."""
    notation: str | None = None
    """Of its answers."""
    batch = 512
    """Rows that it is best given at once."""
    samples = 8
    """First tries that an evaluation asks for in each position, unless told otherwise."""
    settings: tuple[str, ...] = ()
    """The attributes that `configured` may change."""

    @abstractmethod
    def __call__(self, games: Games, mask: Tensor) -> Tensor: ...

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def tries(self) -> int:
        """How many different tries it makes at a move."""
        return 1

    def choose(self, games: Games, mask: Tensor) -> tuple[Tensor, dict[int, str]]:
        """As calling it, but a failed request gives `NO_MOVE` and its cause, by row, instead of raising."""
        return self(games, mask), {}

    def replies(self, games: Games, mask: Tensor, keys: Tensor) -> Iterator[tuple[int, list[Reply]]]:
        """Each row under `mask` as it finishes, with its tries up to the first legal one. `keys` [B] seed them."""
        moves = self(games, mask) * mask
        wrong = (moves != NO_MOVE) & (games.game.all_legal(games.state) != moves[:, None]).all(1)
        if wrong.any():
            raise RunError(
                f"the player chose a move that is not legal in {games.game.describe(games.state)[wrong.int().argmax()]}"
            )
        words = games.game.notation().words
        for row, move in zip(mask.nonzero().flatten().tolist(), moves[mask].tolist(), strict=True):
            yield row, [Reply(words[move], words[move], move)]

    def score_moves(self, starts: Starts, moves: Tensor) -> Tensor:
        """[N, M] How good it finds each of the legal `moves` [N, M], in pawns. −inf for `NO_MOVE`."""
        raise InputError(f"{self.name} cannot score moves: use search or a UCI engine")

    def legal_mass(self, starts: Starts) -> list[float] | None:
        """For each start, the probability that a first try is legal, if that can be computed."""
        return None

    def setup(self) -> dict[str, Any]:
        """What a reader of its results needs to know about it."""
        return {}

    @contextmanager
    def configured(self, **values: Any) -> Iterator[None]:
        """Change `settings` for a while. A value of None, or a setting that it lacks, is passed over."""
        changes = {name: value for name, value in values.items() if value is not None and name in self.settings}
        before = {name: getattr(self, name) for name in changes}
        vars(self).update(changes)
        try:
            yield
        finally:
            vars(self).update(before)

    def close(self) -> None:  # noqa: B027
        """Release any process or connection."""


class Analyst(Protocol):
    """An engine, as a judge of positions."""

    @property
    def name(self) -> str: ...

    def centipawns(self, record: Record, limit: int) -> int:
        """The mover's lead at the end of `record`, within ±`limit`."""

    def chance(self, position: str) -> float:
        """The mover's chance of winning, from 0 to 1."""

    def best_move(self, record: Record) -> str | None: ...

    def close(self) -> None: ...


class _FunctionPlayer(BasePlayer):
    def __init__(self, function: Player) -> None:
        self.function = function
        self.on_host = getattr(function, "on_host", False)
        self.game = getattr(function, "game", None)

    def __call__(self, games: Games, mask: Tensor) -> Tensor:
        return self.function(games, mask)

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)


def as_player(player: Player) -> BasePlayer:
    """A user's function, wrapped once, where it enters."""
    return player if isinstance(player, BasePlayer) else _FunctionPlayer(player)
