"""Telling a model's reasoning from its answer."""

import re

_NAMES = r"(?:\w{1,12}:)?(?:think|thinking|reasoning|thought|analysis|scratchpad)"
_MARK = re.compile(
    rf"""
    (?P<start>
        <{_NAMES}> | \[{_NAMES}\] | ◁think▷ | <\|(?:start_thinking|begin_of_thought)\|>
      | <\|channel\|>(?:analysis|commentary) | <\|channel>thought
      | (?-i: \Aanalysis(?=[^\s:a-z]) )  # Channels, as a server that drops special tokens shows them.
    )
    | </{_NAMES}> | \[/{_NAMES}\] | ◁/think▷ | <\|(?:end_thinking|end_of_thought)\|>
    | <\|channel\|>final(?:[^\n]{{0,40}}?<\|message\|>)? | <channel\|> | (?-i: assistantfinal )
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


def without_reasoning(reply: str) -> str:
    """The last stretch of a reply that lies outside its reasoning and is not blank.

    Reasoning that never closes runs to the end. If it closes without having opened, the prompt opened it.
    """
    visible = ""
    start: int | None = 0  # None inside reasoning.
    for mark in _MARK.finditer(reply):
        if start is not None and not mark["start"]:
            visible = ""
        elif start is not None and reply[start : mark.start()].strip():
            visible = reply[start : mark.start()]
        start = None if mark["start"] else mark.end()
    rest = "" if start is None else _END_OF_TURN.sub("", reply[start:])
    return rest if rest.strip() or not visible else visible
