"""A run's training positions."""

from copy import copy
from dataclasses import replace
from enum import IntEnum
from pathlib import Path

import torch
from torch import Tensor

from llmenv.common.errors import InputError
from llmenv.common.files.skips import Skips
from llmenv.games import noise
from llmenv.games.game import NO_MOVE, Game
from llmenv.games.games import Games
from llmenv.games.held_out import is_held_out
from llmenv.games.noise import derive
from llmenv.games.starts import Starts, winning_moves
from llmenv.policies.players import GreedyPlayer
from llmenv.training.config.settings import PositionsConfig

_FROM_FILE = 32_768  # Positions kept from a file: a uniform sample, if it has more.
_DRAWS = 64  # Of a pool, until one has a position that is not held out.


class Purpose(IntEnum):
    """Counters for `derive`. Stored runs depend on their values."""

    WARMUP = 0
    POOL = 1
    GAMES = 2
    SHUFFLE = 3
    COMPLETIONS = 4


class Pools:
    """Makes a pool of starts for each seed: from random play, from a file, or a mix.

    Args:
        given: Starts in place of those of `positions.file`.
        ratings: [N] Those of the `given` starts, or −1.
    """

    def __init__(
        self,
        game: Game,
        config: PositionsConfig,
        skips: Skips,
        given: Starts | None = None,
        ratings: Tensor | None = None,
    ) -> None:
        self.ratings = ratings
        self.game = game
        self.config = config
        self.given = given
        if given is None and config.file:
            self.given = Starts.from_file(game, Path(config.file), plies=config.plies, count=_FROM_FILE, skips=skips)
        self.measured = torch.zeros(0, dtype=torch.int64)
        """Fingerprints of the puzzles and won endings that the run is measured on. Nothing may be learned there."""
        self._released = self.measured  # Those of held-out positions that may be drawn.

    def hold_out(self, measured: Tensor, positions: Starts) -> None:
        """Keep the `measured` fingerprints out of every pool.

        If all of the file's positions are held out, allow the others that are not among the run's `positions`.
        """
        self.measured = measured
        if self.given is not None and is_held_out(self.given).all():
            game = self.given.game
            keys = game.fingerprint(self.given.state)
            self._released = keys[~torch.isin(keys, game.fingerprint(positions.state))]

    def in_stage(self, number: int) -> "Pools":
        """The pools of one of `positions.stages`, counted from 1."""
        pools = copy(self)
        pools.config = self.config.in_stage(number)
        return pools

    def summary(self, origin: str | None = None) -> str:
        """One line on how many of the file's positions are used. `origin` says how the `given` starts were chosen."""
        assert self.given is not None
        low, high = self.config.plies
        origin = origin or f"a uniform sample of at most {_FROM_FILE:,}; of whole games, plies {low}–{high}"
        held_out = int((~self.usable(self.given)).sum())
        return f"Starts: {len(self.given):,} positions of the file ({origin}), {held_out:,} of them held out."

    def draw(self, seed: int, count: int | None = None) -> Starts:
        """About `count` starts, or `positions.count`: those that are held out are dropped."""
        for attempt in range(_DRAWS):
            pool = self._mix(derive(seed, -attempt) if attempt else seed, count or self.config.count)
            if (usable := self.usable(pool)).any():
                return pool.where(usable)
        raise InputError("every start is held out to measure the run: add positions, or change evaluation.plies")

    def usable(self, starts: Starts) -> Tensor:
        """[N] Whether each start may be trained on."""
        keys = starts.game.fingerprint(starts.state)
        return (~is_held_out(starts) | torch.isin(keys, self._released)) & ~torch.isin(keys, self.measured)

    def _mix(self, seed: int, count: int) -> Starts:
        config = self.config
        given = 0 if self.given is None else round(count * (1 - config.random_share))
        parts = [self._played(count - given, derive(seed, 0))] if given < count else []
        if self.given is not None and given:
            rows = self._in_band(self.given)
            picks = rows[torch.randint(len(rows), (given,), generator=torch.Generator().manual_seed(derive(seed, 1)))]
            parts.append(self.given.take(picks).play_on(config.random_plies, seed=derive(seed, 2)))
        return sum(parts[1:], parts[0])

    def _in_band(self, given: Starts) -> Tensor:
        """The rows of the `given` starts whose rating is within `positions.rating`."""
        if self.ratings is None or self.config.rating is None:
            return torch.arange(len(given))
        low, high = self.config.rating
        rows = ((self.ratings >= low) & (self.ratings <= high) & self.usable(given)).nonzero().flatten()
        if not len(rows):
            raise InputError(f"{self.config.file} has no puzzle to train on that is rated from {low} to {high}")
        return rows

    def _played(self, count: int, seed: int) -> Starts:
        config = self.config
        shares = (config.greedy_share, config.winning_share, config.mate_share)
        greedy, winning, mates = (round(count * share) for share in shares)
        # Mates come first, so that they can replace some of a recipe's won endings.
        endgames = min(round(count * (config.endgame_share + config.mate_share)), count) - mates
        kinds = [(Starts.endgames, endgames), (Starts.mates, mates)]
        endings = [draw(self.game, count=size, seed=seed) for draw, size in kinds if size]
        if endgames + mates == count:
            return sum(endings[1:], endings[0])
        rest = max(1, count - greedy - winning - endgames - mates)
        pool = sum(endings, Starts.random(self.game, config.plies, count=rest, seed=seed))
        for number, (size, wins) in enumerate([(greedy, False), (winning, True)]):
            if size and (found := self._from_greedy_games(size, derive(seed, number), wins)) is not None:
                pool += found
        return pool

    def _from_greedy_games(self, count: int, seed: int, winning: bool) -> Starts | None:
        """Positions that the greedy player meets against a random one, or those that it can win at once."""
        low, high = self.config.plies
        games = Games(self.game.to("cpu"), max(16, count // (2 if winning else 8)), seed=seed, capacity=high + 1)
        games.reset(~games.cut)
        side, origin, parts = games.draw_side(), games.as_starts(), []
        for ply in range(high + 1):
            ours = games.live & (games.state.turn == side)
            sampled = noise.below(noise.mix(games.draw(), 3), high // 16 + 1) == 0  # Some eight a game.
            keep = _can_win(games, ours) if winning else ours & sampled
            if ply >= low and keep.any():
                now = replace(origin, state=games.state, moves=games.moves[:, :ply], length=games.played)
                parts.append(now.where(keep))
            move = torch.where(ours, GreedyPlayer()(games, ours), games.random_moves(games.live & ~ours))
            games.play(move, games.live)
        if not parts:
            return None
        found = sum(parts[1:], parts[0])
        order = torch.randperm(max(count, len(found)), generator=torch.Generator().manual_seed(seed))
        return found.take(order[:count] % len(found))


def _can_win(games: Games, mask: Tensor) -> Tensor:
    rows = games.rows(mask)
    if rows.empty:
        return mask
    return rows.put(mask, winning_moves(games.game, rows.take(games.state)) != NO_MOVE)
