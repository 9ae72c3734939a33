"""The ways in which a game offers to write its positions and moves. Transforms turn them into tokens."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from llmenv.common.errors import InputError
from llmenv.common.options import refuse_secrets, without_secrets
from llmenv.common.quoting import quote
from llmenv.games.fields import TEXTS, check_fields, escape_texts, split_fields, unescape

if TYPE_CHECKING:  # The command line's help needs this module, and cannot wait for torch.
    from torch import Tensor

MAX_TURNS = 500
FEEDBACK = "{reason} Answer again, with a legal move."
_VERSION = 2
"""Of a stored template whose texts are as they were written. With no version, they are as the model saw them."""
_CHAT_FIELDS = ("system", "turns", "follow_up", "feedback", "chat_options")


@dataclass(frozen=True, eq=False)
class Notation:
    """How every move of a game is spelled."""

    words: tuple[str, ...]
    """By move code. Codes may share a word, but the legal moves of one position never do."""
    marks: tuple[str, ...] = ("",)
    """Optional suffixes, by `State.mark`. A later mark implies the earlier ones, as mate implies check."""
    mirrored: bool = False
    """Whether the second player's moves are spelled on a board that is turned to face it."""
    prefix_free: bool = False
    """Whether no word begins another. Then a move ends with its last token, and needs none to end it."""
    title: str = ""
    """What the game's own prompts call it."""

    @cached_property
    def spellings(self) -> frozenset[str]:
        """Every move, with and without each suffix."""
        return frozenset(word + mark for word in set(self.words[1:]) - {""} for mark in self.marks)

    def spell(self, move: int, mark: int = 0) -> str:
        return self.words[move] + (self.marks[mark] if mark < len(self.marks) else "")


@dataclass(frozen=True)
class Transcript:
    """The game so far as one growing text, which the model continues."""

    notation: str
    opening: Callable[[str | None, int], str]
    """The text up to the first move, given the start (None for the initial position) and its ply."""
    before: Callable[[int], str] = lambda _ply: ""
    """The text between the previous move and the move of this ply."""
    lead: str = " "
    """What each move starts with."""


@dataclass(frozen=True)
class Grid:
    """A fresh prompt for each move, with one symbol for each of `Game.cells`."""

    notation: str
    symbols: tuple[str, ...]
    """By cell value."""
    names: tuple[str, ...] = ()
    """By cell, where moves name cells. The built-in tokenizer makes each name one token."""
    cue: str = ">"
    """The text after the last cell."""


@dataclass(frozen=True, kw_only=True)
class Listing(Grid):
    """A `Grid` that writes its own `items` in place of the cells. A symbol may be empty, to save its token."""

    items: "Callable[[Any, Tensor], Tensor]"
    """[B, N] Indices into `symbols`, from a state and `Games.recent`."""
    features: Callable[[str], tuple[str, ...]]
    """What one of the `names` has in common with others, such as its file. Those that share any learn together."""
    words: Callable[[Any], list[str]] | None = None
    """Each position's pieces as words. That of the format `pieces` fills a template's `{pieces}`."""


@dataclass(frozen=True)
class StoredFunction:
    """Stands for a prompt's function in a stored template, which keeps only its name."""

    name: str

    def __call__(self, _turn: object) -> str:
        raise InputError(
            f"the prompt was written by the Python function {quote(self.name)}, which is not stored: "
            "give it again as template=, or choose a format"
        )


