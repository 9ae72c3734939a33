"""Reward terms. Each has a name, a weight, and a function of one step of a batch."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from llmenv.common.errors import InputError, RunError
from llmenv.games import history
from llmenv.games.games import Games
from llmenv.games.record import Record
from llmenv.games.rows import Rows
from llmenv.games.starts import Starts
from llmenv.games.state import State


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
        replies = (self.games.played - self.played - 1)[index].tolist()
        columns = (game.describe(before), game.describe(after), (game.results(after) < 0).tolist(), replies)
        moves = []
        for (origin, line), position, following, wins, reply in zip(
            self.games.lines(index.tolist()), *columns, strict=True
        ):
            line = line[: len(line) - reply]
            *earlier, move = history.spell(line, game.notation())
            record = Record(origin, history.spell(line, game.notation(game.plain)))
            moves.append(PlayedMove(position, move, following, tuple(earlier), record, wins))
        return moves


class Term(NamedTuple):
    weight: float
    function: Callable[[Transition], Tensor]
    """Returns [B] rewards, with 0 on the rows that earn nothing."""
    on_host: bool = False

    def __call__(self, step: Transition) -> Tensor:
        return self.weight * self.function(step)


Rewards = Mapping[str, Term | Callable[[PlayedMove], float]]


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


def host_term(weight: float, judge: Callable[[list[PlayedMove]], Sequence[float]]) -> Term:
    """A term whose `judge` gets the legal moves of a step as strings, and gives a number for each."""

    def function(step: Transition) -> Tensor:
        values = torch.zeros_like(step.result)
        if step.legal.any():
            values[step.legal] = torch.tensor(judge(step.on_host()), dtype=values.dtype, device=values.device)
        return values

    return Term(weight, function, on_host=True)


def as_terms(rewards: Rewards) -> dict[str, Term]:
    """Terms by name, with each of a user's `f(turn) -> float` wrapped."""
    if not isinstance(rewards, Mapping) or not all(isinstance(name, str) and name for name in rewards):
        raise InputError('rewards must give each function a name, as in {"knights": f}')
    return {name: each if isinstance(each, Term) else _wrap(name, each) for name, each in rewards.items()}


def judge_moves(terms: Mapping[str, Term], starts: Starts, moves: Tensor) -> dict[str, Tensor]:
    """[N] What each term pays for one legal move from each of the `starts`, outside an env."""
    games = Games.at(starts, torch.zeros_like(moves))
    everyone = games.live
    games.play(moves, everyone)
    step = Transition(games, starts.state, torch.zeros_like(moves), everyone, everyone, games.settle())
    return {name: term(step) for name, term in terms.items()}


def _wrap(name: str, reward: Callable[[PlayedMove], float]) -> Term:
    if not callable(reward):
        raise InputError(f"the reward {name!r} must be a function of a turn, not {type(reward).__name__}")

    def judge(turn: PlayedMove) -> float:
        value = reward(turn)
        if not isinstance(value, Real) or not math.isfinite(value):
            raise RunError(f"the reward {name!r} gave {value!r} for {turn.move} in {turn.position}")
        return float(value)

    return host_term(1.0, lambda moves: list(map(judge, moves)))
