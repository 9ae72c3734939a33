"""The rules are written in what PyTorch and NumPy have in common.

On the CPU they work on NumPy views of the tensors: a ply is hundreds of small operations, and NumPy
starts one in a fraction of the time. Other devices, and the compiler, get the tensors themselves.
"""

from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

Array: TypeAlias = Any
"""A tensor or a NumPy array. One computation keeps to one of the two."""


def prefers_numpy(tensor: Tensor) -> bool:
    return tensor.is_cpu and not torch.compiler.is_compiling()


def as_array(tensor: Tensor) -> Array:
    return tensor.numpy() if prefers_numpy(tensor) else tensor


def as_tensor(array: Array) -> Tensor:
    return array if isinstance(array, Tensor) else torch.from_numpy(array)


def cast(array: Array, dtype: Any) -> Array:
    return array.to(dtype) if isinstance(array, Tensor) else array.astype(dtype)


def transposed(array: Array) -> Array:
    """A contiguous copy with its two dimensions swapped."""
    return array.T.contiguous() if isinstance(array, Tensor) else array.T.copy()


def flipped(array: Array) -> Array:
    """A contiguous copy with its columns in reverse."""
    return array.flip(1) if isinstance(array, Tensor) else array[:, ::-1].copy()


def rows_of(table: Array, index: Array) -> Array:
    return table.index_select(0, index) if isinstance(table, Tensor) else table.take(index, 0)


def sum_into(size: int, index: Array, values: Array) -> Array:
    """[size] The sum of the `values` that have each `index`."""
    if isinstance(values, Tensor):
        return values.new_zeros(size).scatter_add_(0, index.flatten(), values.flatten())
    sums = np.zeros(size, values.dtype)
    np.add.at(sums, index.ravel(), values.ravel())
    return sums


def count_bits(words: Array) -> Array:
    return running_counts(words) >> 56 if isinstance(words, Tensor) else np.bitwise_count(words.view(np.uint64))


def running_counts(words: Array) -> Array:
    """In each byte of each int64, the number of bits set in that byte and the ones below it."""
    x = words - ((words >> 1) & 0x5555555555555555)
    x = ((x >> 2) & 0x3333333333333333) + (x & 0x3333333333333333)
    return (((x >> 4) + x) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101
