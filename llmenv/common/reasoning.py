"""Separating a model's reasoning from its answer."""

import re

_NAMES = ("think", "thinking", "reasoning", "thought", "analysis", "scratchpad")

MARKS: tuple[tuple[str, str], ...] = (
    *((f"<{name}>", f"</{name}>") for name in _NAMES),
    *((f"<{name}>", f"<\\{name}>") for name in _NAMES),
    *((f"[{name.upper()}]", f"[/{name.upper()}]") for name in _NAMES),
    ("<seed:think>", "</seed:think>"),
    ("◁think▷", "◁/think▷"),
    ("<|start_thinking|>", "<|end_thinking|>"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|channel|>analysis", "<|channel|>final<|message|>"),
    ("<|channel|>commentary", "<|channel|>final<|message|>"),
    ("<|channel>thought", "<channel|>"),
)
"""The literal (start, end) marks of reasoning. Case is ignored, and any end closes any start."""

_STARTS, _ENDS = ("|".join(map(re.escape, dict.fromkeys(marks))) for marks in zip(*MARKS, strict=True))
_PREFIXED = rf"\w{{1,12}}:(?:{'|'.join(_NAMES)})"
_MARK = re.compile(
    rf"""
    (?P<start>
        {_STARTS} | <{_PREFIXED}> | \[{_PREFIXED}\]
      | (?-i: \Aanalysis(?=[^\s:a-z]) )  # Channels, as a server that drops special tokens shows them.
    )
    | {_ENDS} | </{_PREFIXED}> | \[/{_PREFIXED}\]
    | <\|channel\|>final(?:[^\n]{{0,40}}?<\|message\|>)? | (?-i: assistantfinal )
    """,
    re.IGNORECASE | re.VERBOSE,
)
_END_OF_TURN = re.compile(r"(?:<\|(?:return|end|im_end|eot_id|endoftext)\|>|<end_of_turn>|</s>)\s*+\Z")


def has_marks(text: str) -> bool:
    return _MARK.search(text) is not None


def open_mark(text: str) -> str:
    """The mark that began the reasoning in which `text` ends, or "" if it ends outside any."""
    *_, last = None, *_MARK.finditer(text)
    return (last and last["start"]) or ""


def outside_reasoning(reply: str) -> list[str]:
    """The parts of a reply that lie outside its reasoning and are not blank, in order.

    Reasoning that never closes runs to the end. If it closes without having opened, the prompt opened it.
    """
    parts: list[str] = []
    start: int | None = 0  # None inside reasoning.
    for mark in _MARK.finditer(reply):
        if start is not None and not mark["start"]:
            parts.clear()
        elif start is not None:
            parts.append(reply[start : mark.start()])
        start = None if mark["start"] else mark.end()
    if start is not None:
        parts.append(_END_OF_TURN.sub("", reply[start:]))
    return [part for part in parts if part.strip()]


def without_reasoning(reply: str) -> str:
    """The last part of a reply that lies outside its reasoning, or "" if there is none."""
    return "".join(outside_reasoning(reply)[-1:])
