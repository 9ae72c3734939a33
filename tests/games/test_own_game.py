"""The page on games, run as it stands."""

import re
from pathlib import Path

PAGE = Path(__file__).resolve().parents[2] / "docs" / "games.md"


def test_the_tic_tac_toe_example_is_short_and_learns(tmp_path, monkeypatch, capsys):
    examples, names = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE), {}
    monkeypatch.chdir(tmp_path)
    for example in examples:
        exec(example, names)
    before, after = names["run"].scores["before"], names["run"].scores["ppo"]
    assert len(examples[0].splitlines()) < 50
    assert before["legal_rate"] < 0.1 and after["legal_rate"] > 0.9
    assert after["wins"] - after["losses"] > before["wins"] - before["losses"] + 0.2
    assert "there is no legal move, but outcome() is None" in capsys.readouterr().out