@dataclass(frozen=True)
class Template:
    """A prompt written from a text with fields: afresh for each move, or as the turns of a conversation.

    Args:
        text: The prompt. `{position}`, `{board}`, `{pieces}`, `{side}`, `{legal_moves}`, `{history}` and
            `{last_move}` are filled in, and any other name in braces is refused, unless they are doubled to mark
            it as text. JSON and the arguments of LaTeX commands stay as they are.
            Or a function `f(turn) -> str`, whose `turn` has the fields as attributes. Its result is sent as it is.
        answer: How the move is given, as in `I choose {move}!`. With nothing after `{move}`, the move
            ends at white space.
        notation: The name of one of the game's notations. The default is its first.
        chat: Send the text as a user message through the tokenizer's chat template.
        reasoning: Tokens that the model may write before the answer. With 0, the prompt ends with the
            part of `answer` before the move.
        force_answer: When the reasoning runs out, close it and start the answer, instead of cutting the reply off.
        system: A system prompt. This and the rest need `chat`. Each of the texts may hold the fields.
        turns: How many earlier turns stay in the conversation.
        follow_up: The text of each turn after the first. The default is `text`.
        feedback: The message after an illegal answer, with `{reason}`. Without it, the answer is taken back.
        chat_options: Arguments for the chat template. `enable_thinking` defaults to whether there is `reasoning`.
    """

    text: str | Callable[[Any], str]
    answer: str = " {move}"
    notation: str | None = None
    chat: bool = False
    reasoning: int = 0
    _: KW_ONLY
    force_answer: bool = False
    system: str = ""
    turns: int = 0
    follow_up: str = ""
    feedback: str = ""
    chat_options: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for name in TEXTS:
            if name not in self.texts and not (name == "text" and callable(self.text)):
                wanted = "a string or a function" if name == "text" else "a string"
                raise InputError(f"a template's {name} must be {wanted}, not {type(getattr(self, name)).__name__}")
            check_fields(self.texts.get(name, ""), feedback=name == "feedback")
        refuse_secrets(self.chat_options)
        if self.answer.count("{move}") != 1:
            raise InputError(f"the answer pattern {self.answer!r} must hold {{move}} exactly once")
        if self.reasoning < 0:
            raise InputError(f"reasoning is a number of tokens, not {self.reasoning}")
        if self.reasoning and not (self.opener and self.closer):
            raise InputError(f"with reasoning, the answer {self.answer!r} needs text on both sides of {{move}}")
        if self.force_answer and not self.reasoning:
            raise InputError("force_answer needs a budget: set reasoning to a number of tokens")
        if not 0 <= self.turns <= MAX_TURNS:
            raise InputError(f"turns must be from 0 to {MAX_TURNS}, not {self.turns}")
        if not self.chat and (given := [name for name in _CHAT_FIELDS if getattr(self, name)]):
            raise InputError(f"{given[0]} needs a chat format")
        if self.chat_options.get("enable_thinking") and not self.reasoning:
            raise InputError("enable_thinking needs a budget: set reasoning to a number of tokens")

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`. An unknown field stays the text that the model was trained on. Secrets go."""
        values = dict(stored) if "version" in stored else escape_texts(stored)
        if (version := values.pop("version", 1)) > _VERSION:
            raise InputError(f"the template has version {version}, which needs a newer llmenv")
        if "function" in values:
            values["text"] = StoredFunction(str(values.pop("function")))
        return cls(**{**values, "chat_options": without_secrets(stored.get("chat_options", {}))})

    def to_dict(self) -> dict[str, Any]:
        """Its arguments, without the keyword-only ones that are unused, in the oldest version that holds them."""
        values = vars(self) | {"chat_options": dict(self.chat_options)}
        if callable(function := self.text):
            name = getattr(function, "__name__", type(function).__name__)
            name = function.name if isinstance(function, StoredFunction) else name
            values |= {"text": f"(written by the Python function {name})", "function": name, "version": _VERSION}
        elif "pieces" in self.fields:
            values["version"] = _VERSION
        else:
            values |= {name: unescape(text) for name, text in self.texts.items()}
        return {name: value for name, value in values.items() if value or name not in (*_CHAT_FIELDS, "force_answer")}

    @property
    def texts(self) -> dict[str, str]:
        """By name, the texts that may hold fields. A function is none."""
        return {name: text for name in TEXTS if isinstance(text := getattr(self, name), str)}

    @property
    def fields(self) -> set[str]:
        """The names of the fields that the game fills in its texts."""
        return {name for text in self.texts.values() for name in split_fields(text)[1::2]}

    @property
    def opener(self) -> str:
        """The marker before the move, without the spaces that belong to the move's first token."""
        return self.answer.partition("{move}")[0].rstrip(" ")

    @property
    def lead(self) -> str:
        return self.answer.partition("{move}")[0][len(self.opener) :]

    @property
    def closer(self) -> str:
        return self.answer.partition("{move}")[2].rstrip()


Style = Transcript | Grid | Template


def asking(style: Style) -> object:
    """What decides a first prompt and its answer."""
    return (
        (style.text, style.system, style.chat, style.notation, style.answer) if isinstance(style, Template) else style
    )
