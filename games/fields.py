"""The fields of a template's texts, and the other names in braces, which are refused unless marked as text."""

import re
from difflib import get_close_matches
from functools import lru_cache

from llmenv.common.errors import InputError

FIELDS = ("position", "board", "side", "legal_moves", "history", "last_move", "reason")
FIELD = re.compile(rf"\{{({'|'.join(FIELDS[:-1])})\}}")
"""A field that is filled from the game. `{reason}` is filled from a reply."""
_OTHER_NAMES = {"fen": "position", "pgn": "history", "color": "side", "colour": "side"}
# The first alternative passes over the arguments of a LaTeX command.
_BRACED = re.compile(r"\\[a-z]{2,}(?:\{[^{}]*\})*\{+|(?<!\{)(?P<open>\{+)(?P<name>[\w -]{1,64})(?P<close>\}+)")


def check_fields(text: str, *, feedback: bool = False) -> None:
    """Raise `InputError` if the text holds an unknown field. Only `feedback` has `{reason}`."""
    for found in _BRACED.finditer(text):
        if _depth(found, feedback) == 1:
            name, known = found["name"], ", ".join(f"{{{each}}}" for each in FIELDS[:-1])
            hint = f" (did you mean {{{field}}}?)" if (field := _intended(name)) not in (None, name) else ""
            raise InputError(
                f"unknown field {{{name}}} in the prompt{hint}: there are {known}, and in feedback {{reason}}. "
                f"As text, write {{{{{name}}}}}"
            )


def escape(text: str, *, feedback: bool = False) -> str:
    """Add a pair of braces to each unknown field, so that the text is sent as it is."""
    return _BRACED.sub(lambda found: f"{{{found[0]}}}" if _depth(found, feedback) else found[0], text)


def unescape(text: str) -> str:
    return _BRACED.sub(lambda found: found[0][1:-1] if _depth(found) > 1 else found[0], text)


def _depth(found: re.Match[str], feedback: bool = False) -> int:
    """The pairs of braces around an unknown field, or 0 for anything else."""
    name = found["name"]
    # A prompt shows the form of its answer with MOVE in place of the move.
    if name in (None, "MOVE", *FIELDS[:-1]) or not (name.strip().isidentifier() or _intended(name)):
        return 0
    depth = min(len(found["open"]), len(found["close"]))
    return 0 if feedback and (name, depth) == ("reason", 1) else depth


@lru_cache(maxsize=256)
def _intended(name: str) -> str | None:
    """The field that `name` misspells, if any."""
    name = name.strip().lower()
    anagrams = [field for field in FIELDS if sorted(field) == sorted(name)]
    close = get_close_matches(name, [field for field in FIELDS if abs(len(field) - len(name)) <= 2], 1, 0.8)
    return next(iter(anagrams + close), _OTHER_NAMES.get(name))
