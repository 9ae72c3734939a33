"""One game between two seats, with moves that can be taken back."""

import random
from collections.abc import Sequence

import torch

from llmenv.common.errors import InputError
from llmenv.games import history
from llmenv.games.game import Game
from llmenv.games.games import Games
from llmenv.games.record import Record
from llmenv.games.starts import Starts

ONE_ROW = torch.ones(1, dtype=torch.bool)


class Table:
    """One game of any `Game`, from `start` (a FEN in chess) or the initial position. `seed` makes it repeatable."""

    def __init__(self, game: Game, start: str | None = None, seed: int | None = None) -> None:
        self.game, self._random = game, random.Random(seed)
        self.restart(start)

    def restart(self, start: str | None) -> None:
        """Begin a new game. A start that is unusable or already over leaves the old one as it is."""
        first = Starts.of(self.game, [start])
        Games(self.game, 1, first)  # It refuses a game that is over.
        self.positions = [first]
        """The start, and the position after each move."""
        self.resigned: int | None = None

    @property
    def position(self) -> Starts:
        return self.positions[-1]

    @property
    def played(self) -> int:
        return len(self.positions) - 1

    @property
    def turn(self) -> int:
        return int(self.position.state.turn)

    @property
    def over(self) -> bool:
        return self.resigned is not None or bool(self.position.state.ending)

    @property
    def record(self) -> Record:
        return self.position.records()[0]

    @property
    def moves(self) -> tuple[str, ...]:
        """The moves in the game's readable notation: SAN in chess."""
        return history.spell(self.position.lines()[0], self.game.notation())

    @property
    def result(self) -> float | None:
        """The first player's result, or None while the game goes on."""
        if not self.over:
            return None
        if self.resigned is not None:
            return 1 if self.resigned else -1
        return self.game.endings[int(self.position.state.ending)].value * (-1 if self.turn else 1)

    @property
    def outcome(self) -> str:
        """The result and its reason in words, or "" while the game goes on."""
        if (result := self.result) is None:
            return ""
        verdict = f"{self.game.sides[result < 0].capitalize()} wins" if result else "Draw"
        return f"{verdict} by {self._reason()}"

    def games(self) -> Games:
        """The game for a player to look at: a copy, with fresh randomness."""
        games = Games(self.game, 1, self.position, seed=self._random.getrandbits(62), capacity=1)
        games.reset(ONE_ROW)
        return games

    def play(self, text: str) -> None:
        """Make the move that a person typed. If it is not legal, `InputError` says why."""
        games = Games(self.game, 1, self.position, capacity=1)
        games.play(torch.tensor([self.game.read_move(self.position.state, text)]), ONE_ROW)
        self.follow(games)

    def follow(self, games: Games) -> None:
        """Take over the move or the resignation from a copy that `games` gave."""
        if games.resigned:
            self.resigned = self.turn
        else:
            self.positions.append(games.as_starts())

    def rewind(self, played: int) -> None:
        """Go back to when that many moves had been made."""
        del self.positions[played + 1 :]
        self.resigned = None

    def take_back(self, side: int | None) -> None:
        """Go back to before `side` last moved or resigned. With None, go back one move."""
        if self.resigned is not None and side in (None, self.resigned):
            self.resigned = None
            return
        earlier = [n for n, each in enumerate(self.positions[:-1]) if side in (None, int(each.state.turn))]
        if not earlier:
            raise InputError("There is no move to take back.")
        self.rewind(earlier[-1])

    def export(self, names: Sequence[str]) -> str:
        """The game in its file format, with the players' `names` by side."""
        tags = {side.capitalize(): name for side, name in zip(self.game.sides, names, strict=True)}
        return self.game.export(self.record, self.result, tags | ({"Termination": self._reason()} if self.over else {}))

    def _reason(self) -> str:
        return "resignation" if self.resigned is not None else self.game.endings[int(self.position.state.ending)].name
