"""Scoring many steps at once, each in the context in which it was taken."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from llmenv.games.errors import InputError
from llmenv.policies.lm.contexts import Edits
from llmenv.policies.lm.forest import Forest
from llmenv.policies.lm.sampling import Sampling


class Scored(NamedTuple):
    index: Tensor  # type: ignore[assignment]  # [S] Which steps these are.
    log_prob: Tensor  # [S]
    value: Tensor  # [S]
    probe: Tensor  # [S] The value again, with gradients for the value head alone.
    log_legal: Tensor | None  # [S]


def follow(forest: Forest, edits: Edits, contexts: Sequence[list[int]] | None = None) -> tuple[np.ndarray, np.ndarray]:
    """Grow a forest from [B, T] edits. Returns each step's tree and node, flattened; −1 where a row was idle.

    `contexts` are those from before the first step, which a rollout needs unless it starts at a reset.
    """
    places = []
    for row in range(len(edits.keep)):
        started = False
        for keep, tokens in edits.along(row):
            if tokens and keep and not started:
                if contexts is None:
                    raise InputError(f"row {row} of the rollout starts in the middle of a context")
                keep, tokens = 0, contexts[row][:keep] + tokens
            started |= bool(tokens)
            places.append(forest.edit(keep, tokens) if tokens else (-1, -1))
    tree, node = np.array(places, np.int64).T
    return tree, node


class Steps:
    """Flat `data` [N] with an `action` each, placed at the `node` [N] of a `tree` [N] in a forest."""

    def __init__(self, forest: Forest, data: TensorDictBase, tree: np.ndarray, node: np.ndarray) -> None:
        self.forest, self.data, self.tree, self.node = forest, data, tree, node
        self._order = np.argsort(tree * (int(node.max()) + 2) + node, kind="stable")
        self._bounds = np.searchsorted(tree[self._order], np.arange(len(forest.trees) + 1))

    def count(self, trees: Sequence[int]) -> int:
        """How many steps lie in these trees."""
        return int(np.diff(self._bounds)[np.array(trees, np.int64)].sum())

    def score(
        self, run: Callable[..., Scored], sampling: Sampling, trees: Sequence[int], *, legality: bool = False
    ) -> Scored:
        """Score the steps in some trees with one pass of `run`: the sampling's model, or a wrapper of it."""
        model = sampling.model
        stacked = self.forest.stack(trees, model.device)
        members = [self._order[self._bounds[tree] : self._bounds[tree + 1]] for tree in trees]
        flat = np.concatenate([row * stacked.tokens.shape[1] + self.node[each] for row, each in enumerate(members)])
        arrays = (np.concatenate(members), *np.unique(flat, return_inverse=True))
        index, nodes, which = (torch.from_numpy(array).to(model.device) for array in arrays)
        action, mask, answering = (
            self.data.get(key).index_select(0, index) if key in self.data else None
            for key in ("action", "mask", "answering")
        )

        def head(features: Tensor) -> Scored:
            assert action is not None
            inside = None if answering is None else answering.squeeze(1)
            log_prob, log_legal = sampling.score(features, which, action, mask, inside, legality=legality)
            value, probe = (model.value(each).take(which) for each in (features, features.detach()))
            return Scored(index, log_prob, value, probe, log_legal)

        return run(stacked, nodes, head)
