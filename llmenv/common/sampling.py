"""Sampling from a stream of unknown length."""

import random
from collections.abc import Iterable
from typing import TypeVar

Item = TypeVar("Item")


def reservoir(items: Iterable[Item], limit: int | None, seed: int) -> list[Item]:
    """All items, or a uniform sample of `limit` of them, in their order. Only the sample is kept in memory."""
    if limit is None:
        return list(items)
    rng = random.Random(seed)
    kept: list[tuple[int, Item]] = []
    for seen, item in enumerate(items):
        slot = seen if seen < limit else rng.randrange(seen + 1)
        if slot < limit:
            kept[slot : slot + 1] = [(seen, item)]
    return [item for _, item in sorted(kept, key=lambda pair: pair[0])]
