"""The fields of a template's texts, and the names in braces that look like misspelt fields."""

import re
from difflib import get_close_matches
from functools import lru_cache

from llmenv.common.errors import InputError

FIELDS = ("position", "board", "side", "legal_moves", "history", "last_move", "reason")
FIELD = re.compile(rf"\{{({'|'.join(FIELDS[:-1])})\}}")
"""A field that is filled from the game. `{reason}` is filled from a reply."""
_OTHER_NAMES = {"fen": "position", "pgn": "history", "color": "side", "colour": "side"}
# The first alternative passes over the argument of a LaTeX command.
_BRACED = re.compile(r"\\[a-z]{2,}\{|\{\{(?P<double>[\w -]{1,20})\}\}|\{(?P<single>[\w -]{1,20})\}")


def check_fields(text: str) -> None:
    """Raise `InputError` if the text holds a misspelt field."""
    for found in _BRACED.finditer(text):
        if field := _intended(found["single"]):
            raise InputError(
                f"unknown field {found[0]} in the prompt: did you mean {{{field}}}? As text, write {{{found[0]}}}"
            )


def escape(text: str) -> str:
    """Double the braces of each misspelt field, so that it is sent as text."""
    return _BRACED.sub(lambda found: f"{{{found[0]}}}" if _intended(found["single"]) else found[0], text)


def unescape(text: str) -> str:
    return _BRACED.sub(lambda found: found[0][1:-1] if _intended(found["double"]) else found[0], text)


@lru_cache(maxsize=256)
def _intended(name: str | None) -> str | None:
    """The field that `name` misspells, if any."""
    if name is None or name in FIELDS:
        return None
    name = name.strip().lower()
    anagrams = [field for field in FIELDS if sorted(field) == sorted(name)]
    close = get_close_matches(name, [field for field in FIELDS if abs(len(field) - len(name)) <= 2], 1, 0.8)
    return next(iter(anagrams + close), _OTHER_NAMES.get(name))
