"""Counting and reporting a file's bad records."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from llmenv.common.errors import InputError

Raw = TypeVar("Raw")
Parsed = TypeVar("Parsed")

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


def parse_valid(
    file: str,
    records: Iterable[tuple[int, Raw | InputError]],
    parse: Callable[[int, Raw], Parsed],
    report: Callable[[Skip], None],
) -> Iterator[Parsed]:
    """Parse numbered records, and report those that are an `InputError` or whose parsing raises one."""
    for line, record in records:
        try:
            if isinstance(record, InputError):
                raise record
            parsed = parse(line, record)
        except InputError as error:
            report(Skip(file, line, str(error)))
        else:
            yield parsed


def parse_each(
    file: str,
    records: Iterable[tuple[int, Raw | InputError]],
    parse: Callable[[int, Raw], Parsed],
    skips: Skips | None,
    noun: str,
) -> Iterator[Parsed]:
    """Parse a file's records. Bad ones go to `skips`, or else into a warning. A file with no valid one is an error."""
    counted = Skips() if skips is None else skips
    first_bad: Skip | None = None
    found = False

    def report(skip: Skip) -> None:
        nonlocal first_bad
        counted.add(skip)
        first_bad = first_bad or skip

    try:
        for parsed in parse_valid(file, records, parse, report):
            found = True
            yield parsed
    finally:  # A caller that stops early has lost records too.
        if skips is None and found:
            counted.warn()
    if not found:
        detail = f"; line {first_bad.line}: {first_bad.cause}" if first_bad else ""
        raise InputError(f"{file}: no usable {noun}{detail}")
