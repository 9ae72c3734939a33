"""Compares results side by side."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from llmenv.common.errors import InputError
from llmenv.common.quoting import printable
from llmenv.common.result_table import ResultTable
from llmenv.common.statistics import difference
from llmenv.evaluation.page import Report, render
from llmenv.evaluation.summary import Measure


@runtime_checkable
class Comparable(Protocol):
    """A result of `evaluate` or `train`."""

    @property
    def player(self) -> str: ...

    def measures(self) -> list[Measure]: ...


@dataclass(frozen=True, repr=False)
class Comparison(Report):
    """Results side by side. With two, the last column is the second minus the first."""

    results: dict[str, Comparable]

    def table(self) -> tuple[list[str], list[tuple[str, list[Measure | None]]]]:
        """The column headings, and for each label its measure in every column, or None where a result lacks it."""
        columns = [{row.label: row for row in result.measures()} for result in self.results.values()]
        headings = [printable(name) for name in self.results]
        if len(columns) == 2:
            old, new = columns
            columns.append({label: _change(row, old[label]) for label, row in new.items() if label in old})
            headings.append("Difference")
        labels = dict.fromkeys(label for column in columns for label in column)
        return headings, [(label, [column.get(label) for column in columns]) for label in labels]

    def __rich__(self) -> ResultTable:
        headings, measures = self.table()
        rows = [[label, *((each.value, each.uncertainty) if each else "" for each in row)] for label, row in measures]
        return ResultTable(["Measure, with its 95% interval", *headings], rows)

    def _page(self, whole: bool) -> str:
        return render("comparison.html", whole=whole, title="Comparison", table=self.__rich__())


def compare(*results: Comparable, **named: Comparable) -> Comparison:
    """Set results side by side, under their players' names or under given ones: `compare(before=a, after=b)`."""
    if len(results) + len(named) < 2 or not all(isinstance(each, Comparable) for each in (*results, *named.values())):
        raise InputError("compare needs two or more results of evaluate or train")
    columns: dict[str, Comparable] = {}
    for result in results:
        taken = columns | named
        columns[f"{result.player} ({len(taken) + 1})" if result.player in taken else result.player] = result
    return Comparison(columns | named)


def _change(new: Measure, old: Measure) -> Measure:
    return Measure(new.label, difference(new.statistic, old.statistic), "+z" + new.spec.removeprefix("+z"))
