"""The distribution over tokens. Sampling and the update share it, so PPO's first ratio is 1."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from llmenv.games.errors import InputError
from llmenv.policies.lm.model import LanguageModel
from llmenv.transforms.lexicon import Lexicon

CHUNK = 2**24
"""The most logits that exist at once, so that memory does not grow with tokens × vocabulary."""


class Scores(NamedTuple):
    log_prob: Tensor  # [S] Of each action.
    log_legal: Tensor | None  # [S] The log of the unmasked probability of continuing a legal move.


class Sampling:
    """Turns features into tokens and log-probabilities.

    In both methods, `features` [U, D] are distinct and `which` [S] gives each step's. `mask` [S, K] and
    `answering` [S] are the env's.

    Args:
        temperature: 0 takes the likeliest token.
        legal_only: Choose under the mask. Then only K rows of the output layer are computed.
    """

    def __init__(self, model: LanguageModel, lexicon: Lexicon, temperature: float, legal_only: bool) -> None:
        vocabulary = lexicon.vocabulary
        if not 0 <= temperature < float("inf"):
            raise InputError(f"the temperature must be 0 or more, not {temperature}")
        if vocabulary.size > model.vocabulary_size:
            raise InputError(f"the tokenizer has {vocabulary.size} tokens, but the model {model.vocabulary_size}")
        self.model, self.temperature, self.legal_only = model, temperature, legal_only
        self.everything = slice(vocabulary.size)
        self.tokens = torch.tensor(lexicon.tokens).to(model.device)
        column = torch.zeros(vocabulary.size, dtype=torch.int64)
        column[lexicon.tokens] = torch.arange(len(lexicon.tokens))
        self._column = column.to(model.device)
        self._end = lexicon.end_column
        self._ends_only = lexicon.tokens[self._end] == vocabulary.eos  # White space may also begin a move.
        self._enders = None if lexicon.closer else torch.tensor(vocabulary.enders).to(model.device)

    def log_probs(self, features: Tensor) -> Tensor:
        """[U, V] Over the whole vocabulary."""
        return self._logits(features, self.everything).log_softmax(1)

    def masked_log_probs(self, features: Tensor, which: Tensor, mask: Tensor) -> Tensor:
        """[S, K] Over the tokens that continue a legal move."""
        return self._logits(features, self.tokens).index_select(0, which).masked_fill(~mask, -torch.inf).log_softmax(1)

    def sample(
        self, features: Tensor, which: Tensor, uniform: Tensor, mask: Tensor | None, answering: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """[S] tokens and their log-probabilities, from `uniform` [S] random numbers."""
        if self.legal_only:
            assert mask is not None
            column, masked = self._draw(self.masked_log_probs(features, which, mask), uniform)
            if answering is None:
                return self.tokens.take(column), masked
        token, free = self._draw(self.log_probs(features), uniform, which)
        if self.legal_only and answering is not None:
            return torch.where(answering, self.tokens.take(column), token), torch.where(answering, masked, free)
        return token, free

    def score(
        self,
        features: Tensor,
        which: Tensor,
        action: Tensor,
        mask: Tensor | None = None,
        answering: Tensor | None = None,
        *,
        legality: bool = False,
    ) -> Scores:
        """Score `action` [S] with gradients. `which` must be sorted."""
        log_prob = log_legal = None
        if legality or not self.legal_only or answering is not None:
            log_prob, log_legal = self._score_freely(features, which, action, mask if legality else None)
        if self.legal_only:
            assert mask is not None
            masked = self.masked_log_probs(features, which, mask).gather(1, self._column[action, None]).squeeze(1)
            log_prob = masked if log_prob is None or answering is None else torch.where(answering, masked, log_prob)
        if log_legal is not None and answering is not None:
            log_legal = log_legal * answering
        assert log_prob is not None
        return Scores(log_prob, log_legal)

    def _score_freely(self, features: Tensor, which: Tensor, action: Tensor, mask: Tensor | None) -> Scores:
        size = max(1, CHUNK // self.everything.stop)
        if len(features) <= size:
            return self._score_chunk(features, which, action, mask)
        edges = torch.arange(0, len(features) + size, size, device=which.device)
        bounds, parts = torch.searchsorted(which, edges).tolist(), []
        for number, chunk in enumerate(features.split(size)):
            steps = slice(bounds[number], bounds[number + 1])
            inputs = (chunk, which[steps] - number * size, action[steps], None if mask is None else mask[steps])
            parts.append(checkpoint(self._score_chunk, *inputs, use_reentrant=False))
        legal = None if mask is None else torch.cat([part[1] for part in parts])
        return Scores(torch.cat([part[0] for part in parts]), legal)

    def _score_chunk(self, features: Tensor, which: Tensor, action: Tensor, mask: Tensor | None) -> Scores:
        log_probs = self.log_probs(features)
        chosen = log_probs.flatten().index_select(0, which * log_probs.shape[1] + action)
        if mask is None:
            return Scores(chosen, None)
        legal = log_probs.index_select(1, self.tokens).index_select(0, which).masked_fill(~mask, -torch.inf)
        if self._enders is not None:
            # The mask offers one token to end a move, but any white space does.
            ending = mask[:, self._end] & (self._ends_only or mask.sum(1) == 1)
            any_ender = log_probs.index_select(1, self._enders).logsumexp(1).index_select(0, which)
            legal[:, self._end] = torch.where(ending, any_ender, legal[:, self._end])
        return Scores(chosen, legal.logsumexp(1))

    def _logits(self, features: Tensor, tokens: Tensor | slice) -> Tensor:
        logits = self.model.logits(features, tokens)
        return logits if self.temperature in (0, 1) else logits / self.temperature

    def _draw(self, log_probs: Tensor, uniform: Tensor, which: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Invert the cumulative distribution, which is far quicker than `torch.multinomial`."""
        row = torch.arange(len(uniform), device=uniform.device) if which is None else which
        if self.temperature == 0:
            choice = log_probs.argmax(1).take(row)
        else:
            total = log_probs.exp().cumsum(1).index_select(0, row)
            choice = torch.searchsorted(total, uniform[:, None] * total[:, -1:]).squeeze(1)
            choice = choice.clamp(max=total.shape[1] - 1)
        return choice, log_probs.take(row * log_probs.shape[1] + choice)
