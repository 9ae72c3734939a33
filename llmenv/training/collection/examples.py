"""Training data for the warm-up: positions, each with a target distribution over its moves."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property
from hashlib import blake2b
from pathlib import Path
from sys import intern
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from llmenv.common.errors import InputError
from llmenv.common.files.records import sample
from llmenv.common.files.skips import Skips
from llmenv.common.sampling import reservoir
from llmenv.games import noise
from llmenv.games.game import NO_MOVE, Game
from llmenv.games.games import Games
from llmenv.games.history import MARKS
from llmenv.games.match import take_turn
from llmenv.games.player import BasePlayer
from llmenv.games.puzzle import Puzzle
from llmenv.games.record import Record
from llmenv.games.starts import Starts
from llmenv.games.stateful import Stateful
from llmenv.policies.players import pick_best
from llmenv.prompting.exchange import Encoded
from llmenv.training.collection.positions import Pools
from llmenv.training.config.settings import WarmupConfig

MAX_GAMES = 200_000
"""Games or puzzles kept from a file: a uniform sample, if it has more."""
_RUN = 16  # Consecutive positions of a game, which share one pass in a transcript format.
_MOVES_A_DRAW = 8


class Targets(NamedTuple):
    starts: Starts  # [N]
    moves: Tensor  # [N, M]
    shares: Tensor  # [N, M]

    def where(self, mask: Tensor) -> "Targets":
        return Targets(self.starts.where(mask), self.moves[mask], self.shares[mask])

    def draw_moves(self, keys: Tensor) -> Tensor:
        """[N] A move for each position, as likely as its share, from random `keys` [N]."""
        gumbel = -(-noise.uniform(noise.mix(keys[:, None], self.moves)).log()).log()
        return pick_best(self.moves, self.shares.log() + gumbel, keys)


class TargetSource(Stateful, ABC):
    """Draws batches of warm-up targets. Most sources depend on the seed alone, and have no state to save."""

    @abstractmethod
    def draw(self, seed: int) -> Targets | list[Encoded]: ...

    def summary(self) -> str:
        """What to tell the user of a file's examples. Generated ones need nothing."""
        return ""

    @cached_property
    def tokens(self) -> set[int]:
        """The tokens that a model is likely to write once it has learnt this text."""
        return set()


class Excerpt(NamedTuple):
    record: Record
    plies: range
    """The indices of the moves to teach."""


class GameFile(TargetSource):
    """Targets from a file: the moves of its distinct games, or its puzzles' solutions. One in twenty is held out."""

    def __init__(self, game: Game, path: Path, pools: Pools, in_runs: bool, skips: Skips) -> None:
        self.game = game
        self.path = path
        self.pools = pools
        self.run = _RUN if in_runs else 1
        self.repeats = 0
        first, whole_game = next(game.read(path, Skips(skips.strict)), (Record(), True))
        # A puzzle is read as a position and at most the opponent's move, which is the mistake to punish.
        self.puzzles = not whole_game and first.start is not None and len(first.moves) <= 1
        if self.puzzles:
            lines = (_solution(puzzle) for puzzle in sample(game.read_puzzles(path, skips), MAX_GAMES, seed=0))
        else:
            lines = (Excerpt(record, range(len(record.moves))) for record, _ in game.read(path, skips))
        games = reservoir(self._distinct(lines), MAX_GAMES, seed=0)
        self.train = [line for line, held_out in games if not held_out]
        self.held_out = [line for line, held_out in games if held_out]
        if not self.train:
            self.train, self.held_out = self.held_out, []
        if not self.train:
            raise InputError(f"{path}: warmup.file needs games with moves, puzzles with solutions, or completions")

    def draw(self, seed: int) -> Targets:
        targets = self.sample(self.train, self.pools.config.count, seed)
        if not (usable := self.pools.usable(targets.starts)).any():
            raise InputError(f"{self.path}: every position that was drawn from it is held out to measure the run")
        return targets.where(usable)

    def summary(self) -> str:
        kind = "puzzles" if self.puzzles else "games"
        return (
            f"Warm-up on {len(self.train):,} {kind}; {len(self.held_out):,} held out, "
            f"{self.repeats:,} repeats dropped. A file of over {MAX_GAMES:,} is sampled uniformly."
        )

    def sample(self, lines: list[Excerpt], count: int, seed: int) -> Targets:
        rng = random.Random(seed)
        cuts: list[Record] = []
        while len(cuts) < count:
            record, taught = rng.choice(lines)
            first = rng.randrange(1 - self.run, len(taught))
            plies = taught[max(first, 0) : first + self.run]
            cuts += [Record(record.start, record.moves[: ply + 1]) for ply in plies]
        played = Starts.of(self.game, cuts)
        moves = played.moves.gather(1, played.length[:, None] - 1).long() // MARKS
        starts = Starts.of(self.game, [Record(cut.start, cut.moves[:-1]) for cut in cuts])
        return Targets(starts, moves, torch.ones(moves.shape))

    def _distinct(self, lines: Iterable[Excerpt]) -> Iterator[tuple[Excerpt, bool]]:
        seen = set()
        for record, plies in lines:
            digest = blake2b(repr(record).encode(), digest_size=8).digest()
            self.repeats += digest in seen
            if digest not in seen and plies:
                seen.add(digest)
                line = Excerpt(Record(record.start, tuple(map(intern, record.moves))), plies)
                yield line, int.from_bytes(digest) % 20 == 0


