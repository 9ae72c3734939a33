"""A KV cache in which each row has its own write position, and the two kinds of forward pass over it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from llmenv.policies.lm.attention import Layer
from llmenv.policies.lm.contexts import ragged

_SHORT = 16
"""Rows with more new tokens than this attend apart from the others, which would be padded to match."""


class Cache:
    """Keys and values as [B, heads, capacity, size] for each layer. The capacity grows on demand."""

    def __init__(self, rows: int, limit: int) -> None:
        self.rows, self.limit = rows, limit
        self.layers: dict[int, list[Tensor]] = {}

    def reserve(self, layer: int, like: tuple[Tensor, Tensor], length: int) -> list[Tensor]:
        if layer not in self.layers:
            self.layers[layer] = [x.new_zeros(self.rows, x.shape[1], 0, x.shape[3]) for x in like]
        capacity = self.layers[layer][0].shape[2]
        if capacity < length:
            extra = min(max(length + 8, 2 * capacity), self.limit) - capacity
            self.layers[layer] = [pad(x, (0, 0, 0, extra)) for x in self.layers[layer]]
        return self.layers[layer]


class _Group(NamedTuple):
    """Rows that attend together, with their queries padded to one width."""

    rows: Tensor | None  # [R] None for all rows, which reads the cache without a copy.
    queries: Tensor  # [R * W] Indices into the packed tokens.
    places: Tensor  # [N'] Where the group's real queries are among those.
    positions: Tensor  # [R, W]
    length: int
    masks: dict[int | None, Tensor]  # By window.


class Plan:
    """One forward pass, in which row `rows[i]` computes the positions from `start[i]` up to `end[i]`.

    It is planned on the host, and all new tokens form one packed sequence, so nothing but attention is padded.
    `copies` (to, from, position) fills rows from others that hold the same context.
    """

    def __init__(
        self,
        cache: Cache,
        rows: np.ndarray,
        start: np.ndarray,
        end: np.ndarray,
        copies: np.ndarray,
        device: torch.device,
    ) -> None:
        self.cache, self.device, self.length = cache, device, int(end.max())
        counts = end - start
        order = np.argsort(counts > _SHORT, kind="stable")
        run, offset = ragged(counts[order])
        self.host_row, self.host_position = rows[order][run], start[order][run] + offset
        first = np.empty_like(counts)
        first[order] = np.cumsum(counts[order]) - counts[order]
        self.row, self.position = self._send(np.stack([self.host_row, self.host_position]))
        self.last = self._send(first + counts - 1)
        """Each row's last token, among the packed ones."""
        self.copies = self._send(copies) if copies.size else None
        parts = (part for part in (counts <= _SHORT, counts > _SHORT) if part.any())
        self.groups = [self._group(rows[part], start[part], counts[part], first[part]) for part in parts]

    def _group(self, rows: np.ndarray, start: np.ndarray, counts: np.ndarray, first: np.ndarray) -> _Group:
        width, length = int(counts.max()), int((start + counts).max())
        whole = width <= _SHORT and 2 * len(rows) > self.cache.rows
        slots, size = (rows, self.cache.rows) if whole else (np.arange(len(rows)), len(rows))
        run, offset = ragged(counts)
        places = slots[run] * width + offset
        layout = np.zeros((2, size * width), np.int64)
        layout[:, places] = first[run] + offset, start[run] + offset
        queries, position = self._send(layout)
        selected = None if whole else self._send(rows)
        return _Group(selected, queries, self._send(places), position.view(size, width), length, {})

    def _send(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        stores = self.cache.reserve(layer.number, (key, value), self.length)
        for store, new in zip(stores, (key, value), strict=True):
            store[self.row, :, self.position] = new[0].transpose(0, 1)
            if self.copies is not None:
                target, source, position = self.copies
                store[target, :, position] = store[source, :, position]
        packed = query[0].transpose(0, 1)
        outputs = []
        for group in self.groups:
            if layer.window not in group.masks:
                group.masks[layer.window] = layer.mask(group.positions, group.length)
            used = (store[:, :, : group.length] for store in stores)
            keys, values = (x if group.rows is None else x.index_select(0, group.rows) for x in used)
            queries = packed.index_select(0, group.queries).unflatten(0, group.positions.shape).transpose(1, 2)
            mixed = layer.attend(queries, keys, values, group.masks[layer.window])
            outputs.append(mixed.transpose(1, 2).flatten(0, 1).index_select(0, group.places))
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs))[None]


class Chunk:
    """One forward pass with fixed shapes, whose tokens [B, W] lie at `positions` and are stored at `places`.

    No context is longer than `length`.
    """

    def __init__(self, cache: Cache, positions: Tensor, places: Tensor, length: int) -> None:
        self.cache, self.positions, self.places, self.length = cache, positions, places, length
        self._rows = torch.arange(cache.rows, device=positions.device)[:, None]
        self._masks: dict[int | None, Tensor] = {}  # By window.

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        stores = self.cache.reserve(layer.number, (key, value), self.length)
        for store, new in zip(stores, (key, value), strict=True):
            store[self._rows, :, self.places] = new.transpose(1, 2)  # The compiler would copy it for a `scatter_`.
        if layer.window not in self._masks:
            self._masks[layer.window] = layer.mask(self.positions, self.length)
        keys, values = (store[:, :, : self.length] for store in stores)
        return layer.attend(query, keys, values, self._masks[layer.window]).transpose(1, 2).contiguous()
