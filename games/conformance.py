"""`check_game` tests a game against the contract, and explains the first violation."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from llmenv.common.errors import InputError
from llmenv.games import plain
from llmenv.games.adapter import Adapted, adapt
from llmenv.games.game import NO_MOVE, PLAYING, Game
from llmenv.games.history import MARKS
from llmenv.games.plain import Line, NewGame, PlainGame, View
from llmenv.games.state import State
from llmenv.games.styles import Grid

_SAMPLE = 256  # Positions for the checks that go through strings.
_MAX_PLIES = 500


def check_game(game: Game | type[Game] | NewGame, *, games: int = 32, seed: int = 0) -> None:
    """Play random `games`, and raise `InputError` with the first fault found and where it was.

    `game` is a `Game`, or a plain class as `adapt` takes it. The check is of the contract that llmenv
    relies on. It cannot know whether the rules are the ones that you meant.
    """
    if games < 1:
        raise InputError(f"games must be at least 1, not {games}")
    rules: Any = game() if isinstance(game, type) and issubclass(game, Game) else game
    if not isinstance(rules, Game):
        _check_plain(rules, games, seed)
        rules = adapt(rules)
    elif isinstance(rules, Adapted):
        _check_plain(rules.new, games, seed)
    _Checker(rules.to("cpu")).run(games, seed)


def _check_plain(new: NewGame, games: int, seed: int) -> None:
    rng, first = random.Random(seed), plain.look(plain.begin(new), ())
    seen: dict[tuple[str, int], tuple[Line, View]] = {}
    for _ in range(games):
        twin: PlainGame | None = None
        for position, line, view in plain.random_game(new, rng, _MAX_PLIES):
            if plain.look(position, line) != view:
                raise plain.fault(position, line, "asking twice gives two answers: only play() may change the game")
            if plain.look(plain.begin(new), ()) != first:
                cause = "a new game differs from the first: keep the position in __init__, not in the class or a global"
                raise plain.fault(position, line, cause)
            if twin is not None:
                _check_move(twin, line, view)
            other, its_view = seen.setdefault((view.drawing, len(line) % 2), (line, view))
            if its_view.moves != view.moves and its_view.moves and view.moves:
                cause = f"render() is the same as after {' '.join(other)!r}, which has other legal moves"
                raise plain.fault(position, line, f"{cause}: it must show all that the model needs")
            try:
                twin = deepcopy(position)
            except Exception as error:
                raise plain.fault(position, line, f"copy.deepcopy raised {error!r}") from error


def _check_move(twin: PlainGame, line: Line, view: View) -> None:
    """Repeat the last move of `line` on a copy of the position before it."""
    before, returned = plain.look(twin, line[:-1]), deepcopy(twin).play(line[-1])
    if before == view and isinstance(returned, type(twin)):
        raise plain.fault(twin, line, "play() returns a new game, but must change this one in place")
    plain.advance(twin, line[:-1], line[-1])
    if plain.look(twin, line) != view:
        raise plain.fault(twin, line, "the same move on a copy gives another position: a game must not use chance")


class _Checker:
    def __init__(self, game: Game) -> None:
        self.game, self.name = game, getattr(game, "name", type(game).__name__)

    def run(self, games: int, seed: int) -> None:
        self._declarations()
        generator = torch.Generator().manual_seed(seed)
        with self._calling("playing random games"):
            states = self._play(games, generator)
        ended = states.ending.nonzero().flatten()
        self._need(len(ended) > 0, f"none of {games} random games ended within {_MAX_PLIES} plies: set `ending`")
        sample = states.take(torch.cat([torch.randperm(len(states), generator=generator)[:_SAMPLE], ended]))
        with self._calling("writing and reading positions"):
            self._texts(sample)
        with self._calling("playing on some rows, or NO_MOVE, which pads lists of moves and must be harmless"):
            self._rows(sample)
        with self._calling("calling nth, material, gains and cells"):
            self._extras(sample)
        if not self.game.on_host:
            self._on_device(sample)

    def _declarations(self) -> None:
        game = self.game
        for name in ("name", "endings", "max_legal", "plain"):
            self._need(hasattr(game, name), f"the class must set `{name}`")
        self._need(game.endings[:1] == (PLAYING,), "`endings` must be a tuple that starts with PLAYING")
        named = all(each.name and each.value in (-1, 0, 1) for each in game.endings[1:])
        self._need(named, "each ending needs a name, and a value of 1, 0 or -1 for the side to move")
        self._need(game.plain in game.notations, f"`plain` is {game.plain!r}, which is not in `notations`")
        self._need(len(game.formats) > 0, "`formats` is empty")
        for name, style in game.formats.items():
            self._need(style.notation in (None, *game.notations), f"the format {name!r} names an unknown notation")
        for name, notation in game.notations.items():
            self._need(len(notation.words) == len(game.notation().words), "each notation needs a word for each code")
            self._need(notation.words[0] == "", f"the notation {name!r} must start with '', the word for NO_MOVE")
            self._need(len(notation.marks) <= MARKS, f"the notation {name!r} has over {MARKS} marks")
            spaced = any(len(word.split()) > 1 for word in set(notation.words))
            self._need(not spaced, f"a move in the notation {name!r} holds white space, which would end it early")

    def _play(self, games: int, generator: torch.Generator) -> State:
        """Every position of the random games."""
        game = self.game
        states = [game.parse([None] * games)]
        self._shapes(states[0], games, "parse")
        self._need(not states[0].ending.any(), "the game is over in its initial position")
        while len(states) <= _MAX_PLIES and not states[-1].ending.all():
            state = states[-1].take((states[-1].ending == 0).nonzero().flatten())
            self._every(state, state.count > 0, "`count` is 0, but `ending` says that the game goes on")
            untouched = deepcopy(state)
            pick = torch.randint(2**31, (len(state),), generator=generator) % state.count
            move = self._legal(state).gather(1, pick[:, None])
            after = game.play(state, move.squeeze(1))
            self._every(untouched, _same(state, untouched), "play() or legal() changes the state that it is given")
            self._shapes(after, len(state), "play")
            self._every(state, after.ply == state.ply + 1, "play() must add 1 to `ply`")
            known = (after.ending >= 0) & (after.ending < len(game.endings))
            self._every(state, known, "a move gives an unknown `ending`")
            states.append(after)
        return states[0].join(states[1:])

    def _legal(self, state: State) -> Tensor:
        game = self.game
        self._every(state, state.count <= game.max_legal, f"`count` is over `max_legal`, which is {game.max_legal}")
        moves = game.legal(state, game.max_legal)
        self._need(_is(moves, len(state), game.max_legal), "legal() must give int64 [rows, width]")
        listed = torch.arange(game.max_legal) < state.count[:, None]
        self._every(state, (moves != NO_MOVE) == listed, "legal() must list `count` moves, and then NO_MOVE")
        self._every(state, (moves >= 0) & (moves < len(game.notation().words)), "legal() gives a code with no word")
        return moves

    def _shapes(self, state: State, rows: int, method: str) -> None:
        self._need(isinstance(state, State), f"{method}() must return a State")
        for name, field in vars(state).items():
            batched = isinstance(field, Tensor) and field.shape[:1] == (rows,)
            self._need(batched, f"after {method}(), the state's `{name}` is not a tensor with one row for each game")
        for name in ("ply", "count", "mark", "ending"):
            self._need(_is(getattr(state, name), rows), f"after {method}(), `{name}` is not int64 [rows]")

    def _texts(self, state: State) -> None:
        game, texts = self.game, self.game.describe(state)
        self._need(len(texts) == len(state) and all("\n" not in t for t in texts), "describe() must give a line a row")
        self._need(len(game.render(state)) == len(state), "render() must give one string a row")
        for name in game.notations:
            distinct = [len(set(moves)) == len(moves) for moves in game.list_moves(state, name)]
            self._every(state, torch.tensor(distinct), f"two legal moves share a word in the notation {name!r}")
        again = game.parse(texts)
        ours, theirs = (zip(game.describe(s), game.list_moves(s), s.turn.tolist(), strict=True) for s in (state, again))
        agree = torch.tensor([a == b for a, b in zip(ours, theirs, strict=True)])
        self._every(state, agree, "parse() does not give back the position that describe() wrote")

    def _rows(self, state: State) -> None:
        game = self.game
        game.play(state, torch.zeros_like(state.ply))
        state = state.take((state.ending == 0).nonzero().flatten())
        move = game.legal(state, game.max_legal)[:, 0]
        together = game.play(state, move)
        self._every(state, _same(together, game.play(state, move)), "play() uses chance: a move gave two positions")
        rows = torch.arange(min(len(state), 32))
        alone = [game.play(state.take(row), move[row]) for row in rows[:, None]]
        agree = _same(together.take(rows), alone[0].join(alone[1:]))
        self._every(state, agree, "play() gives another result for this row alone than among other rows")

    def _extras(self, state: State) -> None:
        game, state = self.game, state.take((state.ending == 0).nonzero().flatten())
        moves, last = game.legal(state, int(state.count.max())), state.count - 1
        self._every(state, game.nth(state, last) == moves.gather(1, last[:, None])[:, 0], "nth() differs from legal()")
        lead = game.material(state)
        self._need(lead.shape == (len(state),) and lead.dtype == torch.float32, "material() must give float32 [rows]")
        gains = game.gains(state, moves)
        self._need(gains.shape == moves.shape and gains.is_floating_point(), "gains() must give floats [rows, moves]")
        for name, style in game.formats.items():
            if isinstance(style, Grid):
                cells = game.cells(state)
                self._every(state, (cells >= 0) & (cells < len(style.symbols)), f"a cell has no symbol in {name!r}")

    def _on_device(self, state: State) -> None:
        """Check that the rules never read tensors on the host: on the meta device, any read fails."""
        with self._calling("running without reading tensors on the host (set `on_host = True` if the rules must)"):
            game, state = self.game.to("meta"), state.to(torch.device("meta"))
            moves = game.legal(state, game.max_legal)
            game.gains(state, moves)
            game.material(game.play(state, game.nth(state, torch.zeros_like(state.ply))))
            if any(isinstance(style, Grid) for style in game.formats.values()):
                game.cells(state)

    def _need(self, holds: bool, cause: str) -> None:
        if not holds:
            raise InputError(f"{self.name}: {cause}")

    def _every(self, state: State, holds: Tensor, cause: str) -> None:
        """Name the first position whose row of `holds` [B, ...] is not all true."""
        for row in (~holds).nonzero()[:1, 0].tolist():
            raise InputError(f"{self.name}, in {self.game.describe(state)[row]!r}: {cause}")

    @contextmanager
    def _calling(self, task: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"{self.name} raised {error!r} while {task}") from error


def _is(tensor: Tensor, *shape: int) -> bool:
    return isinstance(tensor, Tensor) and tensor.dtype == torch.int64 and tensor.shape == shape


def _same(one: State, other: State) -> Tensor:
    """[B] The rows that agree in every field."""
    fields = zip(vars(one).values(), vars(other).values(), strict=True)
    return torch.cat([(a == b).reshape(len(one), -1) for a, b in fields], 1).all(1)
