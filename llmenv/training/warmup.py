"""Supervised warm-up: on every legal move of a position, or on the moves of the user's games."""

import random
from hashlib import blake2b
from pathlib import Path
from sys import intern
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from llmenv.games.errors import InputError
from llmenv.games.files.skips import Skips
from llmenv.games.game import NO_MOVE, Game
from llmenv.games.games import Games
from llmenv.games.history import MARKS
from llmenv.games.record import Record
from llmenv.games.starts import Starts
from llmenv.games.styles import Style, Template
from llmenv.policies.lm.forest import Forest
from llmenv.policies.lm.sampling import Sampling
from llmenv.policies.lm.scoring import Scored, Steps
from llmenv.training.learner import Learner
from llmenv.training.positions import Pools, derive
from llmenv.training.settings import Warmup
from llmenv.transforms.formats import make_format
from llmenv.transforms.vocabulary import Tokenizer

MAX_GAMES = 200_000
"""Games kept from a file: an even sample, if it has more."""
_ENDINGS = 3  # Moves a position whose end token is taught. It is easily learnt, and costs a node each.
_RUN = 16  # Consecutive positions of a game, which share one pass in a transcript format.


class Lessons(NamedTuple):
    """Prompts, each with the share of the probability that each answer should get."""

    prompts: Tensor  # [N, W]
    sizes: Tensor  # [N]
    words: Tensor  # [N, M]
    shares: Tensor  # [N, M]

    def take(self, index: Tensor) -> "Lessons":
        return Lessons(*(column[index] for column in self))


class GameFile:
    """A file's distinct games. One in twenty is held out, whole."""

    def __init__(self, game: Game, path: Path, skips: Skips) -> None:
        self.train: list[Record] = []
        self.held_out: list[Record] = []
        self.repeats, seen, rng = 0, set[bytes](), random.Random(0)
        for record, _ in game.read(path, skips):
            digest = blake2b(repr(record).encode(), digest_size=8).digest()
            self.repeats += digest in seen
            if digest not in seen and record.moves:
                seen.add(digest)
                part = self.held_out if int.from_bytes(digest) % 20 == 0 else self.train
                slot = len(part) if len(part) < MAX_GAMES else rng.randrange(len(seen))
                if slot < MAX_GAMES:
                    part[slot : slot + 1] = [Record(record.start, tuple(map(intern, record.moves)))]
        if not self.train:
            self.train, self.held_out = self.held_out, []
        if not self.train:
            raise InputError(f"{path}: warmup.file needs games with moves")


