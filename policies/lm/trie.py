"""Many contexts as a few prefix trees of tokens, so that a shared prefix is computed once."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np

LONG = 512
"""Tokens from which attention is much quicker over a plain chain than under a tree's mask."""


class Tree:
    """One sequence for the model, in which each token attends to its ancestors."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.depths: list[int] = []
        self._children: dict[tuple[int, int], int] = {}
        """By parent and token, for the nodes that begin a branch. Any other follows its parent directly."""

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def forked(self) -> bool:
        return self.depths[-1] + 1 < len(self)

    def split(self) -> list[np.ndarray]:
        """The nodes of smaller trees that cover this one: each long branch as a chain, and the rest together.

        A branch is long if it has `LONG` tokens of its own, and at least half as many as it would no longer share.
        """
        if len(self) <= LONG or not self.forked:
            return [np.arange(len(self))]
        parents = np.array(self.parents)
        children = np.bincount(parents + 1, minlength=len(self) + 1)[1:]
        # Runs of nodes without a fork.
        starts = np.flatnonzero((parents != np.arange(len(self)) - 1) | (children[parents] != 1))
        ends = np.append(starts[1:], len(self))
        above = starts.searchsorted(parents[starts], "right") - 1
        leaves = np.flatnonzero(children[ends - 1] == 0)
        long = (ends - starts)[leaves] >= np.maximum(LONG, np.array(self.depths)[starts[leaves]] / 2)
        parts = []
        for tips in (*leaves[long, None], leaves[~long]):
            runs = np.zeros(len(starts), bool)
            for run in tips:
                while run >= 0 and not runs[run]:
                    runs[run], run = True, above[run]
            parts.append(np.flatnonzero(runs.repeat(ends - starts)))
        return [nodes for nodes in parts if len(nodes)]

    def part(self, nodes: np.ndarray) -> "Tree":
        """A tree, not to be grown, of some sorted `nodes` that include their ancestors."""
        tree = Tree()
        tokens, parents, depths = np.array([self.tokens, self.parents, self.depths])[:, nodes]
        tree.tokens, tree.depths = tokens.tolist(), depths.tolist()
        tree.parents = np.ravel(nodes.searchsorted(parents, "right") - 1).tolist()
        return tree

    def grow(self, path: list[int], tokens: Sequence[int]) -> None:
        """Extend a `path` of nodes by `tokens`, along branches that exist or on new ones."""
        node = path[-1] if path else -1
        size = len(self.tokens)
        for done, token in enumerate(tokens):
            if node + 1 < size and self.parents[node + 1] == node and self.tokens[node + 1] == token:
                node += 1
            elif (child := self._children.setdefault((node, token), size)) < size:
                node = child
            else:
                new = len(tokens) - done
                self.tokens += tokens[done:]
                self.parents += [node, *range(size, size + new - 1)]
                self.depths += range(len(path), len(path) + new)
                path += range(size, size + new)
                return
            path.append(node)

    def context(self, node: int) -> list[int]:
        """The tokens from the root to `node`."""
        tokens = []
        while node >= 0:
            tokens.append(self.tokens[node])
            node = self.parents[node]
        return tokens[::-1]


class PrefixTrie:
    """Follows edits of contexts, and says at which (tree, node) each edit ends.

    An edit that keeps nothing starts a tree, or joins one with the same prompt while that is still small:
    attention is quadratic, so long games do better apart. Without `forks`, every tree is a plain chain.
    """

    def __init__(self, forks: bool = True) -> None:
        self.forks = forks
        self.trees: list[Tree] = []
        self._by_prompt: dict[tuple[int, ...], int] = {}
        self._tree = -1
        self._path: list[int] = []

    def edit(self, keep: int, tokens: Sequence[int]) -> tuple[int, int]:
        """Keep the first `keep` tokens of the current context, and append `tokens`."""
        if keep == 0:
            self._plant(tuple(tokens))
        elif not self.forks and keep < len(self.trees[self._tree]):
            self._plant((*self.trees[self._tree].tokens[:keep], *tokens))
        else:
            del self._path[keep:]
            self.trees[self._tree].grow(self._path, tokens)
        return self._tree, self._path[-1]

    def add(self, context: Sequence[int]) -> tuple[int, int]:
        """Place a whole context: in the current tree if it goes on from most of the one before."""
        tokens = self.trees[self._tree].tokens if self.trees else []
        pairs = zip(self._path, context[:-1], strict=False)
        shared = sum(1 for _ in takewhile(lambda pair: tokens[pair[0]] == pair[1], pairs))
        keep = shared if shared > 8 and 4 * shared >= 3 * len(self._path) and len(tokens) < 2 * shared + 128 else 0
        return self.edit(keep, context[keep:])

    def context(self, tree: int, node: int) -> list[int]:
        return self.trees[tree].context(node)

    def branch(self, keep: int, tokens: Sequence[int]) -> list[tuple[int, int]]:
        """As `edit`, but says where each of the `tokens` lies."""
        if not tokens:
            return []
        tree, _ = self.edit(keep, tokens)
        return [(tree, node) for node in self._path[keep:]]

    def _plant(self, prompt: tuple[int, ...]) -> None:
        known = self._by_prompt.get(prompt) if self.forks else None
        if known is not None and len(self.trees[known]) <= 2 * len(prompt) + 128:
            self._tree, self._path = known, list(range(len(prompt)))
            return
        self._tree, self._path = len(self.trees), []
        self._by_prompt[prompt] = self._tree
        self.trees.append(Tree())
        self.trees[-1].grow(self._path, prompt)
