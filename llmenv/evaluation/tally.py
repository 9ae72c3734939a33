"""Counts of the replies that were cut off, refused or forced."""

from collections import Counter
from collections.abc import Iterable

from llmenv.games.player import Reply

Tally = Counter[str]
"""Numbers of replies, by the keys of `KINDS`."""

KINDS = {
    "cut_off": "cut off by the token limit",
    "forced": "forced to answer when their reasoning budget ran out",
    "refused": "refused",
    "read_strictly": "that an older llmenv rejected, perhaps for their spelling (a new run takes any)",
}
"""Each count's key in JSON, and its words in a note."""


def count_replies(replies: Iterable[Reply]) -> Tally:
    """Count the replies of each kind. A forced reply counts whether or not its move is legal."""
    tally = Tally()
    for reply in replies:
        tally["forced"] += reply.forced
        if reply.played or reply.error:
            continue
        if reply.unanswered:
            tally[reply.unanswered.replace(" ", "_")] += 1
        elif reply.text and reply.lenient is None:
            tally["read_strictly"] += 1
    return tally


def tally_json(tally: Tally, prefix: str = "") -> dict[str, int]:
    """Every count by its key in JSON, zeros included."""
    return {prefix + kind: tally[kind] for kind in KINDS}


def tally_notes(tally: Tally, whose: str) -> dict[str, int]:
    """Every count by its label, which starts with `whose`."""
    return {f"{whose} {words}": tally[kind] for kind, words in KINDS.items()}
