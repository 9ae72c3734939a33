from xml.etree import ElementTree

from markdown_it import MarkdownIt
from rich.console import Console

from llmenv.common.result_table import ResultTable

MARKUP = "<i>[red]*a*|`b`&lt;_c_\\:smile:"
TABLE = ResultTable([MARKUP, "Value"], [["plain", ("1.0", MARKUP)], [MARKUP, ("2.0", "")]], bold=[1])


def cells(html):
    return [[list(cell.itertext()) for cell in row] for row in ElementTree.fromstring(html).iter("tr")]


def test_text_stays_text_in_html():
    assert cells(TABLE.html()) == [[[MARKUP], ["Value"]], [["plain"], ["1.0", MARKUP]], [[MARKUP], ["2.0"]]]


def test_text_stays_text_in_markdown():
    html = MarkdownIt().enable("table").render(TABLE.markdown())
    assert cells(html) == [[[MARKUP], ["Value"]], [["plain"], [f"1.0 ({MARKUP})"]], [[MARKUP], ["2.0"]]]


def test_text_stays_text_in_the_terminal_and_numbers_are_aligned_right():
    console = Console(width=120, color_system=None)
    with console.capture() as capture:
        console.print(TABLE)
    head, _, first, second = capture.get().splitlines()
    assert [line.split() for line in (first, second)] == [["plain", "1.0", f"({MARKUP})"], [MARKUP, "2.0"]]
    assert head.startswith(MARKUP) and len(head.rstrip()) == len(first.rstrip()) == len(second.rstrip())
