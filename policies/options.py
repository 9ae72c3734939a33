"""The options after a player's name, as in `stockfish,skill=3,depth=8`."""

import math
import re

from llmenv.games.errors import InputError
from llmenv.games.quoting import quote

_NEXT_OPTION = re.compile(r",\s*(?=[A-Za-z][\w ]*=)")


def split_options(text: str) -> tuple[str, dict[str, str]]:
    """The text before the first `,name=value`, and the values by name."""
    head, *options = _NEXT_OPTION.split(text)
    return head.strip(), {name.strip(): value.strip() for name, _, value in (each.partition("=") for each in options)}


def pop_count(options: dict[str, str], name: str, least: int = 1) -> int | None:
    """Take out an option that is a whole number, if it was given."""
    text = options.pop(name, None)
    if text is not None and not (text.isdecimal() and int(text) >= least):
        raise InputError(f"{name} must be a whole number from {least} up, not {quote(text)}")
    return None if text is None else int(text)


def pop_seconds(options: dict[str, str], name: str) -> float | None:
    """Take out an option that is a duration, if it was given."""
    if (text := options.pop(name, None)) is None:
        return None
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise InputError(f"{name} must be a number of seconds above 0, not {quote(text)}")
