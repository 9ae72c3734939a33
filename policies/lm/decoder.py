"""Following the env's edits through a model."""

import numpy as np
import torch
from torch import Tensor

from llmenv.games.errors import InputError
from llmenv.policies.lm.cache import Cache, Plan
from llmenv.policies.lm.contexts import Contexts, Edits, ragged
from llmenv.policies.lm.forest import Forest
from llmenv.policies.lm.model import LanguageModel

_PLAIN_BUDGET = 1024  # Tokens in one pass of the slow path, which gives logits for all of them.


class Decoder:
    """Computes what is new in each row's context, once for all rows that hold the same one."""

    def __init__(self, model: LanguageModel, rows: int) -> None:
        self.model, self.contexts, self.cache = model, Contexts(rows), Cache(rows, model.max_context)
        self._cached = np.zeros(rows, np.int64)  # How much of each context the cache holds.

    def forget(self) -> None:
        """Drop the cache, as the weights have changed. The contexts stay."""
        self._cached[:] = 0

    @torch.no_grad()
    def advance(self, edits: Edits) -> tuple[Tensor, np.ndarray]:
        """Returns the features [U, D] that end the distinct contexts, and [B] which of them each row has.

        At least one row must append something. Rows that do not are given the first.
        """
        contexts = self.contexts
        self._cached = np.minimum(self._cached, contexts.apply(edits))
        length, active = contexts.length, edits.count.nonzero()[0]
        if length.max() > self.model.max_context:
            limit = self.model.max_context
            raise InputError(f"a context outgrew the model's {limit} tokens: make the env with max_context={limit}")
        numbers: dict[bytes, int] = {}
        which = np.zeros(len(length), np.int64)
        which[active] = [
            numbers.setdefault(contexts.tokens[row, :size].tobytes(), len(numbers))
            for row, size in zip(active.tolist(), length[active].tolist(), strict=True)
        ]
        leaders = active[np.unique(which[active], return_index=True)[1]]
        if self.model.slow:
            return self._recompute(leaders), which
        followers = active[leaders[which[active]] != active]
        run, offset = ragged(length[followers] - self._cached[followers])
        copies = np.stack([followers[run], leaders[which[followers]][run], self._cached[followers][run] + offset])
        start = np.minimum(self._cached[leaders], length[leaders] - 1)
        plan = Plan(self.cache, leaders, start, length[leaders], copies, self.model.device)
        tokens = torch.from_numpy(contexts.tokens[plan.host_row, plan.host_position].astype(np.int64))
        features = self.model.extend(tokens.to(plan.device, non_blocking=True), plan)
        self._cached[active] = length[active]
        return features, which

    def _recompute(self, rows: np.ndarray) -> Tensor:
        return last_features(self.model, [self.contexts[row] for row in rows], _PLAIN_BUDGET)


def last_features(model: LanguageModel, contexts: list[list[int]], budget: int) -> Tensor:
    """[N, D] The features at the end of each context, without a cache."""
    forest = Forest(forks=False)
    for context in contexts:
        forest.edit(0, context)
    batches, parts = forest.batches(range(len(contexts)), budget), []
    for batch in batches:
        trees = forest.stack(batch, model.device)
        nodes = [row * trees.tokens.shape[1] + len(contexts[number]) - 1 for row, number in enumerate(batch)]
        parts.append(model(trees, torch.tensor(nodes, device=model.device), lambda features: features))
    return torch.cat(parts)[torch.from_numpy(np.argsort(np.concatenate(batches))).to(model.device)]
