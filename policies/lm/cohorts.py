"""Decoding for models on the slow path, such as hybrids, with their own caches."""

from collections import defaultdict
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from llmenv.policies.lm.contexts import Contexts
from llmenv.policies.lm.model import LanguageModel

_NAMES = ("cache", "past_key_values", "cache_params")  # By model and by version of transformers.


class _Cohort(NamedTuple):
    rows: list[int]
    length: int
    cache: dict[str, Any]
    """The model's cache, under the name of its keyword argument."""


class Cohorts:
    """Decodes rows of equal length together, unpadded. Their cache can only grow, so it lasts for one turn."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self._cohorts: list[_Cohort] = []
        self._argument = next((name for name in _NAMES if name in signature(model.lm.forward).parameters), None)

    def advance(self, contexts: Contexts, active: np.ndarray, cached: np.ndarray) -> Tensor:
        """[A, D] The features that end the `active` rows' contexts, of which `cached` [B] tokens are as they were."""
        waiting = set(active.tolist())
        found: dict[int, Tensor] = {}
        before = self._cohorts
        self._cohorts = []
        for rows, length, cache in before:
            # A row that has left stays in the batch as −1, and its numbers are not used.
            rows = [row if row in waiting and cached[row] == length == contexts.length[row] - 1 else -1 for row in rows]
            if max(rows) >= 0:
                found |= self._run(rows, contexts.tokens[rows, length : length + 1], length + 1, cache)
                waiting -= set(rows)
        by_length = defaultdict(list)
        for row in sorted(waiting):
            by_length[int(contexts.length[row])].append(row)
        for length, rows in by_length.items():
            found |= self._run(rows, contexts.tokens[rows, :length], length, {})
        return torch.stack([found[row] for row in active.tolist()])

    def _run(self, rows: list[int], tokens: np.ndarray, length: int, cache: dict[str, Any]) -> dict[int, Tensor]:
        ids = torch.from_numpy(tokens).to(self.model.device, torch.int64)
        features, out = self.model.plain_pass(ids, use_cache=True, logits_to_keep=1, **cache)
        made = next((out[name] for name in _NAMES if out.get(name) is not None), None)
        if self._argument and made is not None:
            self._cohorts.append(_Cohort(rows, length, {self._argument: made}))
        return dict(zip(rows, features[:, -1], strict=True))
