"""The supervised warm-up: cross-entropy with targets over whole moves, or on a completion."""

import random
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from llmenv.common.errors import InputError
from llmenv.games.games import Games
from llmenv.games.noise import derive
from llmenv.policies.lm.sampling import Sampling
from llmenv.policies.lm.scoring import Scored
from llmenv.policies.lm.trie import PrefixTrie
from llmenv.prompting.exchange import Encoded
from llmenv.prompting.formats import Format, make_format
from llmenv.prompting.vocabulary import padded
from llmenv.training.collection.examples import Targets, TargetSource
from llmenv.training.collection.trajectory import Trajectory
from llmenv.training.learning.learner import Learner

_ENDINGS = 3  # Moves a position whose end token is taught. It is easily learnt, and costs a node each.
_LEAST_SHARE = 0.003  # A move with less teaches next to nothing. An even share of 218 moves is more.


class Examples(NamedTuple):
    """Tokenized `Targets`, or completions."""

    prompts: Tensor  # [N, W] A completion follows its prompt here.
    sizes: Tensor  # [N]
    words: Tensor  # [N, M]
    shares: Tensor  # [N, M]
    ends: Tensor  # [N] Where each completion ends.

    @classmethod
    def of(cls, texts: list[Encoded]) -> "Examples":
        tokens = padded([each.prompt + each.completion for each in texts])
        sizes = torch.tensor([len(each.prompt) for each in texts], dtype=torch.int64)
        no_moves = torch.zeros(len(texts), 0)
        return cls(tokens, sizes, no_moves.long(), no_moves, (tokens >= 0).sum(1))

    def take(self, index: Tensor | slice) -> "Examples":
        return Examples(*(column[index] for column in self))


