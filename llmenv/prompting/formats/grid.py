"""The position as one symbol a cell, assembled on the device."""

import torch
from torch import Tensor
from torch.nn.functional import embedding

from llmenv.games.games import Games
from llmenv.games.rows import Rows
from llmenv.games.styles import Grid
from llmenv.prompting.formats.base import Format, squeeze
from llmenv.prompting.reader import Reader
from llmenv.prompting.vocabulary import padded


class GridFormat(Format):
    def __init__(self, reader: Reader) -> None:
        super().__init__(reader)
        games, vocabulary, style, device = self.games, self.vocabulary, self.renderer.style, self.games.device
        assert isinstance(style, Grid)
        self.cells = self.renderer.cells
        self._symbols = padded(vocabulary.encode(style.symbols)).to(device)
        self._head = torch.tensor([vocabulary.bos], dtype=torch.int32).to(device)
        self._cue = padded(vocabulary.encode([style.cue])).to(device)
        cells = self.cells(games, games.rows(torch.ones_like(games.cut))).shape[1]
        self.width = self.longest_opening = len(vocabulary.bos) + cells * self._symbols.shape[1] + self._cue.shape[1]
        # A listing is far shorter than its width. The initial position's is about the longest.
        initial = Games(games.game.to("cpu"), 1)
        symbols = (style.symbols[cell] for cell in self.cells(initial, initial.rows(initial.live))[0].tolist())
        self.chunk = min(self.width, sum(map(len, vocabulary.encode([*symbols, style.cue]))) + len(vocabulary.bos) + 2)

    def opening(self, rows: Rows) -> tuple[Tensor, Tensor]:
        cells = embedding(self.cells(self.games, rows), self._symbols).flatten(1)
        parts = [self._head.expand(len(cells), -1), cells, self._cue.expand(len(cells), -1)]
        return squeeze(torch.cat(parts, 1), self.width)
