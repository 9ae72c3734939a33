"""Counter-based randomness: a row's draws depend on its own seed alone, never on its neighbours."""

from collections.abc import Sequence

import torch
from torch import Tensor


def signed(value: int) -> int:
    """The int64 with the low 64 bits of `value`. Torch cannot shift uint64."""
    return (value + 2**63) % 2**64 - 2**63


_GOLDEN = signed(0x9E3779B97F4A7C15)
_FIRST = signed(0xBF58476D1CE4E5B9)
_SECOND = signed(0x94D049BB133111EB)


def mix(key: Tensor, counter: Tensor | int) -> Tensor:
    """A new key for each key and counter, by SplitMix64 with sign-extending shifts."""
    x = (key + 1) * _SECOND + (signed(counter * _GOLDEN) if isinstance(counter, int) else counter * _GOLDEN)
    x = (x ^ (x >> 30)) * _FIRST
    x = (x ^ (x >> 27)) * _SECOND
    return x ^ (x >> 31)


def derive(seed: int, *counters: int) -> int:
    """A seed for one purpose."""
    key = torch.tensor(signed(seed))
    for counter in counters:
        key = mix(key, int(counter))
    return int(key) % 2**63


def below(key: Tensor, bound: Tensor | int) -> Tensor:
    """An integer in [0, bound) for each key, and 0 where the bound is 0."""
    return ((key & 0x7FFFFFFF) * bound) >> 31


def uniform(key: Tensor) -> Tensor:
    """A float in (0, 1) for each key."""
    return ((key & 0x7FFFFF).float() + 0.5) / 2**23


def row_seeds(seed: int | Sequence[int], rows: int, device: torch.device) -> Tensor:
    """[rows] One key a row. A single seed gives each row its own; equal seeds in a list give equal keys."""
    if isinstance(seed, int):
        return mix(torch.full((rows,), signed(seed), device=device), torch.arange(rows, device=device))
    return mix(torch.tensor([signed(int(each)) for each in seed], dtype=torch.int64, device=device), 0)


def stream_keys(seed: int, stream: int, rows: int) -> Tensor:
    """[rows] Keys on the CPU for one purpose, which do not depend on how the rows are batched."""
    return mix(row_seeds(seed, rows, torch.device("cpu")), -(2**20) - stream)
