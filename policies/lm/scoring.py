"""Scoring many steps at once, each in the context in which it was taken."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from llmenv.common.errors import InputError
from llmenv.policies.lm.contexts import Edits
from llmenv.policies.lm.packing import Row, batches, stack
from llmenv.policies.lm.sampling import Sampling
from llmenv.policies.lm.trie import PrefixTrie


class Scored(NamedTuple):
    index: Tensor  # type: ignore[assignment]  # [S] Which steps these are.
    log_prob: Tensor  # [S]
    log_legal: Tensor | None  # [S]
    entropy: Tensor | None  # [S]
    value: Tensor  # [S]
    detached_value: Tensor  # [S] The same, with gradients for the value head alone.


def follow(trie: PrefixTrie, edits: Sequence[Edits], contexts: Sequence[list[int]] | None = None) -> np.ndarray:
    """Grow a trie from the edits of T steps. Returns [B, T, 2], each step's tree and node; −1 where a row was idle.

    `contexts` are those from before the first step, which a rollout needs unless it starts at a reset.
    """
    places = []
    for row, steps in enumerate(zip(*(each.lists() for each in edits), strict=True)):
        started = False
        for keep, tokens in steps:
            if tokens and keep and not started:
                if contexts is None:
                    raise InputError(f"row {row} of the rollout starts in the middle of a context")
                tokens = contexts[row][:keep] + tokens
                keep = 0
            started |= bool(tokens)
            places.append(trie.edit(keep, tokens) if tokens else (-1, -1))
    return np.array(places, np.int64).reshape(-1, len(edits), 2)


class Steps:
    """N actions, each at one of `places` [N, 2] in a trie. `mask` [N, K] and `answering` [N] are the env's."""

    def __init__(
        self,
        trie: PrefixTrie,
        places: np.ndarray,
        action: Tensor,
        mask: Tensor | None = None,
        answering: Tensor | None = None,
    ) -> None:
        self.trie = trie
        self.columns = (action, mask, answering)
        tree, self._node = places.T
        self._order = np.lexsort((self._node, tree))
        self._bounds = np.searchsorted(tree[self._order], np.arange(len(trie.trees) + 1))

    @property
    def trees(self) -> range:
        return range(len(self.trie.trees))

    def count(self, trees: Sequence[int]) -> int:
        """How many steps lie in these trees."""
        return int(np.diff(self._bounds)[np.array(trees, np.int64)].sum())

    def score(self, sampling: Sampling, rows: Sequence[Row], **extras: Any) -> Scored:
        """Score the steps in some rows of trees with one pass. `extras` are the options of `Sampling.score`."""
        model = sampling.model
        stacked = stack(self.trie, rows, model.device)
        members = [self._order[self._bounds[tree] : self._bounds[tree + 1]] for tree in stacked.roots]
        steps = np.concatenate(members)
        flat = np.repeat(list(stacked.roots.values()), list(map(len, members))) + self._node[steps]
        arrays = (steps, *np.unique(flat, return_inverse=True))
        index, nodes, inverse = (torch.from_numpy(array).to(model.device) for array in arrays)
        columns: list[Any] = [None if each is None else each.index_select(0, index) for each in self.columns]

        def head(features: Tensor) -> Scored:
            values = (model.value(each).take(inverse) for each in (features, features.detach()))
            return Scored(index, *sampling.score(features, inverse, *columns, **extras), *values)

        return model(stacked, nodes, head)

    def score_all(self, sampling: Sampling, budget: int) -> tuple[Tensor, Tensor]:
        """[N] log-probabilities and [N] values, in passes of at most `budget` tokens. Both are 0 for idle steps."""
        both = torch.zeros(len(self._node), 2, device=sampling.model.device)
        for rows in batches(self.trie, self.trees, budget):
            scored = self.score(sampling, rows)
            both = both.index_copy(0, scored.index, torch.stack([scored.log_prob, scored.value], 1))
        return both[:, 0], both[:, 1]
