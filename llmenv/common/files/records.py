"""A file's records, as a stream or as a sample for which only the chosen records are parsed."""

import heapq
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from llmenv.common.errors import InputError
from llmenv.common.files.skips import Skips, parse_each, parse_valid
from llmenv.common.files.text import FilePath, Text, open_text
from llmenv.common.sampling import reservoir

Item = TypeVar("Item")

CHECKED_WHOLE = 5000
"""A file of up to this many records is parsed whole even for a sample, so that all its faults are reported."""


class Scan(NamedTuple):
    """A file split into numbered records that are not parsed yet."""

    records: Iterable[tuple[int, Any]]
    parse: Callable[[int, Any], Any]
    noun: str


class Records(Iterator[Item]):
    """Streams the parsed records of a file that `scan` splits. Bad records go to `skips`."""

    def __init__(self, path: FilePath, scan: Callable[[Text], Scan], skips: Skips | None) -> None:
        self._path, self._scan, self._skips = path, scan, skips
        self._stream = _parse_all(path, scan, skips)

    def __next__(self) -> Item:
        return next(self._stream)

    def exceeds(self, count: int) -> bool:
        """Whether the file is known to have more than `count` records, valid or not. A pipe is not looked into."""
        if not Path(self._path).expanduser().is_file():
            return False
        with self._open() as (_, scan):
            return next(islice(scan.records, count, None), None) is not None

    def sample(self, limit: int, seed: int) -> list[Item]:
        """A uniform sample of the valid records, in their order. With no bad record, it is `reservoir`'s."""
        skips = Skips() if self._skips is None else self._skips
        if skips.strict or skips.check_all or not self.exceeds(max(limit, CHECKED_WHOLE)):
            return reservoir(self, limit, seed)
        with self._open() as (name, scan):
            drawn = reservoir(enumerate(scan.records), limit, seed)
            kept = {index: item for index, record in drawn for item in _try(name, scan, record, skips)}
        if len(kept) < limit:
            kept |= self._replace(limit - len(kept), {index for index, _ in drawn}, seed, skips)
        if not kept:
            raise InputError(f"{name}: no usable {scan.noun}, as in {skips.first[-1]}")
        if self._skips is None:
            skips.warn()
        return [kept[index] for index in sorted(kept)]

    def _replace(self, count: int, drawn: set[int], seed: int, skips: Skips) -> dict[int, Item]:
        """A uniform sample of the valid records outside `drawn`: those with the highest random keys.

        A record is parsed only if its key is among the highest so far.
        """
        rng = random.Random(f"replacements {seed}")
        heap: list[tuple[float, int, Any]] = [(-1.0, -1, None)] * count
        with self._open() as (name, scan):
            for index, record in enumerate(scan.records):
                if (key := rng.random()) > heap[0][0] and index not in drawn:
                    for item in _try(name, scan, record, skips):
                        heapq.heapreplace(heap, (key, index, item))
        return {index: item for _, index, item in heap if index >= 0}

    @contextmanager
    def _open(self) -> Iterator[tuple[str, Scan]]:
        with open_text(self._path) as text:
            yield text.name, self._scan(text)


def sample(items: Iterable[Item], limit: int | None, seed: int) -> list[Item]:
    """All items, or a uniform sample of `limit` of them, in their order. Of `Records`, only the sample is parsed."""
    if isinstance(items, Records) and limit is not None:
        return items.sample(limit, seed)
    return reservoir(items, limit, seed)


def _parse_all(path: FilePath, scan: Callable[[Text], Scan], skips: Skips | None) -> Iterator[Any]:
    with open_text(path) as text:
        records, parse, noun = scan(text)
        yield from parse_each(text.name, records, parse, skips, noun)


def _try(file: str, scan: Scan, numbered: tuple[int, Any], skips: Skips) -> list[Any]:
    """The parsed record in a list, or an empty list if it is bad."""
    return list(parse_valid(file, [numbered], scan.parse, skips.add))
