"""Prompts written from a text with fields. They are tokenized on the host, for the rows that moved."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from llmenv.common.errors import InputError
from llmenv.games import history
from llmenv.games.game import Game
from llmenv.games.games import Games
from llmenv.games.rows import Rows
from llmenv.games.styles import Template
from llmenv.transforms.formats.base import Format, Renderer
from llmenv.transforms.readers import Reader
from llmenv.transforms.vocabulary import Vocabulary, padded

_FIELD = re.compile(r"\{(position|board|side|legal_moves|history)\}")
_ROOM = {"position": 128, "board": 256, "side": 8, "legal_moves": 1024, "history": 2048}
"""Tokens set aside for each field. A game whose prompt outgrows them is truncated."""


class TemplateRenderer(Renderer):
    def __init__(self, game: Game, style: Template) -> None:
        super().__init__(game, style)
        self.lead = style.lead
        self.opener = style.opener
        self.closer = style.closer
        self.reasoning = style.reasoning
        self.chat = style.chat

    def prompts(self, games: Games, rows: Sequence[int]) -> list[str]:
        game = games.game
        state = games.state.take(torch.tensor(rows, dtype=torch.int64, device=games.device))
        writers = {
            "position": lambda: game.describe(state),
            "board": lambda: game.render(state),
            "side": lambda: [game.sides[turn] for turn in state.turn.tolist()],
            "legal_moves": lambda: [" ".join(sorted(moves)) for moves in game.list_moves(state, self.style.notation)],
            "history": lambda: [" ".join(history.spell(line, self.notation)) for _, line in games.lines(rows)],
        }
        parts = _FIELD.split(self.style.text)  # Every second one is a field.
        values = {name: writers[name]() for name in set(parts[1::2])}
        return ["".join(values[p][n] if i % 2 else p for i, p in enumerate(parts)) for n in range(len(rows))]

    def tokenize(self, games: Games, vocabulary: Vocabulary, max_tokens: int | None = None) -> Format:
        if self.chat and not getattr(vocabulary.tokenizer, "chat_template", None):
            raise InputError(f"the tokenizer {vocabulary.name} has no chat template: choose another format")
        return TemplateFormat(games, self.reader(games, vocabulary, max_tokens), self)


class TemplateFormat(Format):
    on_host = True

    def __init__(self, games: Games, reader: Reader, renderer: TemplateRenderer) -> None:
        super().__init__(games, reader)
        self.vocabulary = reader.lexicon.vocabulary
        self.prompts = renderer.prompts
        self.style = style = renderer.style
        (bare,) = self._encode([_FIELD.sub("", style.text)])
        self.width = len(bare) + sum(_ROOM[name] for name in _FIELD.findall(style.text))
        self.use_starts()

    def use_starts(self) -> None:
        starts = self.games.starts
        pool = Games(starts.game, len(starts), starts, capacity=0)
        self.longest_opening = max(map(len, self._encode(self.prompts(pool, range(len(starts))))))
        if self.longest_opening > self.width:
            raise InputError(f"a start's prompt has {self.longest_opening} tokens; the limit is {self.width}")

    def opening(self, rows: Rows) -> tuple[Tensor, Tensor]:
        selected = rows.take(torch.arange(len(self.games), device=self.games.device)).tolist()
        active = rows.mask.nonzero().flatten().tolist()
        prompts = dict(zip(active, self._encode(self.prompts(self.games, active)), strict=True))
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