class Warmup:
    """Supervised training on `batch` positions a step. It draws more from the `source` when they are used up."""

    def __init__(self, learner: Learner, source: TargetSource, format: Format, batch: int, seed: int) -> None:
        self.learner = learner
        self.source = source
        self.style = format.renderer.style
        self.batch = batch
        self.seed = seed
        self.grows = format.grows
        self.lexicon = lexicon = format.reader.lexicon
        self.sampling = Sampling(learner.model, lexicon, temperature=1.0, legal_only=False)
        opener = format.reader.answer_start([])
        self._spellings = [(*opener, *(t for t in row if t >= 0)) for row in lexicon.spellings[:, 0].tolist()]
        self._end = (lexicon.tokens[lexicon.end_column],) if lexicon.needs_ender else ()
        self._unused: Examples | None = None

    def update(self, step: int, lr: float) -> dict[str, float]:
        """One gradient step. The loss is in nats an example."""
        if self._unused is None or len(self._unused.sizes) < self.batch:
            self.learner.sync_weights()  # The model may play in the draw.
            self._unused = self._tokenize(self.source.draw(derive(self.seed, step)))
        trajectory = self._arrange(self._unused.take(torch.arange(self.batch) % len(self._unused.sizes)), step)
        self._unused = self._unused.take(slice(self.batch, None))
        steps = trajectory.steps()
        if (share := self.learner.config.whole_share) < 1:
            self.sampling.restrict([*self.tokens, *trajectory.action.unique().tolist()], share)
        loss = partial(_cross_entropy, trajectory)
        means = self.learner.accumulate(steps, self.sampling, steps.trees, loss, legality=share < 1)
        norm = self.learner.step(lr, means["loss"])
        (tokens_each,) = self.learner.world.sum([len(trajectory) / self.batch / self.learner.world.size])
        return {"loss": means["loss"] * tokens_each, "grad_norm": norm}

    @torch.no_grad()
    def loss(self, targets: Targets | list[Encoded]) -> float:
        """The loss in nats an example, on completions or on positions with one target each, without training."""
        examples = self._tokenize(targets)
        sampling = Sampling(self.learner.actor, self.lexicon, temperature=1.0, legal_only=False)
        log_probs, _ = self._arrange(examples, 0).steps().score_all(sampling, self.learner.config.tokens_per_pass)
        return -float(log_probs.sum()) / len(examples.sizes)

    @cached_property
    def tokens(self) -> set[int]:
        """The tokens that it teaches, by a sample."""
        return self.source.tokens.union(*self._spellings)

    def finish(self) -> None:
        self._unused = None

    def state_dict(self) -> dict[str, Any]:
        return {} if self._unused is None else {"unused": self._unused._asdict(), "source": self.source.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            columns = {"ends": state["unused"]["sizes"]} | state["unused"]  # Checkpoint 2 has no completions.
            self._unused = Examples(**{name: column.cpu() for name, column in columns.items()})
            self.source.load_state_dict(state["source"])

    def _tokenize(self, targets: Targets | list[Encoded]) -> Examples:
        examples, room = (Examples.of(targets), 0) if isinstance(targets, list) else self._with_moves(targets)
        limit = self.learner.actor.max_context
        fits = examples.ends + room <= limit
        if not fits.any():
            raise InputError(f"no warm-up prompt fits the model's context of {limit} tokens")
        return examples.take(fits)

    def _with_moves(self, targets: Targets) -> tuple[Examples, int]:
        """The examples, and the tokens that a reply may need."""
        starts = targets.starts
        games = Games(starts.game.without_claims(), len(starts), starts, capacity=2, in_order=True)
        vocabulary = self.lexicon.vocabulary
        format = make_format(games, vocabulary.tokenizer, self.style, stop_tokens=vocabulary.stops)
        shares, order = (targets.shares * (targets.shares >= _LEAST_SHARE)).sort(dim=1, descending=True, stable=True)
        words = self.lexicon.word_of_move[targets.moves.gather(1, order)]
        prompts, sizes = format.opening(games.rows(games.live))
        return Examples(prompts[:, : int(sizes.max())], sizes, words, shares, sizes), format.reader.limit

    def _arrange(self, examples: Examples, seed: int) -> Trajectory:
        """A trajectory with a step for each target token. A position's answers branch off its prompt in the trie."""
        trie = PrefixTrie(forks=not self.learner.actor.slow)
        rng = random.Random(seed)
        steps = []
        weights = []
        previous: list[int] = []
        most = int(examples.shares.count_nonzero(1).max())
        columns = (examples.prompts, examples.sizes, examples.ends, examples.words[:, :most], examples.shares[:, :most])
        for tokens, size, end, words, shares in zip(*(column.tolist() for column in columns), strict=True):
            prompt, completion = tokens[:size], tuple(tokens[size:end])
            goes_on = self.grows and len(previous) > 8 and prompt[: len(previous)] == previous
            keep = min(len(previous), size - 1) if goes_on else 0
            places: dict[tuple[int, ...], tuple[int, int]] = {(): trie.edit(keep, prompt[keep:])}
            previous = prompt
            answers = [(self._spellings[word], share) for word, share in zip(words, shares, strict=True) if share]
            if self._end:
                rng.shuffle(answers)
                answers[:_ENDINGS] = [(spelling + self._end, share) for spelling, share in answers[:_ENDINGS]]
            for answer, share in [(completion, 1.0)] if completion else answers:
                if answer[:-1] not in places:
                    places |= {answer[: n + 1]: place for n, place in enumerate(trie.branch(size, answer[:-1]))}
                steps += [(*places[answer[:n]], token) for n, token in enumerate(answer)]
                weights += [share] * len(answer)
        table = torch.from_numpy(np.array(steps))
        action, weight = (each.to(self.learner.actor.device) for each in (table[:, 2], torch.tensor(weights)))
        return Trajectory(trie=trie, place=table[:, :2], action=action, advantage=weight, batch_size=len(steps))


def _cross_entropy(trajectory: Trajectory, scored: Scored) -> dict[str, Tensor]:
    """With a shortlist, and no mask, `log_legal` is the listed tokens' share of the whole vocabulary."""
    log_prob = scored.log_prob if scored.log_legal is None else scored.log_prob + scored.log_legal
    return {"loss": -(log_prob * trajectory.advantage.take(scored.index)).sum()}
