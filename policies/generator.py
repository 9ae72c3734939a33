"""Generators continue prompts. They know no game, and run locally or behind an endpoint."""

from collections.abc import Iterator
from typing import Generic, Literal, NamedTuple, Protocol, TypeVar

from torch import Tensor

Content = TypeVar("Content")


class Request(NamedTuple, Generic[Content]):
    prompts: dict[int, Content]
    """By row: token ids, or text or messages for a server that keeps its tokenizer to itself."""
    keys: Tensor
    """[B] Each row's source of randomness."""
    temperature: float


class Completion(NamedTuple):
    text: str
    stop: Literal["stop", "length", "refusal", "error"]
    tokens: tuple[int, ...] = ()
    """The ids of `text`, as sampled. A server gives none."""
    log_probs: tuple[float, ...] = ()
    error: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    seconds: float | None = None
    reasoning: str = ""
    """What a server returned as reasoning, apart from `text`."""


class Generator(Protocol[Content]):
    def generate(self, request: Request[Content]) -> Iterator[tuple[int, Completion]]:
        """Each row's completion, as it finishes."""
