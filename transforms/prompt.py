"""From positions to tokens."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.functional import pad
from torchrl.data import Composite

from llmenv.common.errors import InputError
from llmenv.games.env import number_spec, reset_mask, status
from llmenv.games.rows import Rows
from llmenv.transforms.base import GameTransform
from llmenv.transforms.formats import Format


class Prompt(GameTransform):
    """Writes the observation as an edit of the model's context: `keep` that many tokens, then append the
    first `count` of `tokens`.

    That one operation covers the next token, the opponent's reply, a rolled-back attempt, a fresh prompt
    and a new game. A live row's edit always appends something, if only the last token again, so that a
    policy gets its next distribution from the edit alone. A game is truncated once another move might
    not fit into `max_context` tokens.
    """

    component = "prompt"
    state_fields = ("length", "last", "base", "anchor", "written", "format")

    def __init__(self, format: Format, max_context: int | None = None) -> None:
        super().__init__(format.games)
        self.format, self.max_context, self.on_host = format, max_context, format.on_host
        self._limit = 2**31 - 1 if max_context is None else max_context
        zeros = torch.zeros_like(self.games.played)
        self.length, self.last = zeros, zeros.int()  # Of the context: its length and its last token.
        self.base, self.anchor = zeros, zeros.int()  # The same, as they were before the current attempt.
        self.written = zeros  # The plies that the context shows.
        self.check_starts()

    def check_starts(self) -> None:
        needed = self.format.longest_opening + self.format.room
        if needed > self._limit:
            raise InputError(
                f"the longest prompt and a move need {needed} tokens, but the context holds {self.max_context}"
            )

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        games, pending, rejected = self.games, tensordict.get("pending"), tensordict.get("rejected")
        moved = next_tensordict.get("moved").squeeze(1)
        # Unless the row moved: append the token, or go back to before a rejected attempt.
        length = torch.where(rejected, self.base, self.length + pending)
        token = tensordict.get("action").reshape(-1).int()
        last = torch.where(pending, token, torch.where(rejected, self.anchor, self.last))
        tokens = pad(last[:, None], (0, self.format.width - 1))
        keep, count = length - 1, torch.ones_like(length)
        prompted = moved
        if self.format.converses:
            prompted = moved | rejected
            self.format.observe(token, prompted | pending)
        rows = games.rows(prompted)
        if not rows.empty:
            before, new, added = self.format.edit(
                rows, rows.take(length), rows.take(self.written), rows.take(~rejected), self._limit
            )
            # A prompt that does not fit is never cut: the game is.
            end = before + added
            fits = (added <= self.format.width) & (end <= self._limit)
            keep, tokens, count = self._edit(rows, fits.logical_and(added), (keep, tokens, count), (before, new, added))
            full = ~fits | (end > self._limit - self.format.room)
            if not games.compact or full.any():
                games.cut = games.cut | rows.put(torch.zeros_like(moved), full)
                next_tensordict.update(status(games))
        live = games.live
        busy = None if games.compact and live.all() else pending | rejected | moved | live
        return self._write(next_tensordict, prompted, keep, tokens, count, busy)

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        games, mask = self.games, reset_mask(self.games, tensordict)
        tokens = pad(self.last[:, None], (0, self.format.width - 1))
        keep, count, rows = self.length - 1, torch.ones_like(self.length), games.rows(mask)
        if not rows.empty:
            new, added = self.format.opening(rows)
            if self.format.on_host:  # `check_starts` could not foresee an opponent's first move in these formats.
                fits = added <= min(self.format.width, self._limit)
                full = ~fits | (added + self.format.room > self._limit)
                games.cut = games.cut | rows.put(torch.zeros_like(mask), full)  # The first step reports it.
                added = torch.where(fits, added, 1)
            fresh = (torch.zeros_like(added), new, added)
            keep, tokens, count = self._edit(rows, added > 0, (keep, tokens, count), fresh)
        return self._write(tensordict_reset, mask, keep, tokens, count)

    @staticmethod
    def _edit(rows: Rows, use: Tensor, old: tuple[Tensor, ...], new: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """The `old` edit of all rows, with the `new` one of the selected rows where `use` is true."""
        if rows.index is not None and use.all():
            return tuple(map(rows.put, old, new))
        picks = (use, use[:, None], use)
        parts = zip(picks, old, new, strict=True)
        return tuple(rows.put(a, torch.where(pick, b, rows.take(a))) for pick, a, b in parts)

    def _write(
        self,
        td: TensorDictBase,
        prompted: Tensor,
        keep: Tensor,
        tokens: Tensor,
        count: Tensor,
        busy: Tensor | None = None,
    ) -> TensorDictBase:
        self.length, self.last = keep + count, tokens.gather(1, count[:, None] - 1).squeeze(1)
        self.base = torch.where(prompted, self.length, self.base)
        self.anchor, self.written = torch.where(prompted, self.last, self.anchor), self.games.played
        if busy is not None:
            keep, count = torch.where(busy, keep, self.length), count * busy
        return td.update({"keep": keep.int()[:, None], "tokens": tokens, "count": count.int()[:, None]})

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        for name, width in {"keep": 1, "tokens": self.format.width, "count": 1}.items():
            observation_spec.set(name, number_spec(self.games, torch.int32, width))
        return observation_spec
