"""Computes on a masked subset of a batch."""

from typing import TypeVar

from torch import Tensor

from llmenv.games.state import State, choose

Batch = TypeVar("Batch", Tensor, State)


class Rows:
    """The rows under a mask: `take` them, compute, and `put` the result back.

    A compact selection gathers those rows, which saves work but reads the mask on the host. Otherwise
    every row is computed and the mask picks afterwards, with fixed shapes and no host read, so the
    computation must be harmless on the other rows. Both give the same result.
    """

    def __init__(self, mask: Tensor, compact: bool) -> None:
        self.mask = mask  # [B] bool
        self.index = mask.nonzero().squeeze(1) if compact else None

    @property
    def empty(self) -> bool:
        """Whether the selection is known to be empty."""
        return self.index is not None and self.index.shape[0] == 0

    def take(self, batch: Batch) -> Batch:
        if self.index is None:
            return batch
        return batch.take(self.index) if isinstance(batch, State) else batch.index_select(0, self.index)

    def put(self, old: Batch, new: Batch) -> Batch:
        """A copy of `old` with the selected rows replaced by `new`, which is shaped as `take` gives."""
        if isinstance(old, State):
            return old.where(self.mask, new) if self.index is None else old.put(self.index, new)
        return choose(self.mask, new, old) if self.index is None else old.index_copy(0, self.index, new)
