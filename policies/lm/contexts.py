"""Each row's context, kept on the host by applying the env's edits."""

from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase


class Edits(NamedTuple):
    """Observations on the host: keep the first `keep` tokens, then append `count` of `tokens`.

    A row with a count of 0 is idle, and its context stays as it is.
    """

    keep: np.ndarray  # [B]
    count: np.ndarray  # type: ignore[assignment]  # [B]
    tokens: np.ndarray  # [B, W]

    @classmethod
    def read(cls, td: TensorDictBase) -> "Edits":
        """Fetch them in one transfer. Rows that are `done` need no action, so they count as idle."""
        count = td.get("count") * ~td.get("done") if "done" in td else td.get("count")
        packed = torch.cat([td.get("keep"), count, td.get("tokens")], -1).cpu().numpy()
        return cls(packed[..., 0], packed[..., 1], packed[..., 2:])

    @classmethod
    def replacing(cls, rows: int, contexts: dict[int, list[int]]) -> "Edits":
        """Edits that give some of the rows whole new contexts."""
        count = np.zeros(rows, np.int32)
        tokens = np.zeros((rows, max(map(len, contexts.values()))), np.int32)
        for row, context in contexts.items():
            count[row] = len(context)
            tokens[row, : len(context)] = context
        return cls(np.zeros_like(count), count, tokens)

    def lists(self) -> list[tuple[int, list[int]]]:
        """For each row: what to keep, and the tokens to append."""
        flat = self.tokens[np.arange(self.tokens.shape[1]) < self.count[:, None]].tolist()
        ends = self.count.cumsum().tolist()
        return [(keep, flat[start:end]) for keep, start, end in zip(self.keep.tolist(), [0, *ends], ends, strict=False)]


class Contexts:
    def __init__(self, rows: int) -> None:
        self.tokens = np.zeros((rows, 16), np.int32)
        self.length = np.zeros(rows, np.int64)

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"tokens": torch.from_numpy(self.tokens), "length": torch.from_numpy(self.length)}

    def load_state_dict(self, state: dict[str, torch.Tensor]) -> None:
        self.tokens = state["tokens"].cpu().numpy().copy()
        self.length = state["length"].cpu().numpy().copy()

    def __getitem__(self, row: int) -> list[int]:
        return self.tokens[row, : self.length[row]].tolist()

    def apply(self, edits: Edits) -> np.ndarray:
        """Apply one edit a row. Returns [B] how many leading tokens are as they were."""
        keep = np.where(edits.count > 0, edits.keep, self.length)
        if (keep > self.length).any():
            raise RuntimeError("the policy missed an observation: it must see every step from a reset on")
        row, offset = ragged(edits.count)
        place, new = keep[row] + offset, edits.tokens[row, offset]
        end = keep + edits.count
        if end.max() > self.tokens.shape[1]:
            self.tokens = np.pad(self.tokens, ((0, 0), (0, end.max())))
        same = np.minimum(self.length, end)
        differs = self.tokens[row, place] != new
        np.minimum.at(same, row[differs], place[differs])
        self.tokens[row, place], self.length = new, end.astype(np.int64)
        return same


def ragged(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of these lengths laid end to end, each element's run and its offset in that run."""
    run = np.repeat(np.arange(len(counts)), counts)
    return run, np.arange(len(run)) - (np.cumsum(counts) - counts)[run]
