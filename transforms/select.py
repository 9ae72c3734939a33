"""Picking whole rows from one of two TensorDicts."""

from typing import Any

from tensordict import NonTensorStack, TensorDictBase, is_leaf_nontensor
from torch import Tensor
from torch.nn.functional import pad

from llmenv.games.state import choose


def leaves(td: TensorDictBase) -> dict[Any, Any]:
    """Every entry by its key, strings included."""
    return dict(td.items(include_nested=True, leaves_only=True, is_leaf=is_leaf_nontensor))


def select(mask: Tensor, new: Any, old: Any) -> Any:
    """One entry, with the rows of `new` where `mask` is true. `mask` has the shape of the batch."""
    if isinstance(new, Tensor):
        if new.shape != old.shape:  # Such as a tokenizer's output, which is as wide as its longest row.
            width = max(new.shape[-1], old.shape[-1])
            new, old = pad(new, (0, width - new.shape[-1])), pad(old, (0, width - old.shape[-1]))
        flat = (mask.numel(), *new.shape[mask.ndim :])
        return choose(mask.reshape(-1), new.reshape(flat), old.reshape(flat).to(new.dtype)).view(new.shape)
    if mask.ndim == 0:
        return new if mask else old
    return NonTensorStack(*[select(pick, new[row], old[row]) for row, pick in enumerate(mask)])
