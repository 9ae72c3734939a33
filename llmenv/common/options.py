"""The options after a player's name, as in `stockfish,skill=3,depth=8`."""

import re
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from llmenv.common.errors import InputError
from llmenv.common.quoting import quote

_NEXT_OPTION = re.compile(r",\s*(?=[A-Za-z][\w ]*=)")


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


Kind = TypeVar("Kind", bound=Options)


def parse_options(text: str, kind: type[Kind]) -> tuple[str, Kind]:
    """The text before the first `,name=value`, and the checked values."""
    head, *pairs = _NEXT_OPTION.split(text)
    values = {name.strip(): value.strip() for name, _, value in (pair.partition("=") for pair in pairs)}
    try:
        return head.strip(), kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        if name not in kind.model_fields:  # Its value is not shown: it may be a key.
            raise InputError(f"unknown option {quote(name)}: there are {', '.join(kind.model_fields)}") from None
        raise InputError(
            f"{problem['msg'].replace('Input should', f'{name} must')}, not {quote(values[name])}"
        ) from None
