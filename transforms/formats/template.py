"""Prompts written from texts with fields, as text and as conversations."""

import re
from collections.abc import Sequence

import torch

from llmenv.games import history
from llmenv.games.fields import unescape
from llmenv.games.game import Game
from llmenv.games.games import Games
from llmenv.games.styles import Template
from llmenv.transforms.chat import Conversation, Message, last_turns
from llmenv.transforms.formats.base import Format, Renderer
from llmenv.transforms.formats.host import FIELD, DialogueFormat, TemplateFormat
from llmenv.transforms.vocabulary import Vocabulary

_QUOTABLE = re.compile(r"[\w+#=:.\- ]{0,24}")  # Anything else could carry a chat template's own tokens.


class TemplateRenderer(Renderer):
    def __init__(self, game: Game, style: Template) -> None:
        super().__init__(game, style)
        self.lead = style.lead
        self.opener = style.opener
        self.closer = style.closer
        self.reasoning = style.reasoning
        self.chat = style.chat
        self.converses = bool(style.turns or style.feedback)

    def prompts(self, games: Games, rows: Sequence[int]) -> list[str]:
        return self._fill(self.style.text, games, rows)

    def ask(self, games: Games, rows: Sequence[int], earlier: Sequence[Conversation]) -> list[Conversation]:
        style = self.style
        texts = self.prompts(games, rows)
        systems = self._fill(style.system, games, rows)
        follow_ups = self._fill(style.follow_up, games, rows) if style.follow_up and any(earlier) else texts
        return [
            [*last_turns(before, style.turns), Message("user", follow_up)]
            if before and style.turns
            else [Message("system", system)] * bool(system) + [Message("user", text)]
            for before, system, text, follow_up in zip(earlier, systems, texts, follow_ups, strict=True)
        ]

    def ask_again(self, games: Games, row: int, conversation: Conversation, rejected: Message) -> Conversation:
        if not self.style.feedback:
            return conversation
        word = self.read(rejected.content, opened=False)
        if word is None or not _QUOTABLE.fullmatch(word):
            reason = f"Your reply has no move in the form {self.example('MOVE').strip()}."
        else:
            reason = games.game.explain(self._fill("{position}", games, [row])[0], word, self.style.notation)
        (text,) = self._fill(self.style.feedback, games, [row])
        return [*conversation, rejected, Message("feedback", text.replace("{reason}", reason))]

    def tokenize(self, games: Games, vocabulary: Vocabulary, max_tokens: int | None = None) -> Format:
        kind = DialogueFormat if self.converses else TemplateFormat
        return kind(games, self.reader(games, vocabulary, max_tokens), self)

    def _fill(self, text: str, games: Games, rows: Sequence[int]) -> list[str]:
        parts = FIELD.split(unescape(text))  # Every second one is a field.
        values = {name: self._field(name, games, rows) for name in set(parts[1::2])}
        return ["".join(values[p][n] if i % 2 else p for i, p in enumerate(parts)) for n in range(len(rows))]

    def _field(self, name: str, games: Games, rows: Sequence[int]) -> list[str]:
        game = games.game
        state = games.state.take(torch.tensor(rows, dtype=torch.int64, device=games.device))
        match name:
            case "position":
                return game.describe(state)
            case "board":
                return game.render(state)
            case "side":
                return [game.sides[turn] for turn in state.turn.tolist()]
            case "legal_moves":
                return [" ".join(sorted(moves)) for moves in game.list_moves(state, self.style.notation)]
            case "history":
                return [" ".join(history.spell(line, self.notation)) for _, line in games.lines(rows)]
        return ["".join(history.spell(line[-1:], self.notation)) or "none" for _, line in games.lines(rows)]
