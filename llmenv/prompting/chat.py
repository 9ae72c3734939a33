"""Conversations, and their tokens under a tokenizer's chat template."""

from collections.abc import Sequence
from os.path import commonprefix
from typing import Literal, NamedTuple

from jinja2 import TemplateError

from llmenv.common.errors import InputError
from llmenv.common.reasoning import open_mark
from llmenv.games.styles import Template
from llmenv.prompting.vocabulary import Vocabulary

_PLACE = "\ue000"  # Marks a place in a message, so that it can be found in what the template makes of it.


class Message(NamedTuple):
    role: Literal["system", "user", "assistant", "feedback"]
    """Feedback comes from the user, but begins no turn."""
    content: str
    tokens: Sequence[int] = ()
    """The sampled ids that end `content`, if a local model wrote it."""


Conversation = list[Message]


def as_dicts(conversation: Conversation) -> list[dict[str, str]]:
    """The messages as chat APIs take them."""
    return [{"role": role.replace("feedback", "user"), "content": content} for role, content, _ in conversation]


def last_turns(conversation: Conversation, count: int) -> Conversation:
    """The system prompt and the last `count` turns."""
    starts = [number for number, message in enumerate(conversation) if message.role == "user"]
    if len(starts) <= count:
        return conversation
    return conversation[: starts[0]] + (conversation[starts[-count] :] if count else [])


class ChatTemplate:
    """Writes the prompt that ends where the model's answer, or its reasoning, begins."""

    def __init__(self, vocabulary: Vocabulary, style: Template) -> None:
        if not getattr(vocabulary.tokenizer, "chat_template", None):
            raise InputError(f"the tokenizer {vocabulary.name} has no chat template: choose another format")
        self.vocabulary = vocabulary
        self.options = {"enable_thinking": bool(style.reasoning), **style.chat_options}
        question = [Message("user", "?")]
        try:
            self._has_system = _PLACE in self._render([Message("system", _PLACE), *question])
        except InputError:
            self._has_system = False
        prompt = self._render(question)
        self.thought = open_mark(prompt.rpartition("?")[2])
        """The mark with which a prompt opens the model's reasoning, if it does."""
        self._cue = self._lead = ""  # What a prompt ends with, and what takes its place.
        if not style.reasoning:
            # The template shows best how an answer without reasoning begins: in a channel, or after an empty thought.
            answered = self._render([*question, Message("assistant", _PLACE)], cue=False).partition(_PLACE)[0]
            if self.thought or (answered.startswith(prompt) and answered[len(prompt) :].strip()):
                shared = len(commonprefix([prompt, answered]))
                self._cue = prompt[shared:]
                self._lead = answered[shared:]
            self._lead += style.opener
            self.thought = ""

    def text(self, conversation: Conversation) -> str:
        if conversation[0].role == "system" and not self._has_system:
            system, first, *rest = conversation
            conversation = [Message("user", f"{system.content}\n\n{first.content}"), *rest]
        return self._render(conversation).removesuffix(self._cue) + self._lead

    def encode(self, conversation: Conversation) -> list[int]:
        """The tokens of `text`. Whatever the template keeps of a sampled message keeps its ids."""
        marked = list(map(self._mark, conversation))
        sampled = [message.tokens for message in marked if message.tokens]
        parts = self.text(marked).split(_PLACE)
        if len(parts) != len(sampled) + 1:
            raise InputError(f"the chat template of {self.vocabulary.name} drops or repeats the model's turns")
        tokens: list[int] = []
        for part, ids in zip(parts, [*sampled, ()], strict=True):
            first, end = len(ids), len(part)
            while first and part.endswith(piece := self.vocabulary.shown(ids[first - 1]), 0, end):
                end -= len(piece)
                first -= 1
            part = part[:end]
            tokens += (
                self.vocabulary.encode_rest(part) if tokens else self.vocabulary.encode_prompts([part], chat=True)[0]
            )
            tokens += ids[first:]
        return tokens

    def encode_within(self, conversation: Conversation, limit: int) -> list[int]:
        """As `encode`, without as many of the oldest turns, and then of the rejected replies, as it takes to fit."""
        while len(tokens := self.encode(conversation)) > limit:
            questions = [number for number, message in enumerate(conversation) if message.role == "user"]
            if len(questions) > 1:
                conversation = last_turns(conversation, len(questions) - 1)
            elif conversation[-1].role == "feedback":
                conversation = conversation[: questions[0] + 1] + conversation[questions[0] + 3 :]
            else:
                break
        return tokens

    def _mark(self, message: Message) -> Message:
        """Mark where the sampled ids end, but before white space at the end, which a template may trim."""
        tokens = list(message.tokens)
        content, tail = message.content, ""
        if content.endswith(text := self.vocabulary.decode(tokens)):  # Token by token, a split character is garbled.
            content = content.removesuffix(text) + "".join(map(self.vocabulary.shown, tokens))
        while tokens and self.vocabulary.shown(tokens[-1])[-1:].isspace():
            tail = self.vocabulary.shown(tokens.pop()) + tail
        head = content.removesuffix(tail).replace(_PLACE, "")
        return Message(message.role, head + _PLACE * bool(tokens) + tail, tokens)

    def _render(self, conversation: Conversation, cue: bool = True) -> str:
        try:
            return self.vocabulary.tokenizer.apply_chat_template(
                as_dicts(conversation), tokenize=False, add_generation_prompt=cue, **self.options
            )
        except (TemplateError, TypeError) as error:
            raise InputError(f"the chat template of {self.vocabulary.name} fails: {error}") from None
