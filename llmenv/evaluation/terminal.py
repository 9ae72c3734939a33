"""Results as text. Every cell is a `Text`, so that no name or theme is read as markup."""

from io import StringIO

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from llmenv.evaluation.summary import Measure, Summary


def summary_table(result: Summary) -> RenderableType:
    numbers = (Column(name, justify="right", no_wrap=True) for name in ("Value", "95% interval", "n"))
    table = Table(Column("Measure", overflow="fold"), *numbers, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for section in result.sections:
        if table.rows:
            table.add_row()
        table.add_row(Text.assemble((section.title, "bold"), (f": {section.about}" if section.about else "", "dim")))
        for row in section.measures:
            cells = (f"  {row.label}", row.value, row.interval, row.total)
            table.add_row(*map(Text, cells), style="bold" if row.headline else None)
    notes = ["", *result.notes] if result.notes else []
    return Group(Text(result.player, "bold"), Text(result.caption, "dim"), Text(), table, *map(Text, notes))


def comparison_table(headings: list[str], rows: list[tuple[str, list[Measure | None]]]) -> RenderableType:
    columns = (Column(Text(heading), justify="right", overflow="fold") for heading in headings)
    table = Table("Measure (95% interval)", *columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for label, cells in rows:
        texts = (
            "" if row is None else row.value + (f" ({row.uncertainty})" if row.uncertainty else "") for row in cells
        )
        table.add_row(Text(label), *map(Text, texts))
    return table


def as_text(table: RenderableType) -> str:
    text = StringIO()
    Console(file=text, width=140, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
