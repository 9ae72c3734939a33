"""Reward terms. Each has a name, a weight, and a function of one step of a batch."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from llmenv.common.errors import InputError, RunError
from llmenv.common.quoting import quote
from llmenv.games import history
from llmenv.games.game import NO_MOVE
from llmenv.games.games import Games
from llmenv.games.record import Record
from llmenv.games.rows import Rows
from llmenv.games.starts import Starts
from llmenv.games.state import State
from llmenv.transforms.replies import Replies

POTENTIAL_LIMIT = 30.0
"""In pawns. The potential of a won game, which no position exceeds."""

_NEEDS_EVERY_REPLY = "turn.reply and turn.tokens are only for a function under llmenv.every_reply(f)"


class PlayedMove(NamedTuple):
    """A legal move by the agent, in plain strings. A user's reward function gets one as `turn`."""

    position: str
    """The position before the move: a FEN in chess."""
    move: str
    """The move in the game's readable notation: SAN in chess."""
    next_position: str
    """The position after the move, and before any reply."""
    history: tuple[str, ...]
    """The earlier moves, written as `move` is."""
    record: Record
    """The game up to and including the move."""
    wins: bool
    """Whether the move wins the game."""

    @property
    def reply(self) -> NoReturn:
        raise AttributeError(_NEEDS_EVERY_REPLY)

    @property
    def tokens(self) -> NoReturn:
        raise AttributeError(_NEEDS_EVERY_REPLY)


class AttemptedMove(NamedTuple):
    """A reply by the agent, legal or not. A function under `every_reply` gets one as `turn`."""

    position: str
    move: str | None
    """As in `PlayedMove`, or None if the reply is no legal move."""
    next_position: str | None
    history: tuple[str, ...]
    record: Record
    """The game up to and including the move, if there is one."""
    wins: bool
    reply: str
    """The text, reasoning included."""
    tokens: int | None
    """How many the model sampled for it. None where there is only text, and no tokenizer."""


