"""Counting and reporting a file's bad records."""

import warnings
from dataclasses import dataclass, field
from typing import NamedTuple

from llmenv.common.errors import InputError

EXAMPLES = 5


class Skip(NamedTuple):
    """Where a bad record starts, and what is wrong with it."""

    file: str
    line: int
    cause: str

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: {self.cause}"


@dataclass
class Skips:
    """Counts bad records and keeps the first few. When strict, the first one raises `InputError`."""

    strict: bool = False
    check_all: bool = False
    """Whether to parse every record of a file even when only a sample is wanted, as `strict` does too."""
    count: int = field(default=0, init=False)
    first: list[Skip] = field(default_factory=list, init=False)

    def add(self, skip: Skip) -> None:
        if self.strict:
            raise InputError(str(skip)) from None
        self.count += 1
        if len(self.first) < EXAMPLES:
            self.first.append(skip)

    def summary(self) -> str:
        """A few lines for the user, or an empty string when nothing was skipped."""
        if self.count <= 1:
            return "".join(f"Skipped 1 bad record: {skip}" for skip in self.first)
        lines = [f"Skipped {self.count:,} bad records:", *map(str, self.first)]
        if self.count > len(self.first):
            lines.append(f"and {self.count - len(self.first):,} more")
        return "\n  ".join(lines)

    def to_dict(self) -> dict[str, object]:
        return {"count": self.count, "first": [skip._asdict() for skip in self.first]}

    def warn(self) -> None:
        """Issue the summary as a warning, if anything was skipped."""
        if self.count:
            warnings.warn(self.summary(), stacklevel=3)
