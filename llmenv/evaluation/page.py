"""Results as HTML, with no script and no outside file. The templates escape all text."""

from collections import defaultdict
from functools import cache
from itertools import chain, zip_longest
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from llmenv.common.quoting import printable
from llmenv.evaluation.answers import Answer
from llmenv.evaluation.plots import bar_chart
from llmenv.evaluation.summary import Measure, Section, Summary
from llmenv.games.game import Game

_GOOD, _BAD = "#6aa5d8", "#e59a88"
_MOST_LETTERS = 160


def render_report(result: Summary, measures: dict[str, Any], game: Game, answers: list[Answer], *, whole: bool) -> str:
    """A page of its own if `whole`, and otherwise a shorter part for a notebook. `measures` are the JSON's."""
    parts: list[tuple[Section, list[tuple[Section, str]]]] = []
    for section in result.sections:
        if section.about:
            parts.append((section, []))
        else:
            parts[-1][1].append((section, bar_chart(section.measures, _BAD if "fail" in section.title else _GOOD)))
    failed = _varied_failures(answers, 12 if whole else 4)
    failures = [(answer, game.draw_answer(answer.position, answer.name)) for answer in failed]
    values = {"result": result, "measures": measures, "game": game, "parts": parts, "failures": failures}
    return render("report.html", whole=whole, title=result.player, **values)


def render(body: str, *, whole: bool, **values: Any) -> str:
    """The template `body`, inside a page with a `title` if `whole`."""
    return _templates().get_template("page.html" if whole else body).render(body=body, whole=whole, **values)


def render_comparison(headings: list[str], rows: list[tuple[str, list[Measure | None]]]) -> str:
    return _templates().get_template("comparison.html").render(headings=headings, rows=rows)


def _varied_failures(answers: list[Answer], most: int) -> list[Answer]:
    """Failed answers that take turns among the reasons, in as many different positions as can be."""
    by_reason: dict[str, dict[str, Answer]] = defaultdict(dict)
    shown: set[str] = set()
    for answer in answers:
        if answer.reason and (answer.position not in shown or not by_reason[answer.reason]):
            by_reason[answer.reason].setdefault(answer.position, answer)
            shown.add(answer.position)
    turns = chain.from_iterable(zip_longest(*(each.values() for each in by_reason.values())))
    return [answer for answer in turns if answer][:most]


def _excerpt(text: str) -> str:
    """The end of a long reply, since that is where the move is."""
    return printable(text if len(text) <= _MOST_LETTERS else f"…{text[-_MOST_LETTERS:]}")


@cache
def _templates() -> Environment:
    loader = PackageLoader("llmenv.evaluation", ".")
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    templates.filters |= {"excerpt": _excerpt, "printable": printable}
    return templates
