"""A batch of games in progress."""

import operator
from collections.abc import Sequence, Sized
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from llmenv.common.errors import InputError
from llmenv.games import history, noise
from llmenv.games.drawing import MOST_GAMES, draw_games
from llmenv.games.game import Game
from llmenv.games.record import Record
from llmenv.games.rows import Batch, Rows
from llmenv.games.starts import Starts
from llmenv.games.state import State
from llmenv.games.stateful import Stateful

_START, _SIDE = -1, -2  # Counters for `noise.mix`. Plies use the others.


class Games(Stateful):
    """One game a row: the position, the moves so far, and how the game stopped.

    Args:
        starts: The pool that each reset draws from.
        seed: One for the batch, or one a row. Rows with equal seeds draw the same starts.
        capacity: The most plies that a game can last after its start.
        in_order: Give row `i` start `i` (wrapping around) instead of a random one.
        compact: Compute only the rows that act (see `Rows`). The default is to do so on the CPU.
    """

    state_fields = ("seeds", "episode", "key", "start", "state", "moves", "played", "side", "resigned", "cut", "paid")

    def __init__(
        self,
        game: Game,
        rows: int,
        starts: Starts | None = None,
        *,
        seed: int | Sequence[int] = 0,
        capacity: int = 1024,
        in_order: bool = False,
        compact: bool | None = None,
    ) -> None:
        self.game, self.device, self.capacity, self.in_order = game, game.device, capacity, in_order
        self.compact = game.on_host or (self.device.type == "cpu" if compact is None else compact)
        self._values = torch.tensor([float(ending.value) for ending in game.endings]).to(self.device)
        zeros = torch.zeros(rows, dtype=torch.int64, device=self.device)
        self.key = self.played = self.start = zeros
        self.side = zeros  # Whose result counts: 0 for the first player.
        self.resigned = self.cut = self.paid = zeros.bool()
        self.moves = torch.zeros(rows, capacity + 1, dtype=torch.int32, device=self.device)
        self._pool_size = 0
        self.seed(seed)
        self.use(Starts.of(game) if starts is None else starts)

    def __len__(self) -> int:
        return self.played.shape[0]

    @classmethod
    def at(cls, starts: Starts, keys: Tensor, capacity: int = 2) -> Self:
        """One game on each of the `starts`, on the CPU, with randomness from `keys` [N]."""
        games = cls(starts.game, len(starts), starts, seed=keys.tolist(), capacity=capacity, in_order=True)
        games.reset(games.live)
        return games

    def _repr_html_(self) -> str:
        rows = list(range(min(len(self), MOST_GAMES)))
        state = self.state.take(torch.tensor(rows, device=self.device))
        lines = [line for _, line in self.lines(rows)]
        return draw_games(self.game, state, lines, self.endings(), self.result(0).tolist())

    def seed(self, seed: int | Sequence[int]) -> None:
        if not isinstance(seed, Sized):
            seed = operator.index(seed)  # NumPy's integers are not ints.
        elif len(seed) != len(self):
            raise InputError(f"got {len(seed)} seeds for {len(self)} games")
        self.seeds = noise.row_seeds(seed, len(self), self.device)
        self.episode = torch.zeros_like(self.seeds)

    def use(self, starts: Starts, *, keep_games: bool = False) -> None:
        """Draw from another pool. Unless told to `keep_games`, this drops those in progress: reset every row next."""
        if starts.game.name != self.game.name:
            raise InputError(f"these starts are positions of {starts.game.name}, not of {self.game.name}")
        if not len(starts):
            raise InputError("the list of starting positions is empty")
        for row in starts.state.ending.nonzero().flatten().tolist():
            position, ending = starts.game.describe(starts.state)[row], int(starts.state.ending[row])
            raise InputError(f"cannot start from {position!r}: the game is over ({self.game.endings[ending].name})")
        rows = torch.arange(len(self), device=self.device)
        if keep_games:  # Their starts stay, after the ones that a reset can draw.
            self._set_pool(starts + self.starts.take(self.start.cpu()), len(starts))
            self.start = len(starts) + rows
        else:
            self._set_pool(starts, len(starts))
            self.start = rows % len(starts)
            self.state = self._pool.take(self.start)
            self.played = torch.zeros_like(self.played)
        self._selected = self._pool, self.start, self._pool  # A state, some of its rows, and their positions.

    def pool_state(self) -> dict[str, Any]:
        """The pool of starts, for a checkpoint. It changes seldom, so it is apart from `state_dict`."""
        return self.starts.to_dict() | {"drawn": int(self._drawn)}

    def load_pool_state(self, saved: dict[str, Any]) -> None:
        self._set_pool(self.starts.from_dict(saved), saved["drawn"])

    def _set_pool(self, starts: Starts, drawn: int) -> None:
        self.starts = starts
        self._drawn = torch.tensor(drawn).to(self.device)
        self._pool_size = max(self._pool_size, 2 ** (drawn + len(self)).bit_length())
        self._pool = self.pool_table(starts.state)
        recent = _last_two(starts.moves, starts.length, starts.moves.new_zeros(len(starts), 2))
        self._pool_recent = self.pool_table(recent)

    def pool_table(self, table: Batch) -> Batch:
        """A table with a row for each start, on the device. With fixed shapes, pools of like size share one."""
        if not self.compact:
            index = torch.arange(self._pool_size) % len(self.starts)
            table = table.take(index) if isinstance(table, State) else table[index]
        return table.to(self.device)

    def rows(self, mask: Tensor) -> Rows:
        return Rows(mask, self.compact)

    def states(self, rows: Rows) -> State:
        """The positions of some rows. One step asks for the same rows several times, so they are remembered."""
        if rows.index is None:
            return self.state
        whole, index, part = self._selected
        if whole is not self.state or not torch.equal(index, rows.index):
            part = rows.take(self.state)
            self._selected = self.state, rows.index, part
        return part

    def reset(self, mask: Tensor) -> None:
        """Start new games where `mask` [B] is true."""
        self.episode = self.episode + mask
        self.key = noise.mix(self.seeds, self.episode)
        if not self.in_order:
            self.start = torch.where(mask, noise.below(noise.mix(self.key, _START), self._drawn), self.start)
        rows = self.rows(mask)
        self.state = rows.put(self.state, self._pool.take(rows.take(self.start)))
        self.side = torch.where(mask, self.state.turn, self.side)
        keep = ~mask
        self.played, self.resigned = self.played * keep, self.resigned & keep
        self.cut, self.paid = self.cut & keep, self.paid & keep

    def play(self, move: Tensor, mask: Tensor) -> None:
        """Make the legal `move` [B] where `mask` [B] is true."""
        rows = self.rows(mask)
        if rows.empty:
            return
        self.state = self.game.play_rows(self.state, move, rows)
        # Rows that do not move write past their last move, which is harmless.
        column, entry = self.played.clamp(max=self.capacity), history.entry(move, self.state.mark)
        if self.compact:
            self.moves.scatter_(1, column[:, None], entry[:, None])
        else:  # The compiler would copy every game's moves for a `scatter_`.
            self.moves[torch.arange(len(self), device=self.device), column] = entry
        self.played = self.played + mask

    def legal(self, rows: Rows) -> Tensor:
        """[R, M] The legal moves of the selected rows, padded with `NO_MOVE`."""
        state = self.states(rows)
        return self.game.all_legal(state) if self.compact else self.game.legal(state, self.game.max_legal)

    def recent(self) -> Tensor:
        """[B, 2] The mover's last move and then the other side's, the start's included. `NO_MOVE` where unknown."""
        return _last_two(self.moves, self.played, self._pool_recent[self.start]).long() // history.MARKS

    def draw(self) -> Tensor:
        """[B] Random bits that depend only on the row's seed, its game and its ply."""
        return noise.mix(self.key, self.played)

    def draw_side(self) -> Tensor:
        """[B] 0 or 1, fixed for each game."""
        return noise.below(noise.mix(self.key, _SIDE), 2)

    def random_moves(self, mask: Tensor) -> Tensor:
        """[B] A uniformly random legal move where `mask` is true."""
        rows = self.rows(mask)
        if rows.empty:
            return torch.zeros_like(self.played)
        return self.game.nth_rows(self.state, noise.below(self.draw(), self.state.count), rows)

    @property
    def terminated(self) -> Tensor:
        """[B] The game has a result."""
        return self.resigned.logical_or(self.state.ending)

    @property
    def live(self) -> Tensor:
        """[B] The game takes another move."""
        return ~(self.terminated | self.cut)

    def result(self, side: Tensor | int) -> Tensor:
        """[B] 1 where `side` has won, −1 where it has lost, and otherwise 0."""
        for_mover = self._values.take(self.state.ending).masked_fill(self.resigned, -1.0)
        return torch.where(self.state.turn == side, for_mover, 0.0 - for_mover)

    def settle(self) -> Tensor:
        """[B] The results, for `side`, of games that have ended since the last call."""
        due, self.paid = ~self.paid, self.terminated
        if self.compact and not self.paid.any():
            return torch.zeros_like(due, dtype=torch.float32)
        return self.result(self.side) * due

    def lines(self, rows: Sequence[int] | None = None) -> list[tuple[str | None, list[int]]]:
        """For each row, its origin and every history entry from there, the start's included."""
        index = torch.arange(len(self)) if rows is None else torch.tensor(rows, dtype=torch.int64)
        starts, played = self.starts.take(self.start.cpu()[index]), self.played.cpu()[index].tolist()
        moves = self.moves[:, : max(played, default=0)].cpu()[index].tolist()
        parts = zip(starts.origins, starts.lines(), moves, played, strict=True)
        return [(origin, opening + row[:length]) for origin, opening, row, length in parts]

    def as_starts(self) -> Starts:
        """The current positions, each with all the moves that led to it."""
        starts = self.starts.take(self.start.cpu())
        played = self.played.cpu()
        own = self.moves[:, : int(played.max())].cpu()
        columns = starts.length[:, None] + torch.arange(own.shape[1])
        moves = pad(starts.moves, (0, own.shape[1])).scatter(1, columns, own)
        return Starts(starts.game, self.state.to(torch.device("cpu")), moves, starts.length + played, starts.origins)

    def records(self, rows: Sequence[int] | None = None) -> list[Record]:
        plain = self.game.notation(self.game.plain)
        return [Record(origin, history.spell(line, plain)) for origin, line in self.lines(rows)]

    def endings(self) -> list[str]:
        """Why each game stopped: a name from `Game.endings`, `forfeit`, `truncated`, or "" if it has not."""
        columns = zip(self.state.ending.tolist(), self.resigned.tolist(), self.cut.tolist(), strict=True)
        return [
            self.game.endings[ending].name or ("forfeit" if resigned else "truncated" if cut else "")
            for ending, resigned, cut in columns
        ]

    def export(self, tags: Sequence[dict[str, str]] | None = None) -> list[str]:
        """Each game in its file format (PGN in chess), with optional `tags` for each."""
        texts = []
        columns = zip(self.records(), self.result(0).tolist(), self.endings(), strict=True)
        for row, (record, result, ending) in enumerate(columns):
            own = ({"Termination": ending} if ending else {}) | (tags[row] if tags else {})
            texts.append(self.game.export(record, None if ending in ("", "truncated") else result, own))
        return texts


def _last_two(moves: Tensor, length: Tensor, earlier: Tensor) -> Tensor:
    """[B, 2] The entries that end each row's first `length` of `moves`, which follow the `earlier` two."""
    columns = length.clamp(max=moves.shape[1])[:, None] + torch.arange(2, device=length.device)
    return torch.cat([earlier, moves], 1).gather(1, columns)
