"""A file's records, as a stream or as a sample for which only the chosen records are parsed."""

import heapq
import random
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from llmenv.common.errors import InputError
from llmenv.common.files.skips import Skip, Skips
from llmenv.common.files.text import FilePath, Text, open_text
from llmenv.common.sampling import reservoir

Item = TypeVar("Item")

CHECKED_WHOLE = 5000
"""A file of up to this many records is parsed whole even for a sample, so that all its faults are reported."""


class Scan(NamedTuple):
    """A file split into numbered records that are not parsed yet."""

    records: Iterable[tuple[int, Any]]
    """Each record with its line number. One that could not be split off is an `InputError`."""
    parse: Callable[[int, Any], Any]
    noun: str

    def parse_one(self, file: str, line: int, record: Any, skips: Skips) -> Any:
        """The parsed record. A bad one is added to `skips`, and its `Skip` is returned."""
        try:
            if isinstance(record, InputError):
                raise record
            return self.parse(line, record)
        except InputError as error:
            skips.add(skip := Skip(file, line, str(error)))
            return skip

    def parse_all(self, file: str, skips: Skips | None) -> Iterator[Any]:
        """Yield the valid records. Bad ones go to `skips`, or else into a warning. A file with none is an error."""
        counted = Skips() if skips is None else skips
        first_bad: Skip | None = None
        found = False
        try:
            for line, record in self.records:
                if isinstance(item := self.parse_one(file, line, record, counted), Skip):
                    first_bad = first_bad or item
                else:
                    found = True
                    yield item
        finally:  # A caller that stops early has lost records too.
            if skips is None and found:
                counted.warn()
        if not found:
            detail = f"; line {first_bad.line}: {first_bad.cause}" if first_bad else ""
            raise InputError(f"{file}: no usable {self.noun}{detail}")


class Records(Iterator[Item]):
    """An iterator over the parsed records of a file, which `scan` splits. Bad records go to `skips`."""

    def __init__(self, path: FilePath, scan: Callable[[Text], Scan], skips: Skips | None) -> None:
        self._path, self._scan, self._skips = path, scan, skips
        self._stream = _parse_all(path, scan, skips)

    def __next__(self) -> Item:
        return next(self._stream)

    def exceeds(self, count: int) -> bool:
        """Whether the file is known to have more than `count` records, valid or not. A pipe is not looked into."""
        if not Path(self._path).expanduser().is_file():
            return False
        with open_text(self._path) as text:
            return next(islice(self._scan(text).records, count, None), None) is not None

    def sample(self, limit: int, seed: int) -> list[Item]:
        """A uniform sample of the valid records, in their order. Without bad ones, it equals `reservoir`'s."""
        skips = Skips() if self._skips is None else self._skips
        if skips.strict or skips.check_all or not self.exceeds(max(limit, CHECKED_WHOLE)):
            return reservoir(self, limit, seed)
        with open_text(self._path) as text:
            scan = self._scan(text)
            drawn = reservoir(enumerate(scan.records), limit, seed)
        parsed = {index: scan.parse_one(text.name, *record, skips) for index, record in drawn}
        kept = {index: item for index, item in parsed.items() if not isinstance(item, Skip)}
        if len(kept) < limit:
            kept |= self._replace(limit - len(kept), set(parsed), seed, skips)
        if not kept:
            raise InputError(f"{text.name}: no usable {scan.noun}, as in {skips.first[-1]}")
        if self._skips is None:
            skips.warn()
        return [kept[index] for index in sorted(kept)]

    def _replace(self, count: int, drawn: set[int], seed: int, skips: Skips) -> dict[int, Item]:
        """A uniform sample of the valid records outside `drawn`: those with the highest random keys.

        A record is parsed only if its key is among the highest so far.
        """
        rng = random.Random(f"replacements {seed}")
        heap: list[tuple[float, int, Any]] = [(-1.0, -1, None)] * count
        with open_text(self._path) as text:
            scan = self._scan(text)
            for index, record in enumerate(scan.records):
                wanted = (key := rng.random()) > heap[0][0] and index not in drawn
                if wanted and not isinstance(item := scan.parse_one(text.name, *record, skips), Skip):
                    heapq.heapreplace(heap, (key, index, item))
        return {index: item for _, index, item in heap if index >= 0}


def sample(items: Iterable[Item], limit: int | None, seed: int) -> list[Item]:
    """All items, or a uniform sample of `limit` of them, in their order. Of `Records`, only the sample is parsed."""
    if isinstance(items, Records) and limit is not None:
        return items.sample(limit, seed)
    return reservoir(items, limit, seed)


def _parse_all(path: FilePath, scan: Callable[[Text], Scan], skips: Skips | None) -> Iterator[Any]:
    with open_text(path) as text:
        yield from scan(text).parse_all(text.name, skips)
