"""Following the env's edits through a model."""

import numpy as np
import torch
from torch import Tensor

from llmenv.common.errors import InputError
from llmenv.policies.lm.cache import Cache, Plan
from llmenv.policies.lm.cohorts import Cohorts
from llmenv.policies.lm.contexts import Contexts, Edits, ragged
from llmenv.policies.lm.model import LanguageModel

_SAMPLE = 64  # Places at which each weight tensor is watched.


class Decoder:
    """Computes what is new in each row's context, once for all rows that hold the same one."""

    def __init__(self, model: LanguageModel, rows: int) -> None:
        self.model, self.contexts, self.cache = model, Contexts(rows), Cache(rows, model.max_context)
        self._cohorts = Cohorts(model)
        self._cached = np.zeros(rows, np.int64)  # How much of each context the cache holds.
        self._samples: list[Tensor] = []
        self._sampled: Tensor | None = None

    def invalidate(self) -> None:
        """Drop the cache, as the weights have changed. The contexts stay."""
        self._cached[:] = 0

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

    def defer(self, edits: Edits) -> None:
        """Apply `edits`, and leave computing them to the row's next `advance`."""
        self._cached = np.minimum(self._cached, self.contexts.apply(edits))

    @torch.no_grad()
    def advance(self, edits: Edits) -> tuple[Tensor, Tensor]:
        """Returns the features [U, D] that end the distinct contexts, and [B] which of them each row has.

        At least one row must append something. Rows that do not are given any.
        """
        contexts = self.contexts
        self.defer(edits)
        length, active = contexts.length, edits.count.nonzero()[0]
        if length.max() > self.model.max_context:
            limit = self.model.max_context
            raise InputError(f"a context outgrew the model's {limit} tokens: make the env with max_context={limit}")
        if self.model.slow:
            features = self._cohorts.advance(contexts, active, self._cached)
            self._cached[active] = length[active]
            return features, torch.from_numpy(((edits.count > 0).cumsum() - 1).clip(0)).to(self.model.device)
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
