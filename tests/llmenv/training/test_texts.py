import json
import re
from copy import deepcopy
from pathlib import Path
from shutil import copytree, ignore_patterns

import chess
import pytest
import torch
from safetensors.torch import load_file

import llmenv
from llmenv.common.errors import InputError
from llmenv.games import Starts
from llmenv.games.chess import Chess
from llmenv.games.held_out import is_held_out
from llmenv.integrations.datasets import write_dataset
from llmenv.prompting.chat import Message
from llmenv.prompting.exchange import Exchange, ExchangeEncoder
from llmenv.prompting.turn import Turn
from tests.support import models
from tests.support.runs import PIPELINE, build

THINKS = {"prompt.format": "chat", "prompt.reasoning": 200}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return models.save_model(tmp_path_factory.mktemp("base"), "bpe")


def on_rows(base, folder, rows, **settings):
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return build(**{"model.name": base, "warmup.file": folder / "a.jsonl", "prompt.format": "fen"} | settings)


def said(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
@pytest.mark.parametrize(
    ("format", "thought"), [("fen", ""), ("pgn", ""), ("squares", ""), ("chat", ""), ("dialogue", "Hm. ")]
)
def test_the_env_shows_the_prompts_tokens_and_plays_the_completions(kind, format, thought):
    starts = Starts.random(Chess(), (3, 9), count=1, seed=1)
    options = {"reasoning": 20} if thought else {}
    env = llmenv.make("chess", models.tokenizer(kind), format=format, positions=starts, legal_only=True, **options)
    observation, renderer = env.reset(), env.format.renderer
    turn = Turn(renderer, 1)
    turn.ask(env.games, [0])
    prompt = turn.conversations[0] if renderer.chat else turn.conversations[0][0].content
    move = Chess().list_moves(starts.state, renderer.style.notation)[0][0]
    (found,) = ExchangeEncoder(renderer, env.format.vocabulary)([Exchange(prompt, thought + renderer.example(move))])
    assert found.prompt == observation["tokens"][0, : int(observation["count"])].tolist()
    for token in found.completion:
        observation = env.step(observation.update({"action": torch.tensor([token])}))["next"]
        if observation["moved"] | observation["illegal"]:
            break
    assert observation["moved"] and not observation["illegal"]


def test_the_loss_is_that_of_plain_passes_over_the_completions_alone(base, tmp_path):
    chat = [said("user", "Hi"), said("assistant", "Hello"), said("user", "Move?"), said("assistant", "e4")]
    rows = [{"prompt": "Two and two: ", "completion": "four"}, {"messages": chat}]
    trainer = on_rows(base, tmp_path, rows, **{"warmup.batch": 3})
    tokenizer, lm, expected = models.tokenizer("bpe"), trainer.learner.actor.lm, 0
    pairs = [("Two and two:", " four")]
    pairs += [
        (tokenizer.apply_chat_template(chat[:n], tokenize=False, add_generation_prompt=True), chat[n]["content"])
        for n in (1, 3)
    ]
    for prompt, completion in pairs:
        prompt, answer = tokenizer.encode(prompt), [*tokenizer.encode(completion), tokenizer.eos_token_id]
        labels = torch.tensor([[-100] * len(prompt) + answer])
        expected += lm(torch.tensor([prompt + answer]), labels=labels).loss.item() * len(answer) / 3
    assert trainer.warmup.update(0, 0.0)["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("rows", "told"), [(1, "1 completion, 1 step an"), (3, "3 completions, 2 steps an")])
def test_the_run_says_how_long_an_epoch_is(base, tmp_path, rows, told):
    trainer = on_rows(base, tmp_path, [{"prompt": "Move:", "completion": " e4"}] * rows, **{"warmup.batch": 2})
    assert told in trainer.warmup.source.summary()


def test_a_thought_that_the_chat_template_opens_is_not_taught_again():
    tokenizer = deepcopy(models.tokenizer("bpe"))
    tokenizer.chat_template = models.CHAT.replace("[assistant]\n{% endif", "[assistant]\n<think>\n{% endif")
    format = llmenv.make("chess", tokenizer, format="chat", reasoning=20).format
    reply = "<think>\nHm.\n</think>\n<answer>e4</answer>"
    (found,) = ExchangeEncoder(format.renderer, format.vocabulary)([Exchange([Message("user", "?")], reply)])
    assert tokenizer.decode(found.prompt + found.completion) == f"[user]\n?\n[assistant]\n{reply}</s>"


@pytest.mark.parametrize("column", [False, True])
def test_each_epoch_has_each_row_once_but_none_with_a_held_out_position(base, tmp_path, column):
    starts = Starts.endgames(Chess(), count=18, seed=3)
    fens, unseen = starts.state.fens(), ~is_held_out(starts)
    rows = [{"prompt": "?" if column else f"In {fen}, what?", "completion": f" {n}"} for n, fen in enumerate(fens)]
    rows = [row | {"FEN": fen} for row, fen in zip(rows, fens, strict=True)] if column else rows
    trainer = on_rows(base, tmp_path, rows, **{"warmup.batch": 1})
    source, decode = trainer.warmup.source, trainer.writer.tokenizer.decode
    first, second = ([int(decode(source.draw(0)[0].completion[:-1])) for _ in range(unseen.sum())] for _ in range(2))
    assert sorted(first) == sorted(second) == unseen.nonzero().flatten().tolist()
    assert first != second and not unseen.all()


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_data_set_of_traces_is_taught_and_resumes_exactly(base, tmp_path, suffix):
    write_dataset("mates", str(out := tmp_path / f"a.{suffix}"), limit=24, traces="short", format="chat", reasoning=200)
    settings = {"model.name": base, "warmup.file": out, "warmup.traces": "long"}  # The file's own traces count.
    first, second = (build(**settings | THINKS) for _ in range(2))
    first.warmup.update(0, 0.0)
    second.warmup.load_state_dict(deepcopy(first.warmup.state_dict()))
    assert second.warmup.update(1, 0.0) == first.warmup.update(1, 0.0)
    assert first.validator.extra["held_out_loss"]() > 0


@pytest.mark.parametrize(
    "other", [{"prompt.notation": "uci"}, {"prompt.answer": " Play {move}."}, {"prompt.text": "Board {pieces}"}]
)
def test_a_data_set_that_was_made_for_other_prompts_or_answers_is_refused(base, tmp_path, other):
    options = write_dataset("mates", str(out := tmp_path / "a.jsonl"), limit=4, traces="short").options
    settings = {f"prompt.{name}": value for name, value in options.items()} | {"model.name": base, "warmup.file": out}
    assert "Warning" not in build(**settings).warmup.source.summary()
    with pytest.raises(InputError, match=r'made with the prompt options \{"format": "fen", "answer"'):
        build(**settings | other)


def test_other_text_without_the_answers_marker_gets_a_warning(base, tmp_path):
    trainer = on_rows(base, tmp_path, [{"prompt": "a", "completion": "Hm. I play e4."}], **THINKS)
    assert "most completions lack '<answer>'" in trainer.warmup.source.summary()


@pytest.mark.parametrize(
    ("prompt", "warnings"),
    [
        ("Board kh8 Kg6 Qd1", []),
        ("Find the mate.", ["most prompts lack 'Board'"]),
        ([said("user", "Board kh8 Kg6 Qd1")], ["most rows are messages"]),
    ],
)
def test_rows_that_ask_otherwise_than_the_run_get_a_warning(base, tmp_path, prompt, warnings):
    trainer = on_rows(base, tmp_path, [{"prompt": prompt, "completion": " Qd8"}], **{"prompt.text": "Board {pieces}"})
    assert re.findall(r"Warning: ([^,]*)", trainer.warmup.source.summary()) == warnings


def test_messages_for_a_model_without_a_chat_template_name_the_file(base, tmp_path):
    copytree(base, tmp_path / "plain", ignore=ignore_patterns("chat_template*"))
    rows = [{"messages": [said("user", f"{number}"), said("assistant", "e4")]} for number in range(40)]
    with pytest.raises(InputError, match=r"a\.jsonl has messages, .* no chat template: give 'prompt'"):
        on_rows(tmp_path / "plain", tmp_path, rows)


def test_traces_that_are_written_in_the_run_end_in_a_mate(base):
    settings = {"warmup.traces": "short", "warmup.teacher": "search", "warmup.temperature": 0.01}
    trainer = build(**{"model.name": base, "positions.mate_share": 1} | settings | THINKS)
    for each in trainer.warmup.source.draw(1):
        text = trainer.writer.tokenizer.decode(each.prompt + each.completion)
        board = chess.Board(re.search(r"FEN is (.*)", text)[1])
        board.push_san(re.search(r"<think>\nKing on .* is mate.\n</think>\s*<answer>(.*)</answer></s>$", text)[1])
        assert board.is_checkmate()


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"prompt": "a"}, {}, "line 1: a row needs 'prompt' and 'completion'"),
        ({"text": "a"}, {}, "a.jsonl: .* has no 'messages', 'prompt' or 'completion'"),
        ({"messages": [said("user", "a")]}, {}, "line 1: no message from the assistant"),
        ({"messages": [said("tool", "a")]}, {}, "line 1: a role in 'messages' is 'tool'"),
        ({"prompt": "a", "completion": "b\ud800"}, {}, "line 1: 'completion' holds half"),
        ({"prompt": "a", "completion": "b " * 600}, {}, "longer than the context of 512"),
        (
            {"prompt": "a", "completion": "Hm. <answer>e4</answer>"},
            {"prompt.format": "chat"},
            r"prompt.reasoning \(0\)",
        ),
    ],
)
def test_a_file_that_cannot_be_taught_is_refused_with_the_cause(base, tmp_path, row, settings, message):
    with pytest.raises(InputError, match=message):
        on_rows(base, tmp_path, [row], **settings)


