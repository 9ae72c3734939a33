"""What a model wrote, before it is judged."""

from typing import Literal, NamedTuple


class Completion(NamedTuple):
    text: str
    stop: Literal["stop", "length", "refusal", "error"] = "stop"
    tokens: tuple[int, ...] = ()
    """The ids that end `text`, as sampled. A server gives none."""
    error: str | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    seconds: float | None = None
    cost: float | None = None
    reasoning: str = ""
    """What a server returned as reasoning, apart from `text`."""
    draft: bool = False
    """All of `text` may be reasoning, which the prompt opened."""
    move: int | None = None
    """The legal move or `NO_MOVE`, if the reader has read it from the tokens."""
    forced: bool = False
