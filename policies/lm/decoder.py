"""Following the env's edits through a model."""

import numpy as np
import torch
from torch import Tensor

from llmenv.common.errors import InputError
from llmenv.policies.lm.cache import Cache, Chunk, Plan
from llmenv.policies.lm.cohorts import Cohorts
from llmenv.policies.lm.contexts import Contexts, Edits, ragged
from llmenv.policies.lm.model import LanguageModel

_SAMPLE = 64  # Places at which each weight tensor is watched.


class Decoder:
    """Computes what is new in each row's context, once for all rows that hold the same one.

    That is planned on the host. Unless it is `compact`, tokens that are only appended stay on the device, and are
    computed there for every row, until the next edit.
    """

    def __init__(self, model: LanguageModel, rows: int, compact: bool = True) -> None:
        self.model, self.cache = model, Cache(rows, model.max_context)
        self.compact = compact or bool(model.slow)
        self.waiting = np.zeros(rows, bool)
        """[B] The rows that the next `advance` computes. Each edit that appends something adds its row."""
        self._contexts = Contexts(rows)
        self._appended: list[Tensor] = []  # [B] each: tokens that the host has not seen, and −1 for none.
        self._length = torch.zeros(0)  # [B] On the device, with those.
        self._cohorts = Cohorts(model)
        self._cached = np.zeros(rows, np.int64)  # How much of each context the cache holds.
        self._samples: list[Tensor] = []
        self._sampled: Tensor | None = None

    @property
    def contexts(self) -> Contexts:
        """On the host. Tokens that were appended on the device are fetched first."""
        if self._appended:
            tokens = torch.stack(self._appended, 1).cpu().numpy()
            self._appended = []
            count = (tokens >= 0).sum(1)
            self._contexts.apply(Edits(self._contexts.length, count, tokens))
            self.waiting = tokens[:, -1] >= 0
            self._cached = np.where(count > 0, self._contexts.length - self.waiting, self._cached)
        return self._contexts

    def invalidate(self) -> None:
        """Drop the cache, as the weights have changed. The contexts stay."""
        self._cached = np.zeros_like(self.contexts.length)

    def check_weights(self) -> None:
        """Drop the cache if the weights have changed, by a sample of each. This reads from the device."""
        if not self._samples:
            flat = [weight.detach().view(-1) for weight in self.model.parameters()]
            self._samples = [each[:: len(each) // _SAMPLE | 1] for each in flat]
        sampled = torch.cat(self._samples)
        if self._sampled is None or not torch.equal(sampled, self._sampled):
            self.invalidate()
            self.model.refresh_casts()
        self._sampled = sampled

    def edit(self, edits: Edits) -> None:
        unchanged = self.contexts.apply(edits)
        self._cached = np.minimum(self._cached, unchanged)
        self.waiting = self.waiting | (edits.count > 0)

    def append(self, token: Tensor, mask: Tensor) -> None:
        if self.compact:
            count, tokens = torch.stack([mask, token]).cpu().numpy()
            self.edit(Edits(self._contexts.length, count, tokens[:, None]))
            return
        if not self._appended:
            self._length = torch.from_numpy(self._contexts.length).to(token.device, non_blocking=True)
        self._length = self._length + mask
        self._appended.append(torch.where(mask, token, -1))

    @torch.no_grad()
    def advance(self, width: int = 1) -> tuple[Tensor, Tensor, bool]:
        """The features [U, D] that end the distinct contexts, and [B] which of them each row has. All are ready.

        At least one row must be `waiting`. The others are given any.
        """
        return *(self._advance_on_device() if self._appended else self._advance_by_plan()), True

    def _advance_on_device(self) -> tuple[Tensor, Tensor]:
        token = self._appended[-1]
        length = min(int(self._contexts.length.max()) + len(self._appended) + 1, self.model.max_context)
        # A row without a new token writes past its end, which is harmless.
        positions = (self._length - (token >= 0).long()).clamp(max=length - 1)[:, None]
        hidden = self.model.through(
            Chunk(self.cache, positions, positions, length), token.clamp(min=0)[:, None], positions
        )
        return hidden[:, 0], torch.arange(len(token), device=token.device)

    def _advance_by_plan(self) -> tuple[Tensor, Tensor]:
        contexts, waiting = self._contexts, self.waiting
        self.waiting = np.zeros_like(waiting)
        length, active = contexts.length, waiting.nonzero()[0]
        if length.max() > self.model.max_context:
            limit = self.model.max_context
            raise InputError(f"a context outgrew the model's {limit} tokens: make the env with max_context={limit}")
        if self.model.slow:
            features = self._cohorts.advance(contexts, active, self._cached)
            self._cached[active] = length[active]
            return features, torch.from_numpy((waiting.cumsum() - 1).clip(0)).to(self.model.device)
        numbers: dict[bytes, int] = {}
        inverse = np.zeros(len(length), np.int64)
        inverse[active] = [
            numbers.setdefault(contexts.tokens[row, :size].tobytes(), len(numbers))
            for row, size in zip(active.tolist(), length[active].tolist(), strict=True)
        ]
        leaders = active[np.unique(inverse[active], return_index=True)[1]]
        on_device = torch.from_numpy(inverse).to(self.model.device, non_blocking=True)
        followers = active[leaders[inverse[active]] != active]
        run, offset = ragged(length[followers] - self._cached[followers])
        copies = np.stack([followers[run], leaders[inverse[followers]][run], self._cached[followers][run] + offset])
        start = np.minimum(self._cached[leaders], length[leaders] - 1)
        plan = Plan(self.cache, leaders, start, length[leaders], copies, self.model.device)
        tokens = torch.from_numpy(contexts.tokens[plan.host_row, plan.host_position].astype(np.int64))
        features = self.model.extend(tokens.to(plan.device, non_blocking=True), plan)
        self._cached[active] = length[active]
        return features, on_device