def test_the_recipe_for_a_gpu_trains_a_tiny_qwen3_with_long_traces(tmp_path):
    base, tokenizer = tmp_path / "base", models.tokenizer("bpe")
    models.model(tokenizer, "qwen3", max_position_embeddings=1024).save_pretrained(base)
    tokenizer.save_pretrained(base)
    settings = {"model.name": base, "model.lora": 2, "iterations": 1, "prompt.reasoning": 320, "ppo.max_rounds": 1}
    settings |= {"positions.plies": [10, 40], "ppo.dynamic_sampling": False}
    result = llmenv.train("reasoning-gpu", out=tmp_path / "run", settings=PIPELINE | settings)
    assert all("puzzle_rate" in result.scores[stage] for stage in ("before", "warmup", "ppo"))
    adapter = load_file(result.folder / "adapter" / "adapter_model.safetensors")
    assert all(weight.any() for name, weight in adapter.items() if "lora_B" in name)


def test_a_shortlist_has_the_words_of_a_warm_up_that_is_skipped(base):
    settings = {"model.name": base, "positions.mate_share": 1, "ppo.shortlist": True} | THINKS
    traced = settings | {"warmup.traces": "short", "warmup.teacher": "search"}
    warmed, skipped = build(**traced), build(**traced | {"warmup.steps": 0})
    assert skipped.warmup is None
    assert skipped.ppo.sampling.shortlist.tokens.tolist() == warmed.ppo.sampling.shortlist.tokens.tolist()
    with pytest.raises(InputError, match=r"give one, or set ppo\.shortlist=false"):
        build(**settings | {"warmup.steps": 0})