def _solution(puzzle: Puzzle) -> Excerpt:
    start, before = puzzle.position
    moves = before + (puzzle.solution or tuple(sorted(puzzle.best)[:1]))
    return Excerpt(Record(start, moves), range(len(before), len(moves), 2))


class ScoredPositions(TargetSource):
    """Targets over all legal moves of a pool's starts: by a `teacher`'s scores, by `warmup.greed`, or uniform."""

    def __init__(self, config: WarmupConfig, pools: Pools, teacher: BasePlayer | None) -> None:
        self.config = config
        self.pools = pools
        self.teacher = teacher

    def draw(self, seed: int) -> Targets:
        starts = self.pools.draw(seed)
        return self.label(starts.take(_shuffled(len(starts), seed)))

    def label(self, starts: Starts) -> Targets:
        moves = starts.game.all_legal(starts.state)
        logits = torch.zeros(moves.shape)
        if self.teacher is not None:
            logits = self.teacher.score_moves(starts, moves) / self.config.temperature
        elif self.config.greed:
            logits = self.config.greed * _gains(starts, moves)
        return Targets(starts, moves, logits.masked_fill(moves == NO_MOVE, -torch.inf).softmax(1))


class ScoredGames(ScoredPositions):
    """Scored positions along games. The `student` plays a share of the games, and the rest follow the targets."""

    def __init__(
        self,
        config: WarmupConfig,
        pools: Pools,
        teacher: BasePlayer | None,
        student: BasePlayer,
        opponent: BasePlayer,
        seed: int,
    ) -> None:
        super().__init__(config, pools, teacher)
        self.student = student
        self.opponent = opponent
        rows = max(1, pools.config.count // _MOVES_A_DRAW)
        self.games = Games(pools.game.to("cpu"), rows, pools.draw(seed), seed=seed, capacity=2 * config.moves + 2)
        self.games.reset(self.games.live)
        self._own = torch.arange(rows) < config.own_share * rows

    def draw(self, seed: int) -> Targets:
        self.games.use(self.pools.draw(seed, len(self.games)), keep_games=True)
        starts, moves, shares = zip(*(self._step() for _ in range(_MOVES_A_DRAW)), strict=True)
        order = _shuffled(len(self.games) * _MOVES_A_DRAW, seed)
        targets = Targets(sum(starts[1:], starts[0]).take(order), _join(moves)[order], _join(shares)[order])
        # Games can pass through the positions that the run is measured on.
        return targets.where(~torch.isin(targets.starts.game.fingerprint(targets.starts.state), self.pools.measured))

    def state_dict(self) -> dict[str, Any]:
        return {"starts": self.games.pool_state(), "games": self.games.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.games.load_pool_state(state["starts"])
        self.games.load_state_dict(TensorDict(state["games"]).cpu().to_dict())

    def _step(self) -> Targets:
        games = self.games
        targets = self.label(games.as_starts())
        moves = targets.draw_moves(games.draw())
        if self._own.any():
            moves = torch.where(self._own, self.student(games, self._own), moves)
        take_turn(games, lambda *_: moves, games.live)
        if games.live.any():
            take_turn(games, self.opponent, games.live)
        games.reset(~games.live | (games.played >= 2 * self.config.moves))
        return targets


def _gains(starts: Starts, moves: Tensor) -> Tensor:
    """[N, M] What each move gains at once: material, a check, or the game. A draw loses any lead."""
    game = starts.game.without_claims()
    row, column = (moves != NO_MOVE).nonzero(as_tuple=True)
    after = game.play(starts.state.take(row), moves[row, column])
    value = -game.results(after)
    gains = game.gains(starts.state, moves).float().sqrt()
    gains[row, column] += (after.mark > 0) * 0.5 + 4 * value - 4.0 * ((after.ending != 0) & (value == 0))
    return gains


def _shuffled(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def _join(parts: tuple[Tensor, ...]) -> Tensor:
    """Rows of different widths, padded with 0."""
    return pad_sequence([part.T for part in parts]).permute(1, 2, 0).flatten(0, 1)
