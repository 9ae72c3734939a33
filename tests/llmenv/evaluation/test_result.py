from html.parser import HTMLParser

import chess
import pytest

from llmenv.common.errors import InputError
from llmenv.evaluation import compare, evaluate
from tests.support.endpoint import serve

MARKUP = "<script>alert(1)</script>[red]\x1b[2J$\\frac$"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_replies_names_and_themes_stay_text(tmp_path, monkeypatch):
    pytest.importorskip("openai")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    puzzles, report = tmp_path / "puzzles.csv", tmp_path / "report.html"
    puzzles.write_text(f"FEN,Moves,Themes\n{chess.STARTING_FEN},e2e4 e7e5,{MARKUP}\n")
    with serve(lambda _: MARKUP) as server:
        result = evaluate(f"{server.url},model={MARKUP}", limit=2, attempts=1, puzzles=puzzles, report=report)
    shown = MARKUP.replace("\x1b", "\\x1b")
    for html in (report.read_text(encoding="utf-8"), result._repr_html_(), compare(result, result)._repr_html_()):
        page = Page(html)
        assert shown in page.text
        assert not {"script", "link"} & {tag for tag, _ in page.tags}
        assert all(attributes["src"].startswith("data:") for tag, attributes in page.tags if tag == "img")
    page = Page(report.read_text(encoding="utf-8"))
    assert f"wrote {shown}" in " ".join(page.text.split())
    assert {each.position for each in result.validity.answers} <= {attributes.get("alt") for _, attributes in page.tags}
    assert shown in repr(result)
    assert "\x1b" not in repr(result)


def test_a_comparison_gives_the_second_minus_the_first():
    before, after = (evaluate(name, limit=20, games=8, max_moves=15) for name in ("random", "greedy"))
    headings, rows = compare(before=before, after=after).table()
    *_, change = dict(rows)["Material lead"]
    assert headings == ["before", "after", "Difference"]
    assert change.statistic.value == pytest.approx(after.games.material_lead - before.games.material_lead)
    assert 0 < change.statistic.interval[0] < change.statistic.value
    assert change.value in repr(compare(before, after))
    with pytest.raises(InputError, match="two or more"):
        compare(before)