class Teacher:
    """Makes lessons and takes gradient steps on them."""

    def __init__(
        self, settings: Warmup, learner: Learner, pools: Pools, tokenizer: Tokenizer, style: Style, skips: Skips
    ) -> None:
        self.settings, self.learner, self.pools, self.tokenizer, self.style = settings, learner, pools, tokenizer, style
        self.game = pools.game.without_claims().to("cpu")
        self.games = GameFile(self.game, Path(settings.file), skips) if settings.file else None
        writing = make_format(Games(self.game, 1), tokenizer, style)
        self.lexicon, self.grows = writing.reader.lexicon, writing.grows
        self.sampling = Sampling(learner.model, self.lexicon, temperature=1.0, legal_only=False)
        reasons = isinstance(style, Template) and style.reasoning
        opener = self.lexicon.vocabulary.encode([style.opener])[0] if reasons else []  # type: ignore[union-attr]
        self._spellings = [opener + [t for t in row if t >= 0] for row in self.lexicon.spellings[:, 0].tolist()]
        self._end = [] if self.lexicon.closer else [self.lexicon.tokens[self.lexicon.end_column]]
        self._pool: tuple[int, Lessons] | None = None

    def teach(self, step: int, lr: float, seed: int) -> dict[str, float]:
        """One gradient step. Its lessons depend only on `step` and `seed`."""
        size = self.settings.batch
        number, place = divmod(step, max(1, self.pools.settings.count * 3 // 4 // size))
        if self._pool is None or self._pool[0] != number:
            self._pool = number, self._draw(derive(seed, number))
        lessons = self._pool[1]
        steps = self._arrange(lessons.take((place * size + torch.arange(size)) % len(lessons.sizes)), step)
        weight = steps.data["weight"]

        def loss(scored: Scored) -> dict[str, Tensor]:
            return {"loss": -(scored.log_prob * weight[scored.index]).sum()}

        means = self.learner.accumulate(steps, self.sampling, range(len(steps.forest.trees)), loss)
        norm = self.learner.step(lr, means["loss"])
        (total,) = self.learner.cluster.sum([len(weight) / size / self.learner.cluster.size])
        return {"loss": means["loss"] * total, "grad_norm": norm}  # In nats a move.

    @torch.no_grad()
    def held_out_loss(self) -> float | None:
        """Nats a move on games that were not trained on."""
        if self.games is None or not self.games.held_out:
            return None
        lessons = self._from_games(self.games.held_out, 256, seed=0)
        steps, sampling = self._arrange(lessons, 0), Sampling(self.learner.actor, self.lexicon, 1.0, False)
        batches = steps.forest.batches(range(len(steps.forest.trees)), self.learner.settings.tokens_per_pass)
        total = sum(float(steps.score(sampling.model, sampling, each).log_prob.sum()) for each in batches)
        return -total / len(lessons.sizes)

    def _draw(self, seed: int) -> Lessons:
        if self.games is not None:
            return self._from_games(self.games.train, self.pools.settings.count, seed)
        starts = self.pools.draw(seed)
        starts = starts.take(torch.randperm(len(starts), generator=torch.Generator().manual_seed(seed)))
        moves = self.game.legal(starts.state, int(starts.state.count.max()))
        logits = torch.zeros(moves.shape)
        if self.settings.greed:
            logits = self.settings.greed * self._appeal(starts, moves)
        return self._lessons(starts, moves, logits.masked_fill(moves == NO_MOVE, -torch.inf).softmax(1))

    def _appeal(self, starts: Starts, moves: Tensor) -> Tensor:
        """[N, M] What each move gains at once: material, a check, or the game. A draw loses any lead."""
        row, column = (moves != NO_MOVE).nonzero(as_tuple=True)
        after = self.game.play(starts.state.take(row), moves[row, column])
        value = -torch.tensor([float(ending.value) for ending in self.game.endings])[after.ending]
        appeal = self.game.gains(starts.state, moves).float().sqrt()
        appeal[row, column] += (after.mark > 0) * 0.5 + 4 * value - 4.0 * ((after.ending != 0) & (value == 0))
        return appeal

    def _from_games(self, records: list[Record], count: int, seed: int) -> Lessons:
        rng, cuts, run = random.Random(seed), list[Record](), _RUN if self.grows else 1
        while len(cuts) < count:
            record = rng.choice(records)
            first = rng.randrange(1 - run, len(record.moves))
            plies = range(max(first, 0), min(first + run, len(record.moves)))
            cuts += [Record(record.start, record.moves[: ply + 1]) for ply in plies]
        played = Starts.of(self.game, cuts)
        moves = played.moves.gather(1, played.length[:, None] - 1).long() // MARKS
        starts = Starts.of(self.game, [Record(cut.start, cut.moves[:-1]) for cut in cuts])
        return self._lessons(starts, moves, torch.ones(moves.shape))

    def _lessons(self, starts: Starts, moves: Tensor, shares: Tensor) -> Lessons:
        games = Games(self.game, len(starts), starts, capacity=2, in_order=True)
        writing, limit = make_format(games, self.tokenizer, self.style), self.learner.actor.max_context
        lessons = Lessons(*writing.opening(games.rows(games.live)), self.lexicon.word_of_move[moves], shares)
        fits = lessons.sizes + writing.reader.limit <= limit
        if not fits.any():
            raise InputError(f"no warm-up prompt fits the model's context of {limit} tokens")
        return lessons.take(fits)

    def _arrange(self, lessons: Lessons, seed: int) -> Steps:
        """Each token to predict, at the node before it. A position's answers branch off its prompt."""
        forest, rng, places, tokens, weights = (
            Forest(forks=not self.learner.actor.slow),
            random.Random(seed),
            [],
            [],
            [],
        )
        previous: list[int] = []
        for padded, size, words, shares in zip(*(column.tolist() for column in lessons), strict=True):
            prompt = padded[:size]
            goes_on = self.grows and len(previous) > 8 and prompt[: len(previous)] == previous
            keep = min(len(previous), size - 1) if goes_on else 0
            root, previous = forest.edit(keep, prompt[keep:]), prompt
            answers = [(self._spellings[word], share) for word, share in zip(words, shares, strict=True) if share]
            rng.shuffle(answers)
            for number, (spelling, share) in enumerate(answers):
                answer = spelling + self._end * (number < _ENDINGS)
                places += [root, *forest.branch(size, answer[:-1])]
                tokens += answer
                weights += [share] * len(answer)
        columns = {"action": torch.tensor(tokens), "weight": torch.tensor(weights)}
        return Steps(forest, TensorDict(columns, len(tokens)).to(self.learner.actor.device), *np.array(places).T)
