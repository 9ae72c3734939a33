"""Results side by side."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from llmenv.common.errors import InputError
from llmenv.common.quoting import printable
from llmenv.common.statistics import difference
from llmenv.evaluation import page, terminal
from llmenv.evaluation.summary import Measure


@runtime_checkable
class Comparable(Protocol):
    """What `evaluate` or `train` returns."""

    @property
    def player(self) -> str: ...

    def measures(self) -> list[Measure]: ...


@dataclass(frozen=True, repr=False)
class Comparison:
    """Results side by side. With two, the last column is the second minus the first."""

    results: dict[str, Comparable]

    def table(self) -> tuple[list[str], list[tuple[str, list[Measure | None]]]]:
        """The headings of the columns, and each measure's label with its row in each column."""
        columns = [{row.label: row for row in result.measures()} for result in self.results.values()]
        headings = [printable(name) for name in self.results]
        if len(columns) == 2:
            old, new = columns
            columns.append({label: _change(row, old[label]) for label, row in new.items() if label in old})
            headings.append("Difference")
        labels = dict.fromkeys(label for column in columns for label in column)
        return headings, [(label, [column.get(label) for column in columns]) for label in labels]

    def __repr__(self) -> str:
        return terminal.as_text(terminal.comparison_table(*self.table()))

    def _repr_html_(self) -> str:
        return page.render_comparison(*self.table())


def compare(*results: Comparable, **named: Comparable) -> Comparison:
    """Set results side by side, under their players' names or under given ones: `compare(before=a, after=b)`."""
    if len(results) + len(named) < 2 or not all(isinstance(each, Comparable) for each in (*results, *named.values())):
        raise InputError("compare needs two or more results of evaluate or train")
    columns: dict[str, Comparable] = {}
    for result in results:
        columns[_unused(result.player, columns | named)] = result
    return Comparison(columns | named)


def _change(new: Measure, old: Measure) -> Measure:
    return Measure(new.label, difference(new.statistic, old.statistic), "+z" + new.spec.removeprefix("+z"))


def _unused(name: str, taken: Mapping[str, object]) -> str:
    return name if name not in taken else f"{name} ({len(taken) + 1})"