def test_a_model_of_the_puzzles_recipe_keeps_it_and_another_prompt_gets_a_warning(base, tmp_path, capsys):
    settings = PIPELINE | {"model.name": base, "prompt.reasoning": 64, "iterations": 0}
    settings["model.name"] = llmenv.train("puzzles", out=tmp_path / "first", settings=settings).folder
    again = llmenv.train(out=tmp_path / "again", settings=settings | {"warmup.steps": 0, "iterations": 1})
    assert "puzzle_rate" in again.scores["ppo"] and "Warning" not in capsys.readouterr().err
    llmenv.train("moves", out=tmp_path / "other", settings=settings | {"prompt.format": "fen", "prompt.reasoning": 0})
    assert "other prompts or answers (format custom) than this run's (fen)" in capsys.readouterr().err


def test_the_card_of_a_model_that_reasons_stops_at_its_answer(base, tmp_path, monkeypatch):
    row = {"prompt": "Go", "completion": " Hm. Play d1d8. Play a1a2."}
    (rows := tmp_path / "a.jsonl").write_text(json.dumps(row))
    settings = PIPELINE | {"model.name": base, "prompt.text": "Go{history}", "warmup.file": rows, "iterations": 0}
    settings |= {"warmup.steps": 80, "warmup.lr": 0.02, "optimizer.whole_share": 1, "prompt.reasoning": 40}
    monkeypatch.chdir(llmenv.train("puzzles", out=tmp_path / "run", settings=settings).folder / "model")
    exec(Path("README.md").read_text().split("```python")[1].split("```")[0], names := {})
    assert (names["reasoning"].strip(), names["move"]) == ("Hm.", "d1d8") and "a1a2" in names["text"]
