"""A model behind an endpoint, as a player."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from llmenv.games.games import Games
from llmenv.games.player import Reply
from llmenv.policies.endpoint import Endpoint, Prompt
from llmenv.policies.generator import Completion, Request
from llmenv.policies.language import LanguagePlayer
from llmenv.transforms.chat import Conversation, Message, as_dicts
from llmenv.transforms.formats import Renderer


class EndpointPlayer(LanguagePlayer):
    """A failed request is never an illegal move: when called as a player, it raises `RunError`."""

    samples = 1

    def __init__(self, endpoint: Endpoint, renderer: Renderer, *, temperature: float = 1.0, attempts: int = 5) -> None:
        super().__init__(renderer, temperature, attempts)
        self.endpoint = endpoint
        endpoint.api = endpoint.api or ("chat" if renderer.chat else "completions")
        self.chat = endpoint.api == "chat"
        self.priced = endpoint.options.input_price is not None
        self._opened = not (self.chat or renderer.reasoning)
        # A chat reply cannot be started for the model, so it needs room to get to its answer.
        endpoint.max_tokens = endpoint.max_tokens or (renderer.reasoning or 1024 * self.chat) + 32
        if options := getattr(renderer.style, "chat_options", None):
            endpoint.fields.setdefault("chat_template_kwargs", dict(options))

    @property
    def name(self) -> str:
        return self.endpoint.url

    def ask(
        self, conversations: dict[int, Conversation], games: Games, mask: Tensor, keys: Tensor
    ) -> Iterator[tuple[int, Reply]]:
        rows = mask.nonzero().flatten().tolist()
        conversations = conversations or self._begin_turn(games, {row: [] for row in rows})
        request = Request({row: self._prompt(conversations[row]) for row in rows}, keys, self.temperature)
        check = self.journal.check_budget if self.journal else lambda: None
        for row, completion in self.endpoint.generate(request, check):
            yield row, self._read(completion, games, row)

    def as_message(self, reply: Reply) -> Message:
        return Message("assistant", self.renderer.opener * self._opened + reply.text or "…")  # Some refuse a blank.

    def setup(self) -> dict[str, Any]:
        return super().setup() | {"model": self.endpoint.model}

    def close(self) -> None:
        self.endpoint.close()

    def _prompt(self, conversation: Conversation) -> Prompt:
        if self.chat:
            return as_dicts(conversation)
        return "\n".join(message.content for message in conversation) + self.renderer.opener * self._opened

    def _read(self, completion: Completion, games: Games, row: int) -> Reply:
        renderer, options = self.renderer, self.endpoint.options
        word = None if completion.stop == "refusal" else renderer.read(completion.text, self._opened)
        position = games.state.take(torch.tensor([row], device=games.device))
        move = int(games.game.find_moves(position, [word or ""], self.notation))
        unmarked = word is None or (self.chat and not (renderer.closer or move))  # Then the move can be anywhere.
        cut_off = unmarked and completion.stop == "length" and not self._opened
        cost = completion.prompt_tokens * (options.input_price or 0)
        cost += completion.completion_tokens * (options.output_price or 0)
        return Reply(
            text=completion.text,
            answer=completion.text.strip() if unmarked else word or "",
            move=move,
            error=completion.error,
            unanswered="refused" if completion.stop == "refusal" else "cut off" if cut_off else None,
            prompt_tokens=completion.prompt_tokens,
            completion_tokens=completion.completion_tokens,
            seconds=completion.seconds,
            cost=cost / 1e6 if self.priced else None,
        )
