"""The token view of a `Template`. Prompts are tokenized on the host, for the rows that need one."""

import re
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor

from llmenv.common.errors import InputError
from llmenv.games import history
from llmenv.games.games import Games
from llmenv.games.rows import Rows
from llmenv.transforms.chat import ChatTemplate, Conversation, Message
from llmenv.transforms.formats.base import Format, Renderer
from llmenv.transforms.readers import Reader

_ROOM = {"position": 128, "board": 256, "side": 8, "legal_moves": 1024, "history": 2048, "last_move": 16}
"""Tokens set aside for each field. A game whose prompt outgrows them is truncated."""
FIELD = re.compile(rf"\{{({'|'.join(_ROOM)})\}}")
_REJECTIONS = 5  # In one turn, for which a conversation has room.
_REASON = 128  # Tokens for `{reason}`, and for a chat template's own around two messages.
_WIDEST = 2**15


class TemplateFormat(Format):
    """A fresh prompt for each move."""

    on_host = True

    def __init__(self, games: Games, reader: Reader, renderer: Renderer) -> None:
        super().__init__(games, reader)
        self.vocabulary = reader.lexicon.vocabulary
        self.renderer = renderer
        self.style = style = renderer.style
        self.template = ChatTemplate(self.vocabulary, style) if style.chat else None
        reader.thought = self.template.thought if self.template else ""
        bare = [Message("user", FIELD.sub("", style.system + style.text))]
        self.width = len(self._encode([bare])[0]) + _room(style.system + style.text) + 32 * bool(style.system)
        self.use_starts()

    def use_starts(self) -> None:
        starts = self.games.starts
        pool = Games(starts.game, len(starts), starts, capacity=0)
        self.longest_opening = max(map(len, self._encode(self._begin(pool, range(len(starts))))))
        if self.longest_opening > self.width:
            raise InputError(f"a start's prompt has {self.longest_opening} tokens; the limit is {self.width}")

    def opening(self, rows: Rows) -> tuple[Tensor, Tensor]:
        active = rows.mask.nonzero().flatten().tolist()
        return self._pack(rows, dict(zip(active, self._encode(self._begin(self.games, active)), strict=True)))

    def _begin(self, games: Games, rows: Sequence[int]) -> list[Conversation]:
        return self.renderer.ask(games, rows, [[]] * len(rows))

    def _encode(self, conversations: list[Conversation]) -> list[list[int]]:
        if self.template is not None:
            return self.vocabulary.encode_prompts(list(map(self.template.text, conversations)), chat=True)
        opener = "" if self.style.reasoning else self.style.opener
        return self.vocabulary.encode_prompts([message.content + opener for (message,) in conversations])

    def _pack(self, rows: Rows, by_row: dict[int, list[int]]) -> tuple[Tensor, Tensor]:
        tokens = torch.zeros(len(self.games), self.width, dtype=torch.int32)
        count = torch.zeros(len(self.games), dtype=torch.int64)
        for row, each in by_row.items():
            tokens[row, : len(each)] = torch.tensor(each[: self.width])
            count[row] = len(each)
        return rows.take(tokens.to(self.games.device)), rows.take(count.to(self.games.device))


class DialogueFormat(TemplateFormat):
    """A conversation for each row. An edit keeps as much of the context as the chat template does."""

    converses = True
    state_fields = ("conversations", "prompts", "sampled")
    template: ChatTemplate

    def __init__(self, games: Games, reader: Reader, renderer: Renderer) -> None:
        super().__init__(games, reader, renderer)
        style = self.style
        question, feedback = (len(text) + _room(text) + _REASON for text in (style.follow_up, style.feedback))
        turn = max(self.width, question) + reader.limit + _REJECTIONS * (feedback + reader.limit)
        self.width = min(max(_WIDEST, turn), self.width + (style.turns + 1) * turn)
        self.conversations: list[Conversation] = [[] for _ in range(len(games))]
        self.prompts: list[list[int]] = [[] for _ in range(len(games))]
        self.sampled: list[list[int]] = [[] for _ in range(len(games))]
        """The tokens of each row's attempt so far."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.conversations = [[Message(*message) for message in each] for each in self.conversations]

    def encode(self, conversation: Conversation, limit: int) -> list[int]:
        return self.template.encode_within(conversation, min(limit - self.room, self.width))

    def observe(self, token: Tensor, active: Tensor) -> None:
        for sampled, each, acts in zip(self.sampled, token.tolist(), active.tolist(), strict=True):
            if acts:
                sampled.append(each)

    def opening(self, rows: Rows) -> tuple[Tensor, Tensor]:
        active = rows.mask.nonzero().flatten().tolist()
        conversations = self._begin(self.games, active)
        for row, conversation, prompt in zip(active, conversations, self._encode(conversations), strict=True):
            self._hold(row, conversation, prompt)
        return self._pack(rows, {row: self.prompts[row] for row in active})

    def edit(self, rows: Rows, length: Tensor, first: Tensor, shown: Tensor, limit: int) -> tuple[Tensor, ...]:
        games = self.games
        numbers = rows.take(torch.arange(len(games), device=games.device)).tolist()
        keep = torch.zeros(len(games), dtype=torch.int64)
        new = {}
        for row, ply, legal in zip(numbers, first.tolist(), shown.tolist(), strict=True):
            if not rows.mask[row]:
                continue
            context = self.prompts[row] + self.sampled[row][:-1]
            conversation = self._go_on(row, ply, legal)
            prompt = self.encode(conversation, limit)
            shared = len(commonprefix([context, prompt[:-1]]))
            keep[row] = shared = shared if 2 * shared >= len(context) else 0  # Little in common: a new tree is cheaper.
            new[row] = prompt[shared:]
            self._hold(row, conversation, prompt)
        return rows.take(keep.to(games.device)), *self._pack(rows, new)

    def _go_on(self, row: int, ply: int, legal: bool) -> Conversation:
        games, renderer = self.games, self.renderer
        tokens = [token for token in self.sampled[row] if token not in self.vocabulary.stops]
        if legal and self.reader.lexicon.needs_ender and self.vocabulary.pieces[self.sampled[row][-1]]:
            tokens.pop()  # It only ended the move.
        start = self.reader.thought if renderer.reasoning else renderer.opener
        answer = Message("assistant", start + "".join(map(self.vocabulary.shown, tokens)), tokens)
        if games.played[row] == ply:
            return renderer.ask_again(games, row, self.conversations[row], answer)
        if not legal:  # A move was played for the model.
            (move,) = history.spell([int(games.moves[row, ply])], renderer.notation)
            answer = Message("assistant", renderer.example(move))
        return renderer.ask(games, [row], [[*self.conversations[row], answer]])[0]

    def _hold(self, row: int, conversation: Conversation, prompt: list[int]) -> None:
        self.conversations[row] = conversation
        self.prompts[row] = prompt
        self.sampled[row] = []


def _room(text: str) -> int:
    return sum(_ROOM[name] for name in FIELD.findall(text))
