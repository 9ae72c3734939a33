"""Moves played, as one integer each: the move's code and the mark it earned."""

from collections.abc import Sequence

from torch import Tensor

from llmenv.games.styles import Notation

MARKS = 4
"""Room in an entry for `State.mark`."""


def entry(move: Tensor, mark: Tensor) -> Tensor:
    return mark.add(move, alpha=MARKS).int()


def spell(entries: Sequence[int], notation: Notation) -> tuple[str, ...]:
    return tuple(notation.spell(*divmod(each, MARKS)) for each in entries)
