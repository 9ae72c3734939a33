"""The measures as labelled rows, for the terminal, the page and comparisons alike."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from llmenv.common.quoting import printable
from llmenv.common.statistics import Estimate, Rate
from llmenv.evaluation.matches import Match, Tally
from llmenv.evaluation.puzzles import Puzzles
from llmenv.evaluation.validity import Validity

_OUTCOMES = {
    "wins": "Wins",
    "draws": "Draws",
    "losses": "Losses",
    "forfeit_wins": "Wins by forfeit",
    "forfeit_losses": "Losses by forfeit",
    "truncated": "Truncated",
}
_MOST_THEMES = 12


class Measure(NamedTuple):
    label: str
    statistic: Rate | Estimate
    spec: str = ".1%"
    """How its numbers are formatted."""
    headline: bool = False

    @property
    def value(self) -> str:
        return "–" if self.statistic.value is None else format(self.statistic.value, self.spec)

    @property
    def interval(self) -> str:
        if self.statistic.value is None or self.statistic.interval is None:
            return ""
        return " to ".join(format(end, self.spec) for end in self.statistic.interval)

    @property
    def bounds(self) -> str:
        return " to ".join(format(end, self.spec) for end in self.statistic.bounds or ())

    @property
    def uncertainty(self) -> str:
        """The interval, and the bounds if the measure is incomplete."""
        return "; ".join(filter(None, [self.interval, self.bounds and f"incomplete: {self.bounds}"]))

    @property
    def total(self) -> str:
        return f"{self.statistic.total:,}"


class Section(NamedTuple):
    title: str
    measures: list[Measure]
    about: str = ""
    """What was measured. A section without it is a breakdown of the one before, and can be plotted."""


class Summary(NamedTuple):
    """All that the terminal and the page show of an evaluation."""

    player: str
    caption: str
    sections: list[Section]
    notes: list[str]


def validity_sections(validity: Validity) -> list[Section]:
    legal, samples = validity.moves.total(), validity.samples
    rows = [
        Measure("Legal at first try", validity.first_try, headline=True),
        validity.attempts > 1 and Measure(f"Legal within {validity.attempts} tries", validity.after_retries),
        validity.readable and Measure("Legal in any readable spelling", validity.readable),
        validity.legal_mass and Measure("Probability mass on legal moves", validity.legal_mass),
        samples > 1
        and Measure(f"Distinct legal moves in {samples} samples", validity.distinct_per_position, ".2f", True),
        Measure("Distinct legal moves overall", Estimate(len(validity.moves), legal), ",.0f"),
        Measure("Entropy of legal moves, bits", Estimate(validity.entropy, legal), ".2f"),
        validity.centipawn_loss and Measure("Centipawn loss of legal tries", validity.centipawn_loss, ".0f"),
        *(Measure(printable(f"Reward {name}, a legal try"), each, ".3f") for name, each in validity.rewards.items()),
    ]
    about = f"{_count(validity.positions, 'position')} × {_count(samples, 'sample')}"
    sections = [Section("Validity", [row for row in rows if isinstance(row, Measure)], about)]
    if validity.reasons:  # With no failure, every breakdown would say 100%.
        sections += _breakdown("Why first tries fail", validity.reasons)
        sections += _breakdown("Legal by ply", validity.by_ply) + _breakdown("Legal by piece", validity.by_piece)
    return sections


def match_sections(match: Match, material: bool) -> list[Section]:
    rows = [
        *(Measure(_OUTCOMES[outcome], rate) for outcome, rate in match.outcomes.items()),
        Measure("Score, with cut games as draws", match.score),
        Measure("Elo difference", match.elo, "+z.0f", headline=True),
        material and Measure("Material lead", match.material, "+z.1f", headline=True),
        match.centipawn_loss and Measure("Centipawn loss", match.centipawn_loss, ".0f", headline=True),
        *(Measure(printable(f"Reward {name}, a game"), each, ".3f") for name, each in match.rewards.items()),
    ]
    about = f"{len(match.played):,} against {match.opponent}, up to {_count(match.max_moves, 'move')}"
    measures = Section("Games", [row for row in rows if isinstance(row, Measure)], about)
    return [measures, *_breakdown("How games end", match.endings)]


def puzzle_sections(puzzles: Puzzles) -> list[Section]:
    rows = [
        Measure("Puzzles solved", puzzles.share("solved"), headline=True),
        Measure("Failed by a wrong move", puzzles.share("wrong")),
        Measure("Failed by an illegal move", puzzles.share("illegal")),
        *([Measure("Failed by a reply cut off", puzzles.share("cut off"))] if puzzles.tally.cut_off else []),
        *([Measure("Failed by a refusal", puzzles.share("refused"))] if puzzles.tally.refused else []),
    ]
    return [
        Section("Puzzles", rows, f"{puzzles.solved:,} of {puzzles.total:,} solved"),
        *_breakdown("Solved by rating", puzzles.by_rating),
        *_breakdown("Solved by theme", dict(list(puzzles.by_theme.items())[:_MOST_THEMES])),
    ]


def describe_setup(setup: Mapping[str, Any]) -> str:
    """Each setting on one line, but for a prompt's text and another player's settings."""
    shown = {name: value for name, value in setup.items() if not isinstance(value, dict)}
    shown |= {name: "on" if value else "off" for name, value in shown.items() if isinstance(value, bool)}
    return printable(" · ".join(f"{name.replace('_', ' ')} {value}" for name, value in shown.items()))


def tally_counts(tally: Tally, whose: str) -> dict[str, int]:
    """Each count by its label."""
    return {
        f"{whose} cut off by the token limit": tally.cut_off,
        f"{whose} refused": tally.refused,
        f"{whose} that an older llmenv rejected, perhaps for their spelling (a new run takes any)": tally.read_strictly,
    }


def missing_games(matches: Collection[Match]) -> dict[str, int]:
    """Each count by its label."""
    aborted, missing = sum(match.aborted for match in matches), sum(match.missing for match in matches)
    return {"Games stopped by a failed request": aborted, "Games left unfinished by the stop": missing - aborted}


def count_notes(counts: Mapping[str, int]) -> list[str]:
    return [f"{label}: {count:,}" for label, count in counts.items() if count]


def bounds_notes(rows: Iterable[Measure]) -> list[str]:
    """What each incomplete measure could have been."""
    notes = [f"  {row.label}: {row.bounds}" for row in rows if row.bounds]
    return ["Incomplete. If all that is missing had gone one way or the other:", *notes] if notes else []


def _breakdown(title: str, rates: dict[str, Rate]) -> list[Section]:
    return [Section(title, [Measure(printable(label[:40]), rate) for label, rate in rates.items()])] if rates else []


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
