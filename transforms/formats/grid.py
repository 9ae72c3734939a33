"""The position as one symbol a cell, assembled on the device."""

import torch
from torch import Tensor
from torch.nn.functional import embedding

from llmenv.games.games import Games
from llmenv.games.rows import Rows
from llmenv.games.styles import Grid
from llmenv.transforms.formats.base import Format, squeeze
from llmenv.transforms.lexicon import lexicon
from llmenv.transforms.readers import WordReader
from llmenv.transforms.vocabulary import Vocabulary, padded


class GridFormat(Format):
    def __init__(self, games: Games, vocabulary: Vocabulary, style: Grid, max_tokens: int | None) -> None:
        self.games, device = games, games.device
        self.reader = WordReader(games, lexicon(vocabulary, games.game.notation(style.notation), ""), max_tokens)
        self._symbols = padded(vocabulary.encode(style.symbols)).to(device)
        self._head = torch.tensor([vocabulary.bos], dtype=torch.int32).to(device)
        self._cue = padded(vocabulary.encode([style.cue])).to(device)
        cells = games.game.cells(games.state).shape[1]
        self.width = self.longest_opening = len(vocabulary.bos) + cells * self._symbols.shape[1] + self._cue.shape[1]

    def opening(self, rows: Rows) -> tuple[Tensor, Tensor]:
        cells = embedding(self.games.game.cells(self.games.states(rows)), self._symbols).flatten(1)
        parts = [self._head.expand(len(cells), -1), cells, self._cue.expand(len(cells), -1)]
        return squeeze(torch.cat(parts, 1), self.width)
