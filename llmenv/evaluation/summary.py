"""Labels and formats an evaluation's statistics, for the terminal, the report and comparisons."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from llmenv.common.quoting import counted, printable
from llmenv.common.result_table import ResultTable
from llmenv.common.skill import RATING_SCALE
from llmenv.common.statistics import Estimate, Rate
from llmenv.evaluation.matches import Match
from llmenv.evaluation.puzzles import Puzzles
from llmenv.evaluation.tasks import TaskResult
from llmenv.evaluation.validity import Validity

LABELS = {
    "validity.first_try": "Legal at first try",
    "validity.after_retries": "Legal within {attempts} tries",
    "validity.readable": "Legal in any readable spelling",
    "validity.agreement": "Same move as in the game",
    "validity.legal_mass": "Probability mass on legal moves",
    "validity.variety.distinct_per_position": "Distinct legal moves in {samples} samples|.2f",
    "validity.variety.distinct_moves": "Distinct legal moves overall|,.0f",
    "validity.variety.entropy_bits": "Entropy of legal moves, bits|.2f",
    "validity.centipawn_loss": "Centipawn loss of legal tries|.0f",
    "validity.accuracy": "Lichess accuracy of legal tries",
    "validity.rewards.*": "Reward {}, a legal try|.3f",
    "tasks.*.accuracy": "Accuracy in {}",
    "tasks.*.illegal_when_wrong": "Illegal first tries where {} was wrong",
    "tasks.*.illegal_when_right": "Illegal first tries where {} was right",
    "tasks.*.wrong_when_illegal": "Wrong {} among illegal first tries",
    **{f"games.rates.{outcome}": outcome.title() for outcome in ("wins", "draws", "losses")},
    **{f"games.rates.forfeit_{outcome}": f"{outcome.title()} by forfeit" for outcome in ("wins", "losses")},
    "games.rates.truncated": "Truncated",
    "games.score": "Score, with cut games as draws",
    "games.elo": "Elo difference|+z.0f",
    "games.material": "Material lead|+z.1f",
    "games.centipawn_loss": "Centipawn loss|.0f",
    "games.accuracy": "Lichess accuracy",
    "games.rewards.*": "Reward {}, a game|.3f",
    "puzzles.rate": "Puzzles solved",
    "puzzles.elo": "Puzzle Elo|z.0f",
    "puzzles.first_move": "First move right",
    "puzzles.pass_at.*": "pass@{}",
    "puzzles.wrong": "Failed by a wrong move",
    "puzzles.illegal": "Failed by an illegal move",
}
"""By a measure's place in `result.json`: its label, and its format if that is not a percentage."""
_HEADLINES = {
    *("validity.first_try", "validity.agreement", "validity.variety.distinct_per_position", "tasks.*.accuracy"),
    *("games.elo", "games.material", "games.centipawn_loss", "puzzles.rate", "puzzles.elo"),
}
_MOST_THEMES, _MOST_KINDS = 12, 40
_HEADINGS = ("Measure", "Value", "95% interval", "n")


class Measure(NamedTuple):
    """A statistic with its label. The properties give its numbers as text."""

    label: str
    statistic: Rate | Estimate
    spec: str = ".1%"
    """The format specification of its numbers."""
    headline: bool = False
    open_side: int = 0
    """−1 if the results set no lower limit to the statistic, and 1 if they set no upper one."""

    @property
    def limit(self) -> str:
        """Shown in place of the value and the interval, where the results bound the statistic on one side only."""
        if not (self.open_side and self.statistic.interval):
            return ""
        low, high = self.statistic.interval
        return f"over {low:{self.spec}}" if self.open_side > 0 else f"under {high:{self.spec}}"

    @property
    def value(self) -> str:
        return self.limit or ("–" if self.statistic.value is None else format(self.statistic.value, self.spec))

    @property
    def interval(self) -> str:
        if self.limit or self.statistic.value is None or self.statistic.interval is None:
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
    """One part of an evaluation: validity, a task, games or puzzles."""

    title: str
    about: str
    measures: list[Measure]
    breakdowns: dict[str, list[Measure]]
    """Rates by group, such as by ply, under their titles. The report plots them."""

    def table(self) -> ResultTable:
        return ResultTable(
            _HEADINGS, [[each.label, (each.value, ""), each.interval, each.total] for each in self.measures]
        )


def labelled(path: str, statistic: Rate | Estimate, name: str = "", **counts: object) -> Measure:
    """The measure at a `path` of `result.json`, in which `*` stands for `name`."""
    label, _, spec = LABELS[path].partition("|")
    return Measure(printable(label.format(name, **counts)), statistic, spec or ".1%", path in _HEADLINES)


def own_measure(path: str, statistic: Rate | Estimate, name: str = "", **counts: object) -> Measure:
    """As `labelled`, for a value and not a difference. A puzzle Elo's interval may be open on one side."""
    measure = labelled(path, statistic, name, **counts)
    if path != "puzzles.elo" or statistic.interval is None:
        return measure
    (low, high), (lowest, highest) = statistic.interval, RATING_SCALE
    return measure._replace(open_side=-1 if low <= lowest else 1 if high >= highest else 0)


def as_difference(change: Measure, old: Measure, new: Measure) -> Measure | None:
    """The `change` from `old` to `new`. None if both are open on the same side, which leaves it unknown."""
    if old.open_side and old.open_side == new.open_side:
        return None
    return change._replace(open_side=new.open_side or -old.open_side)


