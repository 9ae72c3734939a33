import json

import chess
import pytest

import llmenv
from llmenv.cli import main
from llmenv.games.chess import Chess
from llmenv.policies.lm.loading import CARD, read_card
from llmenv.prompting.options import take_style, upgrade_prompt


def first_prompt(style):
    return llmenv.TextEnv(format=style).reset()[0][-1]["content"]


def test_a_template_takes_the_notation_of_its_format():
    env = llmenv.TextEnv(format=take_style(Chess(), {"format": "uci", "template": "{legal_moves}\n"}, None))
    assert env.reset()[0][0]["content"].split() == sorted(move.uci() for move in chess.Board().legal_moves)
    assert env.step("Nf3")[4]["illegal"] and not env.step("g1f3")[4]["illegal"]


@pytest.mark.parametrize("option", ["template", "system", "follow_up", "feedback"])
@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("postion", "position"),
        ("sdie", "side"),
        ("Legal moves", "legal_moves"),
        ("FEN", "position"),
        ("reson", "reason"),
    ],
)
def test_a_misspelt_field_is_refused(option, wrong, right):
    with pytest.raises(llmenv.InputError, match=f"did you mean {{{right}}}"):
        take_style(Chess(), {option: f"Look at {{{wrong}}}"}, "dialogue")


def test_other_braces_stay_text():
    text = r'{"move": "e4"} {"a": {"b": 1}} \boxed{move} \text{Board} {move} {best_move} {reasoning} {{x}} {}'
    assert first_prompt(llmenv.Template(text + "{side} {{postion}}")) == text + "white {postion}"


def test_stored_prompts_keep_their_misspellings_and_their_notation():
    stored = llmenv.Template.from_dict({"text": "{side} {postion}"})
    assert first_prompt(stored) == "white {postion}" and llmenv.Template.from_dict(stored.to_dict()) == stored
    options = upgrade_prompt({"format": "uci", "template": "{postion} {legal_moves}"})
    assert first_prompt(take_style(Chess(), options, None)).startswith("{postion} Na3 Nc3")


def test_a_stored_card_opens_with_its_misspelt_field_and_without_its_secret(tmp_path):
    style = {"text": "{side} {postion}", "chat": True, "chat_options": {"hf_token": "hunter2", "effort": "low"}}
    (tmp_path / CARD).write_text(json.dumps({"format_version": 2, "game": "chess", "format": style}))
    (tmp_path / "config.json").write_text("{}")
    assert first_prompt(read_card(tmp_path).format) == "white {postion}"
    assert read_card(tmp_path).format.chat_options == {"effort": "low"}


@pytest.mark.parametrize("command", [["serve", "--port=-1"], ["dataset", "greedy", "--limit=1", "--out=a.jsonl"]])
def test_a_secret_chat_option_is_refused_unseen(command, tmp_path, monkeypatch, capsys):
    if command[0] == "serve":
        pytest.importorskip("openenv")
    monkeypatch.chdir(tmp_path)
    assert main([*command, "--format=chat", "--chat-option=hf_token=hunter2"]) == 2
    err = capsys.readouterr().err
    assert "secret" in err and "hunter2" not in err and not list(tmp_path.iterdir())
