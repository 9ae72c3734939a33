"""Trees laid out for forward passes: short ones packed into rows, and rows of like length into batches."""

from bisect import bisect_left, insort
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from llmenv.policies.lm.contexts import ragged
from llmenv.policies.lm.trie import LONG, PrefixTrie

PackedRow = list[int]
"""The numbers of the trees that share one sequence."""

_PACKED = 128  # Longer trees keep a row each, since attention is quadratic in a row's length.


class TreeBatch(NamedTuple):
    """Rows of trees, padded to one length."""

    tokens: Tensor  # [R, L]
    positions: Tensor  # [R, L]
    mask: Tensor | None  # [R, 1, L, L] None if each row is one plain chain.
    roots: dict[int, int]  # By a tree's number, the index of its first node in the flattened rows.


def batches(trie: PrefixTrie, numbers: Sequence[int], budget: int) -> list[list[PackedRow]]:
    """Split trees into batches with at most `budget` tokens once padded (or one row)."""
    found: list[list[PackedRow]] = []
    last: dict[bool, tuple[int, list[PackedRow]]] = {}
    for size, row in sorted(_pack(trie, numbers), key=lambda each: -each[0]):
        plain = size >= LONG and not trie.trees[row[0]].forked  # Beside a row with a mask, it would need one too.
        width, batch = last.get(plain, (0, []))
        # A short row costs less as padding than as a pass of its own.
        if batch and width * (len(batch) + 1) <= budget and (2 * size >= width or width <= _PACKED):
            batch.append(row)
        else:
            found.append([row])
            last[plain] = size, found[-1]
    return found


def stack(trie: PrefixTrie, rows: Sequence[PackedRow], device: torch.device) -> TreeBatch:
    numbers = list(chain.from_iterable(rows))
    trees = [trie.trees[number] for number in numbers]
    sizes = np.array([len(tree.tokens) for tree in trees])
    line, order = ragged(np.array([len(row) for row in rows]))
    before = sizes.cumsum() - sizes
    start = before - before[np.arange(len(trees)) - order]  # Of each tree in its row.
    width = int((start + sizes).max())
    roots = dict(zip(numbers, (line * width + start).tolist(), strict=True))

    def joined(field: str) -> np.ndarray:
        return np.fromiter(chain.from_iterable([getattr(tree, field) for tree in trees]), np.int64)

    tree, node = ragged(sizes)
    place = line[tree], start[tree] + node
    tokens, depths, starts = np.zeros((3, len(rows), width), np.int64)
    previous = np.arange(width) - 1
    parents = np.tile(previous, (len(rows), 1))
    tokens[place], depths[place], starts[place] = joined("tokens"), joined("depths"), start[tree]
    # A root hangs from the node before it, and `starts` hides that tree.
    parents[place] = joined("parents") + start[tree]
    mask = None
    if (parents != previous).any() or starts.any():
        first, after, root = torch.from_numpy(np.stack([*_spans(parents), starts])).to(device)[:, :, None, None]
        mask = (first <= first.mT) & (first.mT < after) & (torch.arange(width, device=device) >= root.mT)
    return TreeBatch(torch.from_numpy(tokens).to(device), torch.from_numpy(depths).to(device), mask, roots)


def _pack(trie: PrefixTrie, numbers: Sequence[int]) -> list[tuple[int, PackedRow]]:
    """Rows and their lengths, by best-fit decreasing. No row grows longer than the longest tree that is packed."""
    sizes = sorted(((len(trie.trees[number]), number) for number in numbers), reverse=True)
    limit = _PACKED if trie.forks else 0
    width = next((size for size, _ in sizes if size <= limit), 0)
    rows: list[tuple[int, PackedRow]] = []  # By the room that is left.
    for size, number in sizes:
        fit = bisect_left(rows, size, key=lambda each: each[0])
        room, row = rows.pop(fit) if fit < len(rows) else (width, [])
        insort(rows, (room - size, [*row, number]), key=lambda each: each[0])
    return [(width - room, row) for room, row in rows]


def _spans(parents: np.ndarray) -> np.ndarray:
    """[2, R, L] Each node's number in depth-first order, and the number after its last descendant's.

    A node sees those whose spans hold it. Sums over descendants and ancestors double their reach in each round.
    """
    count, width = parents.shape
    top = count * width  # The parent of each row's first node, and of itself.
    parent = np.append(np.where(parents < 0, top, parents + width * np.arange(count)[:, None]), top)
    jumps = [parent]
    while (jumps[-1] < top).any():
        jumps.append(jumps[-1][jumps[-1]])
    size = np.append(np.ones(top, np.int64), 0)
    for jump in jumps[:-1]:
        size[:top] += np.bincount(jump, size)[:top].astype(np.int64)
    order = parent.argsort(kind="stable")
    before = size[order].cumsum() - size[order]
    eldest = np.maximum.accumulate(np.where(np.diff(parent[order], prepend=-1) > 0, before, 0))
    first = np.zeros_like(size)
    first[order] = 1 + before - eldest  # From the parent's number, past the earlier siblings' descendants.
    first[top] = 0
    for jump in jumps[:-1]:
        first += first[jump]
    return np.stack([first, first + size])[:, :top].reshape(2, count, width).astype(np.int32)
