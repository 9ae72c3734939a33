"""From positions to tokens."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite

from llmenv.common.errors import InputError
from llmenv.games.env import number_spec, reset_mask, status
from llmenv.games.rows import Rows
from llmenv.prompting.formats import Format
from llmenv.prompting.formats import make_format as make_format
from llmenv.prompting.formats.base import pack
from llmenv.transforms.base import GameTransform

Edit = tuple[Tensor, Tensor, Tensor]
"""`keep` [B], `tokens` [B, W] and `count` [B]."""


class Prompt(GameTransform):
    """Writes the observation as an edit of the model's context: `keep` that many tokens, then append the
    first `count` of `tokens`.

    That one operation covers the next token, the opponent's reply, a rolled-back attempt, a fresh prompt
    and a new game. A live row's edit always appends something, if only the last token again, so that a
    policy gets its next distribution from the edit alone. A game is truncated once another move might
    not fit into `max_context` tokens.
    """

    component = "prompt"
    state_fields = ("base", "anchor", "written", "format")

    def __init__(self, format: Format, max_context: int | None = None) -> None:
        super().__init__(format.games)
        self.format, self.max_context, self.on_host = format, max_context, format.on_host
        self._limit = 2**31 - 1 if max_context is None else max_context
        zeros = torch.zeros_like(self.games.played)
        self.base, self.anchor = zeros, zeros.int()  # The length and the last token of the context before the reply.
        self.written = zeros  # The plies that the context shows.
        self.check_starts()

    def check_starts(self) -> None:
        needed = self.format.longest_opening + self.format.room
        if needed > self._limit:
            raise InputError(
                f"the longest prompt and a move need {needed} tokens, but the context holds {self.max_context}"
            )

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        games, reading, rejected = self.games, self.format.reader.reading, tensordict.get("rejected")
        moved = next_tensordict.get("moved").squeeze(1)
        # A rejected reply is taken back, and a legal one stays without the token that ended it.
        kept = torch.where(reading.move.bool(), reading.length - 1, self.format.reader.length)
        edit = self._last_token(kept)
        if reading.added:
            tokens, count = pack(reading.added, len(games), self.format.width, games.device)
            edit = _replace(Rows(count > 0, compact=False), count > 0, edit, (edit[0] + 1 - count, tokens, count))
        prompted = moved | rejected if self.format.renderer.converses else moved
        rows = games.rows(prompted)
        if not rows.empty:
            before, new, added = self.format.edit(
                rows, rows.take(self.base + kept), rows.take(self.written), rows.take(~rejected), self._limit
            )
            # A prompt that does not fit is never cut: the game is.
            end = before + added
            fits = (added <= self.format.width) & (end <= self._limit)
            edit = _replace(rows, fits.logical_and(added), edit, (before, new, added))
            full = ~fits | (end > self._limit - self.format.room)
            if not games.compact or full.any():
                games.cut = games.cut | rows.put(torch.zeros_like(moved), full)
                next_tensordict.update(status(games))
        live = games.live
        return self._write(
            next_tensordict, prompted, edit, None if games.compact and live.all() else rejected | moved | live
        )

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        games, mask = self.games, reset_mask(self.games, tensordict)
        edit, rows = self._last_token(self.format.reader.length), games.rows(mask)
        if not rows.empty:
            new, added = self.format.opening(rows)
            if self.format.on_host:  # `check_starts` could not foresee an opponent's first move in these formats.
                fits = added <= min(self.format.width, self._limit)
                full = ~fits | (added + self.format.room > self._limit)
                games.cut = games.cut | rows.put(torch.zeros_like(mask), full)  # The first step reports it.
                added = torch.where(fits, added, 1)
            edit = _replace(rows, added > 0, edit, (torch.zeros_like(added), new, added))
        return self._write(tensordict_reset, mask, edit)

    def _last_token(self, kept: Tensor) -> Edit:
        """The edit that repeats the last token of a context that holds `kept` [B] tokens of the reply.

        Its `tokens` have the spec's width, but are a view of one column.
        """
        last = torch.where(kept > 0, self.format.reader.tokens.gather(1, (kept - 1).relu()[:, None])[:, 0], self.anchor)
        return self.base + kept - 1, last[:, None].expand(-1, self.format.width), torch.ones_like(self.base)

    def _write(self, td: TensorDictBase, prompted: Tensor, edit: Edit, busy: Tensor | None = None) -> TensorDictBase:
        keep, tokens, count = edit
        self.base = torch.where(prompted, keep + count, self.base)
        self.anchor = torch.where(prompted, tokens.gather(1, count[:, None] - 1).squeeze(1), self.anchor)
        self.written = self.games.played
        if busy is not None:
            keep, count = keep + count * ~busy, count * busy
        return td.update({"keep": keep.int()[:, None], "tokens": tokens, "count": count.int()[:, None]})

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        for name, width in {"keep": 1, "tokens": self.format.width, "count": 1}.items():
            observation_spec.set(name, number_spec(self.games, torch.int32, width))
        return observation_spec


def _replace(rows: Rows, use: Tensor, old: Edit, new: Edit) -> Edit:
    """The `old` edit of all rows, with the `new` one of the selected rows where `use` is true."""
    if rows.index is None or not use.all():
        picks = (use, use[:, None], use)
        new = tuple(torch.where(pick, b, rows.take(a)) for pick, a, b in zip(picks, old, new, strict=True))  # type: ignore[assignment]
    return rows.put(old[0], new[0]), rows.put(old[1], new[1]), rows.put(old[2], new[2])
