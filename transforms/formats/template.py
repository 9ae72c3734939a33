"""Prompts written from a text with fields. They are tokenized on the host, for the rows that moved."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from llmenv.games import history
from llmenv.games.errors import InputError
from llmenv.games.games import Games
from llmenv.games.rows import Rows
from llmenv.games.styles import Template
from llmenv.transforms.formats.base import Format
from llmenv.transforms.lexicon import lexicon
from llmenv.transforms.readers import MarkerReader, WordReader
from llmenv.transforms.vocabulary import Vocabulary, padded

_FIELD = re.compile(r"\{(position|board|side|legal_moves|history)\}")
_ROOM = {"position": 128, "board": 256, "side": 8, "legal_moves": 1024, "history": 2048}
"""Tokens set aside for each field. A game whose prompt outgrows them is truncated."""


def fill(style: Template, games: Games, rows: Sequence[int]) -> list[str]:
    """The text of the template for each of `rows`, before any chat template."""
    game, wanted = games.game, set(_FIELD.findall(style.text))
    state = games.state.take(torch.tensor(rows, dtype=torch.int64, device=games.device))
    notation = game.notation(style.notation)
    writers = {
        "position": lambda: game.describe(state),
        "board": lambda: game.render(state),
        "side": lambda: [game.sides[turn] for turn in state.turn.tolist()],
        "legal_moves": lambda: [" ".join(sorted(moves)) for moves in game.list_moves(state, style.notation)],
        "history": lambda: [" ".join(history.spell(line, notation)) for _, line in games.lines(rows)],
    }
    values, parts = {name: writers[name]() for name in wanted}, _FIELD.split(style.text)
    return ["".join(values[p][n] if i % 2 else p for i, p in enumerate(parts)) for n in range(len(rows))]


class TemplateFormat(Format):
    on_host = True

    def __init__(self, games: Games, vocabulary: Vocabulary, style: Template, max_tokens: int | None) -> None:
        self.games, self.vocabulary, self.style = games, vocabulary, style
        if style.chat and not getattr(vocabulary.tokenizer, "chat_template", None):
            raise InputError(f"the tokenizer {vocabulary.name} has no chat template: choose another format")
        words = lexicon(vocabulary, games.game.notation(style.notation), style.lead, style.closer)
        if style.closer:
            self.reader = MarkerReader(games, words, style.opener, style.reasoning, max_tokens)
        else:
            self.reader = WordReader(games, words, max_tokens)
        (bare,) = self._encode([_FIELD.sub("", style.text)])
        self.width = len(bare) + sum(_ROOM[name] for name in _FIELD.findall(style.text))
        self.use_starts()

    def use_starts(self) -> None:
        starts = self.games.starts
        pool = Games(starts.game, len(starts), starts, capacity=0)
        self.longest_opening = max(map(len, self._encode(fill(self.style, pool, range(len(starts))))))
        if self.longest_opening > self.width:
            raise InputError(f"a start's prompt has {self.longest_opening} tokens; the limit is {self.width}")

    def opening(self, rows: Rows) -> tuple[Tensor, Tensor]:
        selected = rows.take(torch.arange(len(self.games), device=self.games.device)).tolist()
        wanted = rows.mask.nonzero().flatten().tolist()
        prompts = dict(zip(wanted, self._encode(fill(self.style, self.games, wanted)), strict=True))
        encoded = [prompts.get(row, []) for row in selected]
        tokens = padded([each[: self.width] for each in encoded], self.width).clamp(min=0)
        return tokens.to(self.games.device), torch.tensor([len(each) for each in encoded], device=self.games.device)

    def _encode(self, texts: list[str]) -> list[list[int]]:
        style, tokenizer = self.style, self.vocabulary.tokenizer
        if style.chat and texts:
            chats = [[{"role": "user", "content": text}] for text in texts]
            texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
        opener = "" if style.reasoning else style.opener
        return self.vocabulary.encode_prompts([text + opener for text in texts], chat=style.chat)
