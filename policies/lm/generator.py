"""A local model as a `Generator`."""

from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from llmenv.games import noise
from llmenv.policies.generator import Completion, Request
from llmenv.policies.lm.contexts import Edits
from llmenv.policies.lm.decoder import Decoder
from llmenv.policies.lm.model import LanguageModel
from llmenv.policies.lm.sampling import Sampling
from llmenv.transforms.lexicon import Lexicon


class Constraint(Protocol):
    """Says which tokens may come next, and when a completion is over."""

    limit: int

    def allowed(self) -> tuple[Tensor, Tensor | None]:
        """The mask [B, K] over the lexicon's tokens, and [B] the rows to which it applies, or None for all."""

    def advance(self, token: Tensor, active: Tensor) -> Tensor:
        """Take a `token` [B] for each `active` [B] row. Returns [B] the rows that stop."""


class LocalGenerator:
    """Each row keeps its KV cache, so a prompt that goes on from the row's last one costs only what is new."""

    def __init__(self, model: LanguageModel, lexicon: Lexicon, constraint: Constraint, rows: int) -> None:
        self.lexicon = lexicon
        self.constraint = constraint
        self.decoder = Decoder(model, rows)
        self.sampling = Sampling(model, lexicon, 1.0, legal_only=False)
        self.on_token: Callable[[Tensor, Tensor], None] | None = None
        """Called with the features [U, D] and the tokens [B] of each step, before the constraint sees them."""

    def generate(self, request: Request[list[int]]) -> Iterator[tuple[int, Completion]]:
        tokens, log_probs, lengths = (each.tolist() for each in self._decode(request))
        vocabulary = self.lexicon.vocabulary
        for row in request.prompts:
            length = lengths[row]
            last = tokens[row][length - 1]
            only_ends = last in vocabulary.stops or (not self.lexicon.closer and vocabulary.pieces[last][:1].isspace())
            written = tokens[row][: length - only_ends]
            completion = Completion(
                text="".join(map(vocabulary.shown, written)),
                stop="length" if len(written) >= self.constraint.limit else "stop",
                tokens=tuple(written),
                log_probs=tuple(log_probs[row][: len(written)]),
                prompt_tokens=len(request.prompts[row]),
                completion_tokens=length,
            )
            yield row, completion

    @torch.no_grad()
    def _decode(self, request: Request[list[int]]) -> tuple[Tensor, Tensor, Tensor]:
        """[B, T] tokens, [B, T] their log-probabilities, and [B] how many of them count."""
        sampling = self.sampling
        sampling.temperature = request.temperature
        self.decoder.check_weights()
        edits = Edits.replacing(len(request.keys), request.prompts)
        key = noise.mix(request.keys.to(sampling.model.device), 2)
        steps = []
        while edits.count.any():
            features, inverse = self.decoder.advance(edits)
            active = torch.from_numpy(edits.count > 0).to(key.device)
            key = noise.mix(key, 1)
            allowed = self.constraint.allowed() if sampling.legal_only else (None, None)
            token, log_prob = sampling.sample(features, inverse, noise.uniform(key), *allowed)
            if self.on_token is not None:
                self.on_token(features, token)
            steps.append((token, log_prob, active))
            going_on = active & ~self.constraint.advance(token, active)
            count, tokens = torch.stack([going_on, token]).cpu().numpy()
            edits = Edits(self.decoder.contexts.length, count, tokens[:, None])
        tokens, log_probs, active = (torch.stack(each, 1) for each in zip(*steps, strict=True))
        return tokens, log_probs, active.sum(1)
