"""Options checked by pydantic: keyword arguments, or those in a player's text, as in `stockfish,skill=3`."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Self, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.fields import FieldInfo

from llmenv.common.credentials import hide_secrets, is_secret
from llmenv.common.errors import InputError
from llmenv.common.quoting import quote

ENDGAMES = "endgames"
"""In place of a file: the held-out won endings, or as puzzles their mates in one."""
_NEXT_OPTION = re.compile(r"(?=,\s*[A-Za-z][\w .-]*=)")
_ONLY_OPTIONS = ("http://", "https://", "search,")  # In a command, a path or an engine's option, a comma may be text.


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """The checked options, or an `InputError` that names the first bad one."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
        if isinstance(own := problem.get("ctx", {}).get("error"), InputError):
            raise own
        if (name := str(problem["loc"][0])) not in cls.model_fields:  # Its value is not shown: it may be a key.
            raise InputError(f"unknown option {quote(name)}: there are {', '.join(cls.model_fields)}")
        cause = problem["msg"].replace("Input should", "must")
        raise InputError(f"{name} {cause}, not {quote(hide_secrets(str(problem['input'])))}")


Kind = TypeVar("Kind", bound=Options)


def option_types(field: FieldInfo) -> tuple[Any, ...]:
    """The types that a field takes, apart from None."""
    kinds = get_args(field.annotation) if get_origin(field.annotation) in (Union, UnionType) else [field.annotation]
    return tuple(kind for kind in kinds if kind is not NoneType)


def parse_options(text: str, kind: type[Kind]) -> tuple[str, Kind]:
    """The text before the first `,name=value`, and the checked values."""
    refuse_secrets(text)
    head, values = split_options(text)
    return head, kind.of(values)


def split_options(text: str) -> tuple[str, dict[str, str]]:
    head, *options = _NEXT_OPTION.split(text)
    return head.strip(), dict(map(_pair, options))


def without_secrets(given: Any) -> Any:
    """A player's text, a list of them or options by name, without secret options and with `{key}` for other secrets."""
    if isinstance(given, list | tuple):
        return list(map(without_secrets, given))
    if isinstance(given, Mapping):
        return {name: value for name, value in given.items() if not is_secret(name, value)}
    if not isinstance(given, str):
        return given
    head, *options = _NEXT_OPTION.split(_without_strays(given))
    return hide_secrets(head) + "".join(option for option in options if not is_secret(*_pair(option)))


def refuse_secrets(given: str | Mapping[str, object]) -> None:
    """Raise `InputError` if a player's text, or options by name, hold a secret. Results would save and show it."""
    advice = "keep it in an environment variable, which an endpoint takes as key_env=NAME"
    head, *options = _NEXT_OPTION.split(given) if isinstance(given, str) else [""]
    for name, value in map(_pair, options) if isinstance(given, str) else given.items():
        if is_secret(name, value):
            raise InputError(f"the option {quote(hide_secrets(name))} seems to hold a secret: {advice}")
    if isinstance(given, str) and _without_strays(given) != given:  # It is not shown: it may be a key.
        raise InputError('a comma in a player must be followed by name=value: write a value that holds one as "a,b"')
    if hide_secrets(head) != head:
        if hide_secrets(words := head.replace("?", " ").replace("&", " ")) == words:
            raise InputError("a player's URL takes no query: leave it out (Azure needs none under /openai/v1)")
        raise InputError(f"a player's URL or command takes no key, password or query: {advice}")


def _without_strays(text: str) -> str:
    """A player's text without what follows a comma and is neither an option nor inside a JSON value."""
    if not text.startswith(_ONLY_OPTIONS):
        return text
    head, *options = _NEXT_OPTION.split(text)
    kept = head.partition(",")[0]
    for option in options:
        end = len(option) - len(option.partition("=")[2].lstrip())
        with suppress(ValueError, RecursionError):
            end = json.JSONDecoder().raw_decode(option, end)[1]
        kept += option[:end] + option[end:].partition(",")[0]
    return kept


def _pair(option: str) -> tuple[str, str]:
    name, _, value = option.removeprefix(",").partition("=")
    return name.strip(), value.strip()
