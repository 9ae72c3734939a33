import json
import re
from pathlib import Path

import chess
import pytest

from llmenv import InputError
from llmenv.cli import main
from llmenv.games import Question, Starts, Task
from llmenv.games.chess import Chess
from llmenv.games.held_out import is_held_out
from llmenv.integrations.datasets import write_dataset
from llmenv.integrations.tasks import task_dataset, task_reward
from llmenv.prompting.options import PromptOptions
from tests.support import chats, envs

GAME = Chess()
PUZZLE = "PuzzleId,FEN,Moves,Rating\nx,1r5k/6pp/7N/8/8/1Q6/8/6K1 b - - 0 1,b8a8 b3g8 a8g8 h6f7,1500\n"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("puzzle.csv").write_text(PUZZLE)


def rows(*options, name="a.jsonl"):
    assert not options or main(["dataset", *options, f"--out={name}"]) == 0
    return list(map(json.loads, Path(name).read_text().splitlines()))


def held_out(found):
    return is_held_out(Starts.of(GAME, [row["fen"] for row in found])).any()


@pytest.mark.parametrize(
    ("options", "template"),
    [
        (["--style=short"], "plain"),
        (["--style=short", "--template={pieces} >", "--notation=uci", "--answer= Play {move}!"], "plain"),
        (["--format=chat"], "thinking"),
        (["--format=chat", "--style=short"], "plain"),
    ],
)
def test_the_token_env_takes_a_completion_under_the_rows_options(options, template):
    row = rows("puzzle.csv", "--traces", *options)[0]
    style = PromptOptions.of(json.loads(row["options"])).style(GAME)
    env = envs.make(tokens=chats.tokenizer(template), format=style, positions=[row["fen"]], num_envs=1)
    table = envs.Table(env)
    prompt, text = (
        each if isinstance(each, str) else each[0]["content"] for each in (row["prompt"], row["completion"])
    )
    assert prompt in table.text() and ("King on h8. " in text or "My line: Qg8+ Rxg8 Nf7#" in text)
    table.type(text)
    assert env.games.records()[0].moves[0] == "b3g8"


def test_each_step_of_a_puzzle_has_the_rest_of_its_line(capsys):
    lines = [re.search("My line: (.*?)[.]", row["completion"])[1] for row in rows("puzzle.csv", "--traces")]
    assert lines == ["Qg8+ Rxg8 Nf7#", "Nf7#"]
    assert "--format=fen '--answer=<answer>{move}</answer>' --reasoning=768" in capsys.readouterr().err


def test_generated_mates_are_mates_and_not_held_out():
    found = rows("mates", "--traces", "--style=short", "--limit=40")
    assert len({row["fen"] for row in found}) == 40 and not held_out(found)
    for row in found:
        trace, move = re.fullmatch("(.*) <answer>(.*)</answer>", row["completion"]).groups()
        board = chess.Board(row["fen"])
        uci = board.push_san(move).uci()
        assert board.is_checkmate() and trace.endswith(f"{uci[:2]}-{uci[2:]} is mate.")


def test_a_users_function_writes_the_traces():
    def count(lesson):
        return f"{len(lesson.lines)} lines, {lesson.move} first."

    write_dataset(
        "endgames", "a.jsonl", limit=3, traces=count, template="{position} ->", notation="uci", answer="[{move}]"
    )
    assert all(re.fullmatch(r"4 lines, (\w+) first. \[\1\]", row["completion"]) for row in rows())
    assert {row["traces"] for row in rows()} == {"count"}
    for text in ("<answer>", "</think>", "x" * 769):
        with pytest.raises(InputError, match="the trace of "):
            write_dataset("puzzle.csv", "b.jsonl", traces=lambda _, text=text: text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("puzzle.csv --traces --format=pgn", "traces need a template"),
        ("puzzle.csv --traces --reasoning=0", "above 0"),
        ("puzzle.csv --traces --reasoning=30", "may not fit 30 tokens"),
        ("puzzle.csv --traces --answer={move}", "needs text on both sides"),
        ("puzzle.csv --traces --teacher=greedy", "must be search or uci"),
        ("puzzle.csv --teacher=search", "is for traces"),
        ("puzzle.csv --style=short", "needs --traces"),
        ("mates --positions=puzzle.csv", "makes its own positions"),
        ("mate", "did you mean mates"),
        ("--task=legal --traces", "--traces does not go with --task"),
        ("--task=legal --task=board", "one --task"),
        ("--task=legal --format=fen", "chat or left out"),
        ("random --task=legal", "either a source or --task"),
        ("", "either a source or --task"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message, capsys):
    assert main(["dataset", *options.split(), "--out=a.jsonl"]) == 2
    assert message in capsys.readouterr().err and [path.name for path in Path().iterdir()] == ["puzzle.csv"]


def test_rows_of_both_versions_are_read_as_positions():
    (row,) = rows("puzzle.csv", "--traces", "--limit=1")
    old = {"prompt": "1.", "fen": chess.STARTING_FEN, "completion": " e4", "format_version": 1}
    Path("both.jsonl").write_text(f"{json.dumps(old)}\n{json.dumps(row)}\n")
    assert GAME.describe(Starts.from_file(GAME, "both.jsonl").state) == [old["fen"], row["fen"]]


def test_a_tasks_rows_are_new_and_not_held_out():
    found = rows("--task=board", "--limit=60", "--format=chat")
    assert len({row["id"] for row in found}) == 60 and not held_out(found)
    assert all(row["completion"][0]["content"] == f"<answer>{row['fen']}</answer>" for row in found)
    fens = GAME.describe(Starts.endgames(GAME, count=40).state)
    kept = {fen for fen, held in zip(fens, is_held_out(Starts.of(GAME, fens)), strict=True) if not held}
    Path("quiz.csv").write_text("prompt,answer,fen\n" + "".join(f"Is {fen} won?,yes,{fen}\n" for fen in fens))
    assert len(kept) < 40 and {row["fen"] for row in rows("--task=quiz.csv")} == kept
    assert {row["fen"] for row in rows("--task=legal", "--positions=quiz.csv")} == kept


def test_a_question_that_cannot_be_checked_against_the_held_out_positions_is_refused(capsys):
    Path("quiz.csv").write_text("prompt,answer,fen\nWho wins?,White,8/8/8 w\n")
    assert main(["dataset", "--task=quiz.csv", "--out=a.jsonl"]) == 2
    assert re.search("the task quiz has a bad fen.*8/8/8 w", capsys.readouterr().err)


def test_trl_gets_prompts_and_a_reward_for_a_mix_of_tasks():
    datasets = pytest.importorskip("datasets")
    own = Task("side", lambda fen, *_: Question(f"Who moves in {fen}?", fen.split()[1]))
    data = datasets.concatenate_datasets([task_dataset(task, 8, format="chat") for task in ("moves", own)])
    columns = data.to_dict()
    assert "completion" not in columns and not held_out(data)
    prompts = columns.pop("prompt")
    texts = [answer if row % 2 else "a1a1" for row, answer in enumerate(columns["answer"])]
    replies = [[{"role": "assistant", "content": f"<answer>{text}</answer>"}] for text in texts]
    assert task_reward(own)(prompts=prompts, completions=replies, trainer_state=None, **columns) == [0.0, 1.0] * 8
    with pytest.raises(InputError, match="give it to task_reward"):
        task_reward()(prompts=prompts, completions=replies, **columns)
