"""Shows results as text, and as HTML with no script and no outside file. The templates escape all text."""

from abc import ABC, abstractmethod
from functools import cache
from io import StringIO
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from rich.console import Console, RenderableType

from llmenv.common.files.text import FilePath
from llmenv.common.files.writing import write_whole
from llmenv.common.quoting import printable

_MOST_LETTERS = 160


class Report(ABC):
    """A result that prints as a table, displays in a notebook, and saves as an HTML page."""

    @abstractmethod
    def __rich__(self) -> RenderableType: ...

    @abstractmethod
    def _page(self, whole: bool) -> str:
        """The HTML of a `whole` page, or else of a shorter fragment for a notebook."""

    def save_report(self, path: FilePath) -> None:
        """Write one HTML page that needs no other file."""
        write_whole(path, [self._page(whole=True)])

    def _repr_html_(self) -> str:
        return self._page(whole=False)

    def __repr__(self) -> str:
        text = StringIO()
        Console(file=text, width=140, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def render(body: str, *, whole: bool, title: str, **values: Any) -> str:
    """Render the template `body` with its style sheet, as a `whole` page or as a fragment."""
    return _templates().get_template("page.html").render(body=body, whole=whole, title=title, **values)


def _excerpt(text: str) -> str:
    """The end of a long reply, since that is where the move is."""
    return printable(text if len(text) <= _MOST_LETTERS else f"…{text[-_MOST_LETTERS:]}")


@cache
def _templates() -> Environment:
    loader = PackageLoader("llmenv.evaluation", ".")
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    templates.filters |= {"excerpt": _excerpt, "printable": printable}
    return templates