def terminal_table(sections: Iterable[Section]) -> ResultTable:
    """All sections and their breakdowns in one table, with the titles and the headline measures in bold."""
    rows: list[list[str]] = []
    bold = set()
    for section in sections:
        for title, measures in {f"{section.title}: {section.about}": section.measures, **section.breakdowns}.items():
            if measures:
                rows += [[], [title]] if rows else [[title]]
                bold |= {len(rows) - 1, *(number for number, each in enumerate(measures, len(rows)) if each.headline)}
                rows += [[f"  {each.label}", each.value, each.interval, each.total] for each in measures]
    return ResultTable(_HEADINGS, rows, bold=bold)


def validity_section(validity: Validity) -> Section:
    legal, samples = validity.moves.total(), validity.samples
    found = {
        "first_try": validity.first_try,
        "after_retries": validity.attempts > 1 and validity.after_retries,
        "readable": validity.readable,
        "agreement": validity.agreement,
        "legal_mass": validity.legal_mass,
        "variety.distinct_per_position": samples > 1 and validity.distinct_per_position,
        "variety.distinct_moves": Estimate(len(validity.moves), legal),
        "variety.entropy_bits": Estimate(validity.entropy, legal),
        "centipawn_loss": validity.centipawn_loss,
        "accuracy": validity.accuracy,
    }
    rows = _rows("validity", found, attempts=validity.attempts, samples=samples)
    rows += [labelled("validity.rewards.*", each, name) for name, each in validity.rewards.items()]
    about = f"{counted(validity.positions, 'position')} × {counted(samples, 'sample')}"
    rates = {
        "Why first tries fail": validity.reasons,
        "Legal by ply": validity.by_ply,
        "Legal by piece": validity.by_piece,
    }
    # With no failure, every breakdown would say 100%.
    return _section("Validity", about, rows, rates if validity.reasons else {})


def task_section(name: str, task: TaskResult) -> Section:
    found = {"accuracy": task.accuracy} | (task.diagnosis._asdict() if task.diagnosis else {})
    rows = _rows("tasks.*", found, name)
    about = f"{task.accuracy.successes:,} of {task.accuracy.total:,} right"
    return _section(f"Task {name}", about, rows, {"Right by kind": dict(list(task.by_kind.items())[:_MOST_KINDS])})


def match_section(match: Match, material: bool) -> Section:
    found = {
        **{f"rates.{outcome}": rate for outcome, rate in match.outcomes.items()},
        "score": match.score,
        "elo": match.elo,
        "material": material and match.material,
        "centipawn_loss": match.centipawn_loss,
        "accuracy": match.accuracy,
    }
    rows = _rows("games", found) + [labelled("games.rewards.*", each, name) for name, each in match.rewards.items()]
    about = f"{len(match.played):,} against {match.opponent}, up to {counted(match.max_moves, 'move')}"
    return _section("Games", about, rows, {"How games end": match.endings})


def puzzle_section(puzzles: Puzzles) -> Section:
    elo = bool(puzzles.elo.total or puzzles.elo.bounds) and puzzles.elo
    rows = _rows("puzzles", {"rate": puzzles.share("solved"), "elo": elo, "first_move": puzzles.first_move})
    rows += [labelled("puzzles.pass_at.*", each, str(k)) for k, each in puzzles.pass_at.items() if k > 1]
    rows += _rows("puzzles", {outcome: puzzles.share(outcome) for outcome in ("wrong", "illegal")})
    unanswered = {"cut off": "Failed by a reply cut off", "refused": "Failed by a refusal"}
    rows += [
        Measure(label, rate) for outcome, label in unanswered.items() if (rate := puzzles.share(outcome)).successes
    ]
    rates = {
        "Solved by rating": puzzles.by_rating,
        "Solved by theme": dict(list(puzzles.by_theme.items())[:_MOST_THEMES]),
    }
    about = f"{puzzles.solved:,} of {puzzles.total:,} solved"
    if puzzles.samples > 1:
        about += f", in {counted(len(puzzles.due), 'puzzle')} × {puzzles.samples:,} samples"
    return _section("Puzzles", about, rows, rates)


def describe_setup(setup: Mapping[str, Any]) -> str:
    """The settings as one line of text, without the nested ones such as a template."""
    shown = {name: value for name, value in setup.items() if not isinstance(value, dict)}
    shown |= {name: "on" if value else "off" for name, value in shown.items() if isinstance(value, bool)}
    return printable(" · ".join(f"{name.replace('_', ' ')} {value}" for name, value in shown.items()))


def missing_games(matches: Collection[Match]) -> dict[str, int]:
    """The counts of unfinished games, by label."""
    aborted, missing = sum(match.aborted for match in matches), sum(match.missing for match in matches)
    return {"Games stopped by a failed request": aborted, "Games left unfinished by the stop": missing - aborted}


def count_notes(counts: Mapping[str, int]) -> list[str]:
    return [f"{label}: {count:,}" for label, count in counts.items() if count]


def bounds_notes(rows: Iterable[Measure]) -> list[str]:
    """Lines that give the bounds of each incomplete measure."""
    notes = [f"  {row.label}: {row.bounds}" for row in rows if row.bounds]
    return ["Incomplete. If all that is missing had gone one way or the other:", *notes] if notes else []


def _rows(part: str, found: Mapping[str, object], name: str = "", **counts: object) -> list[Measure]:
    """The measures of a part, by their keys in it. What is no statistic is left out."""
    known = {key: each for key, each in found.items() if isinstance(each, Rate | Estimate)}
    return [own_measure(f"{part}.{key}", each, name, **counts) for key, each in known.items()]


def _section(title: str, about: str, rows: list[Measure], rates: Mapping[str, Mapping[str, Rate]]) -> Section:
    """A section with a breakdown for each group of `rates`."""
    breakdowns = {
        name: [Measure(printable(key[:40]), rate) for key, rate in group.items()] for name, group in rates.items()
    }
    return Section(title, about, rows, breakdowns)