class Transition(NamedTuple):
    """One step of a batch, from the agent's side. Each tensor is [B]."""

    games: Games
    """The games after the move and any reply."""
    before: State
    played: Tensor
    """The plies that each game had before the move."""
    legal: Tensor
    """The agent made a legal move of its own."""
    changed: Tensor
    """A move was played for it, legal or in place of an illegal one, or its game has just ended."""
    result: Tensor
    """1 or −1 where it has just won or lost."""
    replies: Replies | None = None
    """Those that ended in this step, if a term reads them."""

    @property
    def entry(self) -> Tensor:
        """The move's history entry, and 0 on rows without a `legal` one."""
        column = self.played.clamp(max=self.games.capacity)[:, None]
        return self.games.moves.gather(1, column).squeeze(1).long() * self.legal

    def pay(self, mask: Tensor, reward: Callable[[Rows], Tensor]) -> Tensor:
        """[B] The `reward` of the rows under `mask`, computed only if there are any, and 0 on the others."""
        rows, nothing = self.games.rows(mask), torch.zeros_like(self.result)
        return nothing if rows.empty else rows.put(nothing, reward(rows))

    def on_host(self) -> list[PlayedMove]:
        """The moves of the `legal` rows, in plain strings."""
        game = self.games.game
        index = self.legal.nonzero().flatten()
        before = self.before.take(index)
        after = game.play(before, self.entry[index] // history.MARKS)
        columns = (game.describe(before), game.describe(after), (game.results(after) < 0).tolist())
        return [
            PlayedMove(position, line[-1], following, line[:-1], record, wins)
            for (line, record), position, following, wins in zip(self._lines(index), *columns, strict=True)
        ]

    def attempts(self) -> list[AttemptedMove]:
        """The replies that have ended, in plain strings and in the order of their rows."""
        assert self.replies is not None
        ended, tokens = self.replies.ended, self.replies.tokens
        turns: dict[int, tuple[Any, ...]] = {}
        if rows := self.legal.nonzero().flatten().tolist():
            turns.update(zip(rows, self.on_host(), strict=True))
        if len(index := (ended & ~self.legal).nonzero().flatten()):
            positions = self.games.game.describe(self.before.take(index))
            for row, position, (line, record) in zip(index.tolist(), positions, self._lines(index), strict=True):
                turns[row] = (position, None, None, line, record, False)
        counts = [None] * len(ended) if tokens is None else tokens.tolist()
        return [
            AttemptedMove._make((*turns[row], text, counts[row])) for row, text in sorted(self.replies.texts().items())
        ]

    def _lines(self, index: Tensor) -> list[tuple[tuple[str, ...], Record]]:
        """Some rows' games as readable moves and as records, up to and including a legal move of the agent's."""
        game = self.games.game
        later = (self.games.played - self.played - self.legal.long())[index].tolist()
        found = []
        for (origin, line), count in zip(self.games.lines(index.tolist()), later, strict=True):
            line = line[: len(line) - count]
            record = Record(origin, history.spell(line, game.notation(game.plain)))
            found.append((history.spell(line, game.notation()), record))
        return found


class Term(NamedTuple):
    weight: float
    function: Callable[[Transition], Tensor]
    """Returns [B] rewards, with 0 on the rows that earn nothing."""
    on_host: bool = False
    reads_replies: bool = False

    def __call__(self, step: Transition) -> Tensor:
        return self.weight * self.function(step)


@dataclass(frozen=True)
class EveryReply:
    """A reward function that `every_reply` has marked."""

    function: Callable[[AttemptedMove], float]

    def __call__(self, turn: AttemptedMove) -> float:
        return self.function(turn)


Rewards = Mapping[str, Term | EveryReply | Callable[[PlayedMove], float]]


def every_reply(function: Callable[[AttemptedMove], float]) -> EveryReply:
    """Have a reward function called once for each attempt, legal or not, instead of for each legal move.

    Its `turn` also has `reply` and `tokens`. Where the reply is no legal move, `move` and `next_position` are None.
    """
    if not callable(function):
        raise InputError(f"every_reply takes a function of a turn, not {type(function).__name__}")
    return EveryReply(function)


def result(step: Transition) -> Tensor:
    return step.result


def legal(step: Transition) -> Tensor:
    return step.legal.float()


def material(step: Transition) -> Tensor:
    """The lead gained over a legal move and its reply."""
    games, lead = step.games, step.games.game.material
    gain = step.pay(step.legal, lambda rows: lead(games.states(rows)) - lead(rows.take(step.before)))
    return gain * (1 - 2 * games.side)


def check(step: Transition) -> Tensor:
    """1 for a move that earns a mark: in chess, one that gives check."""
    return (step.entry % history.MARKS > 0).float()


def shaping(step: Transition) -> Tensor:
    """Potential-based shaping: the change over a move and its reply. A finished game has its result × the limit.

    The sum over a game thus depends on its start and its result alone, and no position is worth more than a win.
    """
    games = step.games

    def potential(state: State, rows: Rows) -> Tensor:
        lead = games.game.advantage(state) * torch.where(state.turn == rows.take(games.side), 1, -1)
        return lead.clamp(-POTENTIAL_LIMIT, POTENTIAL_LIMIT)

    def change(rows: Rows) -> Tensor:
        final = POTENTIAL_LIMIT * rows.take(step.result)
        after = torch.where(rows.take(games.terminated), final, potential(games.states(rows), rows))
        return after - potential(rows.take(step.before), rows)

    return step.pay(step.changed, change)


def in_format(step: Transition) -> Tensor:
    """1 for a reply that spells a move where the format has it, whether or not that is legal."""
    assert step.replies is not None
    return step.replies.in_format.float()


def length(step: Transition) -> Tensor:
    """−1 for each token of a reply."""
    assert step.replies is not None
    if step.replies.tokens is None:
        raise InputError("the length reward needs the replies' tokens: in TRL, the column completion_ids")
    return (-step.replies.tokens * step.replies.ended).float()


def host_term(weight: float, judge: Callable[[list[PlayedMove]], Sequence[float]]) -> Term:
    """A term whose `judge` gets the legal moves of a step as strings, and gives a number for each."""
    return Term(weight, lambda step: _spread(step, step.legal, lambda: judge(step.on_host())), on_host=True)


def as_terms(rewards: Rewards) -> dict[str, Term]:
    """Terms by name, with each of a user's `f(turn) -> float` wrapped."""
    if not isinstance(rewards, Mapping) or not all(isinstance(name, str) and name for name in rewards):
        raise InputError('rewards must give each function a name, as in {"knights": f}')
    return {name: each if isinstance(each, Term) else _wrap(name, each) for name, each in rewards.items()}


def refuse_reply_terms(terms: Mapping[str, Term], reason: str) -> None:
    """For whatever judges moves without the replies that gave them."""
    if names := [name for name, term in terms.items() if term.reads_replies]:
        raise InputError(f"the reward {names[0]!r} reads replies, but {reason}")


def judge_moves(
    terms: Mapping[str, Term], starts: Starts, moves: Tensor, replies: Replies | None = None
) -> dict[str, Tensor]:
    """[N] What each term pays for one legal move, or `NO_MOVE`, from each of the `starts`, outside an env."""
    if replies is None:
        refuse_reply_terms(terms, "only moves are judged here")
    games = Games.at(starts, torch.zeros_like(moves))
    played = moves != NO_MOVE
    games.play(moves, played)
    step = Transition(games, starts.state, torch.zeros_like(moves), played, played, games.settle(), replies)
    return {name: term(step) for name, term in terms.items()}


def _wrap(name: str, reward: Callable[[Any], float]) -> Term:
    if not callable(reward):
        raise InputError(f"the reward {name!r} must be a function of a turn, not {type(reward).__name__}")

    def judge(turn: PlayedMove | AttemptedMove) -> float:
        try:
            value = reward(turn)
        except TypeError as error:
            if isinstance(turn, AttemptedMove) and turn.tokens is None:
                error.add_note("turn.tokens is None without TextEnv's tokenizer or TRL's completion_ids")
            raise
        if not isinstance(value, Real) or not math.isfinite(value):
            answer = quote(turn.reply) if isinstance(turn, AttemptedMove) else turn.move
            raise RunError(f"the reward {name!r} gave {value!r} for {answer} in {turn.position}")
        return float(value)

    if not isinstance(reward, EveryReply):
        return host_term(1.0, lambda moves: list(map(judge, moves)))

    def function(step: Transition) -> Tensor:
        assert step.replies is not None
        return _spread(step, step.replies.ended, lambda: list(map(judge, step.attempts())))

    return Term(1.0, function, on_host=True, reads_replies=True)


def _spread(step: Transition, mask: Tensor, judge: Callable[[], Sequence[float]]) -> Tensor:
    """[B] The numbers from `judge` on the rows under `mask`, and 0 on the others. With no such row it is not called."""
    values = torch.zeros_like(step.result)
    if mask.any():
        values[mask] = torch.tensor(judge(), dtype=values.dtype, device=values.device)
    return values
