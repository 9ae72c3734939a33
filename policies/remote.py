"""A model behind an endpoint, as a player."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from llmenv.common.errors import RunError
from llmenv.common.reasoning import has_marks, open_mark
from llmenv.games.games import Games
from llmenv.games.player import Reply
from llmenv.policies.endpoint import ANSWER_TOKENS, Endpoint, Prompt
from llmenv.policies.generator import Completion, Request
from llmenv.policies.language import LanguagePlayer
from llmenv.transforms.chat import Conversation, Message, as_dicts
from llmenv.transforms.formats import Renderer

_PATIENCE = (36, 52, 68)
"""A run stops after this many cut-off replies, if 0, 1 or 2 others have come. With more, it never does."""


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
        self._opener = renderer.opener if self._opened else ""
        self._cut_off = self._finished = 0
        # A chat reply cannot be started for the model, so by default it has room for any reasoning.
        if endpoint.budget is None and (renderer.reasoning or not self.chat):
            endpoint.budget = renderer.reasoning + ANSWER_TOKENS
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
        for row, completion in self.endpoint.generate(request, self._check):
            reply = self._read(completion, games, row)
            if reply.unanswered == "cut off":
                self._cut_off += 1
            elif not reply.error:
                self._finished += 1
            yield row, reply

    def as_message(self, reply: Reply) -> Message:
        text = "" if reply.unanswered == "cut off" else reply.text  # A draft would fill the context.
        return Message("assistant", self._opener + text or "…")  # Some refuse a blank.

    def setup(self) -> dict[str, Any]:
        return super().setup() | {"model": self.endpoint.model, "max_tokens": self.endpoint.max_tokens}

    def close(self) -> None:
        self.endpoint.close()

    def _check(self) -> None:
        """Raise `RunError` if no more requests should be paid for."""
        if self.journal:
            self.journal.check_budget()
        if self._finished < len(_PATIENCE) and self._cut_off >= _PATIENCE[self._finished]:
            count = f"{self._cut_off} of {self._cut_off + self._finished}"
            self._cut_off = self._finished = 0
            raise RunError(
                f"{count} replies were cut off by the token limit ({self.endpoint.max_tokens or 'not sent'}): "
                f"give the model more, as in {self.name},max_tokens=N, or have it reason less"
            )

    def _prompt(self, conversation: Conversation) -> Prompt:
        if self.chat:
            return as_dicts(conversation)
        return "\n".join(message.content for message in conversation) + self._opener

    def _read(self, completion: Completion, games: Games, row: int) -> Reply:
        renderer, options = self.renderer, self.endpoint.options
        text, at_limit = completion.text, completion.stop == "length"
        if completion.stop == "stop" and not text.strip():  # Some servers take a whole reply for reasoning.
            text = completion.reasoning or text
        # A chat template may open the reasoning in the prompt. Then nothing in the reply shows that it is a draft.
        draft = at_limit and self.chat and not (completion.reasoning or has_marks(text))
        word = None if draft or completion.stop == "refusal" else renderer.read(text, self._opened)
        position = games.state.take(torch.tensor([row], device=games.device))
        move = int(games.game.find_moves(position, [word or ""], self.notation))
        unmarked = word is None or (self.chat and not (renderer.closer or move))  # Then the move can be anywhere.
        # A base model whose answer was started for it runs on to the limit, whatever its move.
        cut_off = at_limit and (bool(open_mark(text)) and not move if self._opened else unmarked)
        cost = completion.prompt_tokens * (options.input_price or 0)
        cost += completion.completion_tokens * (options.output_price or 0)
        return Reply(
            text=text,
            answer=text.strip() if unmarked else word or "",
            move=move,
            error=completion.error,
            unanswered="refused" if completion.stop == "refusal" else "cut off" if cut_off else None,
            prompt_tokens=completion.prompt_tokens,
            completion_tokens=completion.completion_tokens,
            seconds=completion.seconds,
            cost=cost / 1e6 if self.priced else None,
        )
