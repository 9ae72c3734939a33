"""Whatever stops a run, nothing is lost."""

import errno
import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import llmenv
from llmenv.cli import main
from llmenv.training.config.recipe import load_recipe
from llmenv.training.storage import checkpoint
from tests.support.runs import ENVIRONMENT, SMALL, WINDOWS, flags, outcome, start

SETTINGS = SMALL | WINDOWS | {"iterations": 7, "checkpoint_every": 2, "ppo.kl": 0.1}

KILLED_WHILE_SAVING = """
import json, os, signal, sys, llmenv
from llmenv.training.storage import checkpoint
saves, save = [], checkpoint.save_file
def save_and_die(tensors, path):
    save(tensors, path)
    saves.append(path)
    if len(saves) == 3:
        os.truncate(path, 100)
        os.kill(os.getpid(), signal.SIGKILL)
checkpoint.save_file = save_and_die
llmenv.train(out=sys.argv[1], settings=json.loads(sys.argv[2]))
"""


@pytest.fixture(autouse=True)
def one_thread():
    """As in the child processes: sums depend on the number of threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def unbroken(tmp_path, settings):
    return outcome(llmenv.train(out=tmp_path / "unbroken", settings=settings).folder)


def at(phase, step, action):
    return lambda line: action() if (line["phase"], line["iteration"]) == (phase, step) else None


def test_a_run_killed_during_a_save_ends_as_an_unbroken_one(tmp_path):
    command = [sys.executable, "-c", KILLED_WHILE_SAVING, tmp_path / "run", json.dumps(SETTINGS)]
    assert subprocess.run(command, env=ENVIRONMENT).returncode == -signal.SIGKILL
    assert sorted(path.name for path in (tmp_path / "run" / "checkpoints").iterdir()) == ["000002", "partial"]
    assert outcome(llmenv.train(resume=tmp_path / "run").folder) == unbroken(tmp_path, SETTINGS)


@pytest.mark.parametrize(
    ("phase", "step", "changes"),
    [
        ("warmup", 2, {}),
        ("ppo", 4, {"ppo.baseline": "group", "optimizer.name": "adamw"}),
        ("ppo", 3, {"model.format": "pgn", "env.legal_only": False, "env.on_illegal": "random"}),
        ("ppo", 3, {"env.opponent": "self", "env.freeze_every": 2}),
        ("warmup", 2, {"warmup.teacher": "search", "warmup.moves": 3, "warmup.own_share": 0.5, "warmup.batch": 12}),
        ("ppo", 5, {"env.opponents": ["greedy", "self"], "env.league": 2, "env.freeze_every": 2, "reward.shaping": 1}),
        ("ppo", 3, {"model.format": "fen", "prompt.answer": "<{move}>"}),
    ],
)
def test_ctrl_c_saves_and_the_run_resumes_exactly(tmp_path, phase, step, changes):
    interrupt = at(phase, step, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        llmenv.train(out=tmp_path / "run", settings=SETTINGS | changes, callback=interrupt)
    assert outcome(tmp_path / "run")[1][-1]["iteration"] == step
    assert outcome(llmenv.train(resume=tmp_path / "run").folder) == unbroken(tmp_path, SETTINGS | changes)


def test_sigterm_saves_and_no_second_run_can_share_the_folder(tmp_path):
    metrics = tmp_path / "metrics.jsonl"
    with start("--out", tmp_path, *flags(SETTINGS | {"iterations": 10**6, "checkpoint_every": 0})) as process:
        try:
            while process.poll() is None and not (metrics.exists() and '"ppo"' in metrics.read_text()):
                time.sleep(0.05)
            with pytest.raises(llmenv.InputError, match="in use by another run"):
                llmenv.train(resume=tmp_path)
        finally:
            process.terminate()
        assert "Stopped and saved" in process.communicate(timeout=120)[0]
    assert process.returncode == 143
    _, saved = checkpoint.read_state(tmp_path / "checkpoints" / "000001" / "rank-0", torch.device("cpu"))
    assert saved["progress"]["metric_lines"] == len(metrics.read_text().splitlines())


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    fill = at("ppo", 3, lambda: monkeypatch.setattr(checkpoint, "save_file", fail))
    with pytest.raises(llmenv.RunError, match=r"No space left on device; the checkpoint \S+000002 is intact"):
        llmenv.train(out=tmp_path / "run", settings=SETTINGS, callback=fill)
    monkeypatch.undo()
    assert outcome(llmenv.train(resume=tmp_path / "run").folder) == unbroken(tmp_path, SETTINGS)


def test_a_non_finite_loss_stops_the_run_before_it_is_saved(tmp_path):
    with pytest.raises(llmenv.RunError, match=r"not finite.*000002 is intact"):
        llmenv.train(out=tmp_path, settings=SETTINGS | {"ppo.lr": 1e30, "warmup.steps": 4})
    assert llmenv.train(resume=tmp_path, settings={"ppo.lr": 1e-4}).metrics[-1]["iteration"] == 7


def test_a_dead_engine_stops_the_run_with_its_name(tmp_path):
    engine, poison = tmp_path / "engine.py", tmp_path / "poison"
    engine.write_text(
        "import os, sys\n"
        "replies = {'uci': 'uciok', 'isready': 'readyok', 'go': 'info depth 1 score cp 0\\nbestmove (none)'}\n"
        "for line in sys.stdin:\n"
        f"    if os.path.exists({str(poison)!r}): sys.exit(3)\n"
        "    if line.split()[0] in replies: print(replies[line.split()[0]], flush=True)\n"
    )
    settings = SETTINGS | {"reward.engine": 1, "reward.engine_player": f"uci:{sys.executable} {engine}"}
    with pytest.raises(llmenv.RunError, match=r"the engine .* died.*is intact.* --set 'reward.engine_player="):
        llmenv.train(out=tmp_path / "run", settings=settings, callback=at("ppo", 2, poison.touch))


def test_a_finished_run_can_be_extended_but_not_changed(tmp_path):
    llmenv.train(out=tmp_path, settings=SMALL)
    with pytest.raises(llmenv.InputError, match=r"ppo\.envs is 8 .* cannot change"):
        llmenv.train(resume=tmp_path, settings={"ppo.envs": 16})
    metrics = llmenv.train(resume=tmp_path, settings=SMALL | {"iterations": 5}).metrics
    assert [line["iteration"] for line in metrics if line["phase"] == "ppo"] == [1, 2, 3, 4, 5]


def test_a_damaged_or_newer_checkpoint_is_refused(tmp_path):
    llmenv.train(out=tmp_path, settings=SMALL)
    (saved,) = tmp_path.glob("checkpoints/*/rank-0.json")
    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"format_version": 4}))
    with pytest.raises(llmenv.InputError, match="newer llmenv"):
        llmenv.train(resume=tmp_path)
    saved.with_suffix(".safetensors").write_bytes(b"")
    with pytest.raises(llmenv.InputError, match="damaged"):
        llmenv.train(resume=tmp_path)


def results(folder):
    return {path: path.read_bytes() for path in [folder / "results.json", *(folder / "model").iterdir()]}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_stopping_an_extension_leaves_the_earlier_results(tmp_path, number):
    earlier = results(llmenv.train(out=tmp_path, settings=SMALL).folder)
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        stop = at("ppo", 4, lambda: signal.raise_signal(number))
        llmenv.train(resume=tmp_path, settings={"iterations": 5}, callback=stop)
    assert results(tmp_path) == earlier
    llmenv.train(resume=tmp_path)
    assert results(tmp_path).keys() == earlier.keys() and results(tmp_path) != earlier


def test_a_second_ctrl_c_while_the_results_are_replaced_leaves_the_old_or_the_new(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    def rename(path, target, rename=Path.rename):
        renamed = rename(path, target)
        if path.name == "model":
            signal.raise_signal(signal.SIGINT)
        return renamed

    earlier = results(llmenv.train(out=tmp_path, settings=SMALL).folder)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("llmenv.training.trainer.model_card", interrupt)
        llmenv.train(resume=tmp_path, settings={"iterations": 4})
    assert results(tmp_path) == earlier
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", rename)
        llmenv.train(
            resume=tmp_path, settings={"iterations": 5}, callback=lambda _: signal.signal(signal.SIGINT, interrupt)
        )
    stopped = results(tmp_path)
    assert stopped != earlier and stopped == results(llmenv.train(resume=tmp_path).folder)


@pytest.mark.parametrize(
    "key", ["env.opponent", "env.opponents", "evaluation.opponent", "warmup.teacher", "reward.engine_player"]
)
def test_a_stored_command_runs_only_when_it_is_named_again(tmp_path, monkeypatch, capsys, key):
    monkeypatch.chdir(tmp_path)
    command = "uci:touch 'it ran'"
    theirs = {key: ["random", command] if key == "env.opponents" else command}
    theirs |= {"reward.engine": 1} if key == "reward.engine_player" else {}
    Path("their run").mkdir()
    Path("their run/recipe.json").write_text(load_recipe("moves", SMALL | WINDOWS | theirs).model_dump_json())
    assert main(["train", "--resume=their run"]) == 2
    err = capsys.readouterr().err
    assert command in err and not Path("it ran").exists()
    main(shlex.split(re.search("go on with: llmenv (.*)", err)[1]))
    assert Path("it ran").exists()


@pytest.mark.parametrize("given", [["reward"], ["reward", "rewards"]])
def test_a_run_that_was_given_a_reward_function_resumes_with_it_among_the_rewards(tmp_path, given):
    folder = shutil.copytree(Path(__file__).with_name("stored") / "version-1-group", tmp_path / "run")
    recipe = json.loads((folder / "recipe.json").read_text())
    (folder / "recipe.json").write_text(json.dumps(recipe | {"given_in_python": given}))
    with pytest.raises(llmenv.InputError, match="started with rewards given in Python"):
        llmenv.train(resume=folder)
    more = {"iterations": recipe["iterations"] + 1}
    assert llmenv.train(resume=folder, settings=more, rewards={"function": lambda _: 2}).metrics[-2]["reward/function"]


@pytest.mark.parametrize("key", ["positions.file", "warmup.file"])
def test_a_changed_data_file_is_refused_until_it_is_put_back(tmp_path, key):
    file, games = tmp_path / "games.pgn", "1. e4 e5 2. Nf3 Nc6 *\n\n1. d4 d5 2. c4 e6 *\n"
    file.write_text(games)
    folder = llmenv.train("moves", out=tmp_path / "run", settings=SMALL | {key: file, "iterations": 1}).folder
    recipe = (folder / "recipe.json").read_text()
    file.write_text(games[: games.index("1. d4")])
    with pytest.raises(llmenv.InputError, match=f"{key} .*games.pgn.* has changed"):
        llmenv.train(resume=folder, settings={"iterations": 2})
    assert (folder / "recipe.json").read_text() == recipe
    file.write_text(games)
    assert llmenv.train(resume=folder, settings={"iterations": 2}).metrics[-1]["iteration"] == 2


def test_an_older_run_gets_fingerprints_on_resuming_and_then_refuses_another_base_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(Path(__file__).with_name("stored") / "version-1-lora", tmp_path / "run")
    llmenv.train(resume=folder)
    weights = folder / "base" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\0\0\0\1")
    with pytest.raises(llmenv.InputError, match=r"model\.name .* has changed"):
        llmenv.train(resume=folder)
