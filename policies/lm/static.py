"""Decoding with fixed shapes and preallocated state. Nothing here reads from the device."""

import torch
from torch import Tensor

from llmenv.common.errors import InputError
from llmenv.games.stateful import Stateful
from llmenv.policies.lm.cache import Cache, Chunk
from llmenv.policies.lm.model import LanguageModel


class StaticDecoder(Stateful):
    """Each row's context and KV cache, with room for `capacity` tokens. One more place takes the writes of padding."""

    state_fields = ("tokens", "length", "cached")
    compact = False

    @torch.no_grad()
    def __init__(self, model: LanguageModel, rows: int, capacity: int) -> None:
        if model.slow:
            raise InputError(f"this model cannot decode with fixed shapes, because {model.slow}: turn compile off")
        self.model = model
        self.capacity = capacity
        self.tokens = torch.zeros(rows, capacity + 1, dtype=torch.int64, device=model.device)
        self.length = torch.zeros(rows, dtype=torch.int64, device=model.device)
        self.cached = self.length
        """[B] How much of each context the cache holds."""
        self.cache = Cache(rows, capacity + 1)
        self._rows = torch.arange(rows, device=model.device)
        self.advance(1)  # Allocates the cache.

    def edit(self, keep: Tensor, count: Tensor, tokens: Tensor, mask: Tensor) -> None:
        """Where `mask` [B] is true, keep `keep` [B] tokens and append the first `count` [B] of `tokens` [B, W]."""
        offset = torch.arange(tokens.shape[1], device=tokens.device)
        place = torch.where((offset < count[:, None]) & mask[:, None], keep[:, None] + offset, self.capacity)
        self.tokens = self.tokens.scatter(1, place.clamp(max=self.capacity), tokens.long())
        self.length = torch.where(mask, keep + count, self.length)
        self.cached = torch.where(mask, self.cached.minimum(keep), self.cached)

    def append(self, token: Tensor, mask: Tensor) -> None:
        self.edit(self.length, torch.ones_like(self.length), token[:, None], mask)

    def advance(self, width: int, spare: int = 0) -> tuple[Tensor, Tensor, Tensor]:
        """Compute up to `width` more tokens of each row, short of its last `spare`.

        Returns the features [B, D] of the last of them, [B] each row's number, and [B] the rows that are complete.
        """
        count = (self.length - spare - self.cached).clamp(0, width)
        offset = torch.arange(width, device=count.device)
        positions = (self.cached[:, None] + offset).clamp(max=self.capacity - 1)
        places = torch.where(offset < count[:, None], positions, self.capacity)
        chunk = Chunk(self.cache, positions, places, self.capacity + 1)
        hidden = self.model.through(chunk, self.tokens.gather(1, positions), positions)
        self.cached = self.cached + count
        last = (count - 1).clamp(min=0)[:, None, None].expand(-1, 1, hidden.shape[2])
        return hidden.gather(1, last)[:, 0], self._rows, (count > 0) & (self.cached == self.length)
