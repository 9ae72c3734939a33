"""Attention over a cache of our own, with the windows, caps and sinks that models ask for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

_NAME = "llmenv"


class Layer(NamedTuple):
    """How one layer attends."""

    number: int
    scale: float | None
    window: int | None
    softcap: float | None
    sinks: Tensor | None

    def mask(self, queries: Tensor, length: int) -> Tensor:
        """[R, 1, W, length] Which positions each of the `queries` [R, W] sees."""
        distance = queries[:, None, :, None] - torch.arange(length, device=queries.device)
        return distance >= 0 if self.window is None else (distance >= 0) & (distance < self.window)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """[R, heads, W, size] from `queries` of that shape, and `keys` and `values` [R, key heads, L, size]."""
        rows, heads, width, size = queries.shape
        groups = heads // keys.shape[1]
        if groups > 1:  # Heads that share keys become further queries, so keys are not repeated.
            queries = queries.reshape(rows, -1, groups * width, size)
            mask = mask.repeat(1, 1, groups, 1)
        if self.softcap is None and self.sinks is None:
            mixed = scaled_dot_product_attention(queries, keys, values, mask, scale=self.scale)
            return mixed.reshape(rows, heads, width, -1)
        scores = (queries @ keys.mT).float() * (self.scale or size**-0.5)
        if self.softcap is not None:
            scores = self.softcap * (scores / self.softcap).tanh()
        scores = scores.masked_fill(~mask, -torch.inf)
        total = scores.logsumexp(3, keepdim=True)
        if self.sinks is not None:
            total = total.logaddexp(self.sinks.float().repeat_interleave(width).view(1, -1, groups * width, 1))
        return ((scores - total).exp().to(values.dtype) @ values).reshape(rows, heads, width, -1)


class Pass(Protocol):
    """One forward pass over a cache."""

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Store the new `key` and `value`, and attend. Takes [B, heads, N, size], and gives [B, N, heads, size]."""


class Route(NamedTuple):
    """The argument `llmenv_route`, which a model passes on to its attention layers."""

    through: Pass
    windows: list[int | None]
    """By layer, as the model's config has them."""
    capped: bool
    """Whether the model's own attention applies a soft cap. Transformers' SDPA leaves it out."""


def windows_of(config: Any, max_context: int) -> list[int | None]:
    """Each layer's sliding window, if it is shorter than the context."""
    window = getattr(config, "sliding_window", None) or max_context
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" and window < max_context else None for kind in kinds]


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _mask: None, *, llmenv_route: Route, **options: Any
) -> tuple[Tensor, None]:
    number: int = module.layer_idx  # type: ignore[assignment]
    window = llmenv_route.windows[number]
    if window is not None and window != options.get("sliding_window"):
        raise NotImplementedError("the layer does not use its config's sliding window")
    softcap = options.get("softcap") if llmenv_route.capped else None
    layer = Layer(number, options.get("scaling"), window, softcap, options.get("s_aux"))
    return llmenv_route.through.attend(layer, query.to(value.dtype), key.to(value.dtype), value), None


AttentionInterface.register(_NAME, _attend)


def implementation(config: Any) -> str:
    return config._attn_implementation


@contextmanager
def routed(config: Any) -> Iterator[None]:
    """Use this module's attention inside a `with` block, and restore the model's own afterwards."""
    usual = implementation(config)
    config._attn_implementation = _NAME
    try:
        yield
    finally:
        config._attn_implementation = usual
