import json
import math
import shutil
import tomllib

import chess
import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torchrl.envs import RewardScaling
from transformers import AutoModelForCausalLM, AutoTokenizer

import llmenv
from llmenv.cli import main
from llmenv.evaluation import compare
from llmenv.games import Record, Skips
from llmenv.games.chess import Chess
from llmenv.policies.rewards import EngineReward, PuzzleReward
from llmenv.training.reporting.metrics import has_collapsed
from llmenv.transforms.rewards import PlayedMove
from tests.support import models
from tests.support.runs import SMALL, WINDOWS, build, collect, flags


def train(folder, **options):
    return llmenv.train("moves", out=folder, settings=SMALL | options.pop("settings", {}), **options)


def lines(result, phase="ppo"):
    return [line for line in result.metrics if line["phase"] == phase]


@pytest.mark.rendered
def test_a_run_leaves_a_model_metrics_curves_and_a_table(tmp_path, capsys):
    settings = SMALL | {"logger": "tensorboard", "evaluation.games": 2, "evaluation.moves": 2, "evaluation.every": 2}
    assert main(["train", "--out", str(tmp_path), *flags(settings)]) == 0
    assert "before  after warm-up  after PPO" in capsys.readouterr().out
    for name in ("model", "best", "warmup"):
        tokens = AutoTokenizer.from_pretrained(tmp_path / name)("CNB>e2e4", return_tensors="pt")["input_ids"]
        assert AutoModelForCausalLM.from_pretrained(tmp_path / name)(tokens).logits.shape[1] == 6
    phases = [json.loads(line)["phase"][0] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert "".join(phases) == "ewwweppepe"
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    tags = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Tags()
    wanted = {"kl", "clip_fraction", "explained_variance", "legal_rate", "variety", "tokens_per_second"}
    assert {f"ppo/{name}" for name in wanted} <= set(tags["scalars"])
    assert sorted(tags["tensors"]) == ["completions/text_summary", "sample game/text_summary"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nonsense"], "unknown recipe 'nonsense'"),
        (["--set", "ppo.lrr=1"], "unknown setting 'ppo.lrr' (did you mean ppo.lr?)"),
        (["--set", "ppo.lr=fast"], "ppo.lr = 'fast'"),
        (["--set", "prompt.format=morse"], "unknown format 'morse'"),
        (["--model", "./nowhere"], "no such folder"),
        (["--device", "cuda:99"], "not available"),
        (["--positions", "bad.fen"], "bad.fen"),
        (["--resume", "."], "stays in its folder"),
    ],
)
def test_bad_input_gets_one_line_before_any_work(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad.fen").write_text("8/8/8/8/8/8/8/8 w - - 0 1\n")
    assert main(["train", *arguments, "--out", "run"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()


def test_a_folder_with_anything_in_it_is_never_overwritten(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(llmenv.InputError, match="not an empty folder"):
        train(tmp_path)
    train(tmp_path / "run", settings={"iterations": 0})
    with pytest.raises(llmenv.InputError, match="already holds a run"):
        train(tmp_path / "run")


def test_a_pretrained_model_gets_the_gentle_recipe_by_default(tmp_path):
    model = models.save_model(tmp_path / "model")
    llmenv.train(out=tmp_path / "run", settings=SMALL | {"model.name": model, "iterations": 0, "warmup.steps": 0})
    recipe = json.loads((tmp_path / "run" / "recipe.json").read_text())
    assert recipe["ppo"]["lr"] < 2e-4 and recipe["prompt"]["format"] == "pgn"


def test_a_pretrained_model_in_the_built_in_models_format_does_not_get_its_learning_rates(tmp_path):
    model = models.save_model(tmp_path / "model", "bpe")
    (model / "llmenv.json").write_text(json.dumps({"format_version": 2, "game": "chess", "format": "pieces"}))
    llmenv.train(out=tmp_path / "run", settings=SMALL | {"model.name": model, "iterations": 0, "warmup.steps": 0})
    assert json.loads((tmp_path / "run" / "recipe.json").read_text())["warmup"]["lr"] < 2e-3


def test_minutes_bound_the_warm_up_too(tmp_path):
    result = train(tmp_path, settings={"iterations": None, "minutes": 0.02, "warmup.steps": 10**6})
    *earlier, last = (line["seconds"] for line in lines(result, "warmup"))
    assert max(earlier, default=0) <= 0.72 <= last
    assert all(line["seconds"] < 1.201 for line in lines(result)[:-1])


def test_ppo_learns_what_a_users_function_rewards(tmp_path):
    seen = []

    def knights(turn):
        seen.append((turn.position, turn.move))
        return float(turn.move.startswith("N"))

    settings = {"iterations": 25, "ppo.envs": 32, "ppo.lr": 1e-2, "positions.plies": [0, 1], "warmup.steps": 0}
    settings |= {"reward.legal": 0, "reward.variety": 0, "reward.material": 0}
    rewards = [line["reward"] for line in lines(train(tmp_path, settings=settings, rewards={"knights": knights}))]
    assert rewards[0] < 0.5 and rewards[-1] > 0.9
    assert len(seen) == 25 * 32
    assert all(chess.Board(position).parse_san(move) for position, move in seen)


def test_lora_is_merged_into_a_plain_model_and_its_reference_is_the_original(tmp_path):
    source = models.save_model(tmp_path / "source", "bpe", "llama")
    settings = {"model.name": source, "model.lora": 2, "model.gradient_checkpointing": True, "ppo.kl": 0.1}
    settings |= {"prompt.format": "chat", "warmup.steps": 0, "ppo.lr": 0.05, "ppo.minibatches": 1}
    result = train(tmp_path / "run", settings=settings)
    divergences = [line["reference_kl"] for line in lines(result)]
    assert divergences[0] < 1e-8 < 1e-5 < divergences[-1]
    before, after = (load_file(each / "model.safetensors") for each in (source, result.folder / "model"))
    assert before.keys() == after.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {name for name in before if "_proj" in name}


@pytest.mark.parametrize(
    ("cpu", "expected"),
    [
        ({"cpu_name": "AMD EPYC", "avx512_bf16": True}, True),
        ({"cpu_name": "AMD EPYC", "avx512_bf16": False}, False),
        ({"cpu_name": "Intel Xeon", "avx512_bf16": True, "amx_bf16": True}, True),
        ({"cpu_name": "Intel Xeon", "avx512_bf16": True, "amx_bf16": False}, False),
    ],
)
def test_auto_precision_is_bf16_only_on_a_cpu_that_is_faster_in_it(cpu, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu)
    assert build(**{"model.width": 512, "model.expansion": 1}).learner.actor.bf16 is expected


def test_bf16_keeps_the_first_ratio_near_one(tmp_path):
    errors = [line["first_ratio_error"] for line in lines(train(tmp_path, settings={"precision": "bf16"}))]
    assert max(errors) < 0.02


def test_in_bf16_advantages_are_weighted_by_the_capped_ratio_of_update_to_sampler():
    trainer = build(precision="bf16")
    trajectory = collect(trainer)
    trajectory.log_prob = trajectory.log_prob + torch.tensor([0.5, -2.0] * 4)[:, None]
    before, valid = trajectory.advantage.clone(), trajectory.valid
    assert trainer.ppo.update(trajectory, 0.0, 0)["sampler_error_max"] == pytest.approx(math.e**2 - 1, rel=0.05)
    expected = before * torch.tensor([math.e**-0.5, 2.0] * 4)[:, None]
    torch.testing.assert_close(trajectory.advantage[valid], expected[valid], rtol=0.05, atol=0)


@pytest.mark.parametrize("format", ["pgn", "squares"])
def test_warm_up_on_a_file_drops_repeats_and_holds_out_whole_games(tmp_path, capsys, format):
    games = [chess.Board().variation_san(models.random_game(seed, 8).move_stack) for seed in range(60)]
    (tmp_path / "games.pgn").write_text("".join(f'[Event "?"]\n\n{game} *\n\n' for game in games + games[:7]))
    settings = {"warmup.file": tmp_path / "games.pgn", "warmup.steps": 30, "model.format": format, "iterations": 0}
    scores = train(tmp_path / "run", settings=settings).scores
    assert "7 repeats dropped" in capsys.readouterr().err
    assert scores["warmup"]["held_out_loss"] < scores["before"]["held_out_loss"] - 1


def test_puzzles_pay_for_their_own_move(tmp_path):
    settings = {"positions.file": tmp_path / "one.epd", "reward.puzzle": 1, "reward.legal": 0, "ppo.envs": 64}
    (tmp_path / "one.epd").write_text("7k/7p/8/8/8/8/8/K7 w - - bm Kb2;\n")
    settings |= {"iterations": 15, "ppo.lr": 2e-2, "reward.variety": 0, "warmup.steps": 0}
    rewards = [line["reward"] for line in lines(train(tmp_path / "run", settings=settings))]
    assert rewards[0] < 0.6 and rewards[-1] > 0.9


def turn(fen, san):
    board = chess.Board(fen)
    move = board.push_san(san)
    return PlayedMove(fen, san, board.fen(), (), Record(fen, (move.uci(),)), board.is_checkmate())


@pytest.mark.skipif(not shutil.which("stockfish", path="/usr/games:/usr/bin"), reason="needs Stockfish")
def test_the_engine_reward_is_the_change_in_the_movers_chances():
    fen = "6k1/5ppp/8/8/8/8/r4PPP/3R2K1 w - - 0 1"
    judge = EngineReward(Chess(), "uci:stockfish,depth=4", 2)
    turns = [turn(fen, "Rd8#"), turn(fen, "Ra1")]
    mate, blunder = judge(turns)
    assert math.isclose(mate, 0, abs_tol=0.01) and blunder < -0.9
    for engine in judge.engines:
        engine.close()
    assert judge(turns) == [mate, blunder]  # From the cache.
    judge.close()


def test_a_collapse_onto_few_moves_is_noticed():
    assert has_collapsed({"legal_moves": 100, "move_entropy": math.log2(7), "choices": 28})
    assert not has_collapsed({"legal_moves": 100, "move_entropy": math.log2(22), "choices": 28})


def test_named_rewards_see_whole_turns_and_are_logged_apart(tmp_path):
    def checked(turn):
        board = chess.Board()
        for move in turn.history:
            board.push_san(move)
        assert board.fen() == turn.position
        assert board.san_and_push(board.parse_san(turn.move)) == turn.move
        assert board.fen() == turn.next_position
        return 0.25

    for line in lines(train(tmp_path, settings=WINDOWS, rewards={"quarter": checked, "function": lambda _: 2})):
        assert (line["reward/quarter"], line["reward/function"]) == (0.25, 2)
        parts = [value for name, value in line.items() if name.startswith("reward/") and name != "reward/variety"]
        assert sum(parts) == pytest.approx(line["reward"], abs=1e-5)
    with pytest.raises(llmenv.InputError, match="with rewards given in Python"):
        llmenv.train(resume=tmp_path)


def test_a_callable_opponent_and_transforms_shape_the_episodes(tmp_path):
    def resigns(games, mask):
        return torch.zeros_like(games.played)

    settings = {f"reward.{name}": 0 for name in ("legal", "material", "shaping", "search")} | {"reward.result": 1}
    tripled = [RewardScaling(0, 3, in_keys=["reward"])]
    result = train(tmp_path, settings=settings | {"env.color": "mover"}, opponent=resigns, transforms=tripled)
    for line in lines(result):
        found = [line[key] for key in ("wins", "draws", "losses", "episode_length", "episode_return")]
        assert found == [1, 0, 0, 1, 3]
        assert all(line[key] > 0 for key in ("entropy", "value_loss")) and math.isfinite(line["policy_loss"])


def test_the_last_evaluation_is_written_once_and_needs_no_games(tmp_path):
    result = train(tmp_path, settings={"evaluation.every": 3, "evaluation.best": "material_lead"})
    assert [line["stage"] for line in lines(result, "evaluation")] == ["before", "warmup", "ppo"]
    assert (tmp_path / "best" / "model.safetensors").exists()


def test_variety_is_shown_only_with_several_samples(tmp_path):
    result = train(tmp_path, settings={"evaluation.samples": 1, "iterations": 0})
    assert "Distinct legal" not in result.table().html() + repr(result.measures())
    assert "Distinct moves in all" in result.table().html()


def test_compare_sets_a_run_beside_an_evaluation(tmp_path):
    result = train(tmp_path, settings={"evaluation.games": 2, "evaluation.moves": 2})
    headings, rows = compare(result, random=llmenv.evaluate("random", limit=4)).table()
    assert headings == [str(tmp_path), "random", "Difference"]
    legal = [row.statistic.value for row in dict(rows)["Legal at first try"]]
    assert legal == pytest.approx([result.scores["ppo"]["legal_rate"], 1, 1 - result.scores["ppo"]["legal_rate"]])


@pytest.mark.parametrize(("operation", "solved"), [("am Ra8", 0), ("bm Ra7", 1)])
def test_training_and_evaluation_judge_a_mate_in_a_puzzle_alike(tmp_path, operation, solved):
    fen = "6k1/5ppp/8/8/8/8/8/R3K3 w - -"
    (tmp_path / "one.epd").write_text(f"{fen} {operation};\n")
    reward = PuzzleReward(Chess(), tmp_path / "one.epd", Skips())
    assert reward([turn(reward.starts.origins[0], "Ra8#")]) == [solved]
    assert llmenv.evaluate("search", samples=0, puzzles=tmp_path / "one.epd").puzzles.solved == solved


def test_a_run_that_falls_far_short_of_its_recipes_pace_says_so(tmp_path, capsys):
    train(tmp_path, settings={"iterations": None, "minutes": 0.01, "warmup.pace": 1e9, "ppo.pace": 0})
    (warning,) = (line for line in capsys.readouterr().err.splitlines() if "recipe expects" in line)
    assert "The warm-up took" in warning


@pytest.mark.parametrize("format", ["pieces", "pgn"])
def test_the_model_card_has_the_measures_and_a_snippet_that_plays_a_legal_move(format, tmp_path, monkeypatch):
    (positions := tmp_path / "starts.pgn").write_text("1. e4 *")
    settings = {"model.format": format, "positions.file": positions, "warmup.steps": 80, "iterations": 0}
    result = train(tmp_path / "run", settings=settings | {"warmup.teacher": "search", "warmup.temperature": 0.01})
    monkeypatch.chdir(tmp_path / "run/model")
    card, names = ModelCard.load("README.md"), {}
    assert card.data.tags == ["llmenv", "chess"] and str(tmp_path) not in card.text
    assert f"{result.scores['warmup']['legal_rate']:.1%}" in card.text
    assert tomllib.loads(card.text.split("````")[1].removeprefix("toml"))["warmup"]["steps"] == 80
    exec(card.text.split("```python")[1].split("```")[0], names)
    assert chess.Board().parse_san(names["move"].rpartition(":")[2].removeprefix("P"))


def test_the_card_of_a_run_on_endings_asks_in_one(tmp_path):
    settings = {"model.format": "pieces", "evaluation.endgames": True, "evaluation.puzzles": "endgames"}
    result = train(tmp_path, settings=settings | {"iterations": 1})
    board, card = chess.Board(result.position), (tmp_path / "model/README.md").read_text()
    assert board.turn == chess.WHITE and len(board.piece_map()) <= 4
    assert f"`{result.position}`" in card and f"k{chess.square_name(board.king(chess.BLACK))}" in card


def test_a_line_of_progress_counts_its_own_step(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("llmenv.training.reporting.monitor._PAUSE", 0)
    train(tmp_path, settings={"iterations": 2, "warmup.steps": 1})
    err = capsys.readouterr().err
    assert all(place in err for place in ("warmup 1 (100%)", "ppo 1 (50%)", "ppo 2 (100%)"))


def test_an_iteration_in_which_no_attempt_ends_reports_no_rates(tmp_path, monkeypatch, capsys):
    """A reply takes three tokens, and an iteration one."""
    monkeypatch.setattr("llmenv.training.reporting.monitor._PAUSE", 0)
    found = lines(train(tmp_path, settings=WINDOWS | {"ppo.steps": 1, "iterations": 4, "logger": "csv"}))
    assert [line.get("legal_rate") for line in found] == [None, None, 1, None]
    assert not [name for name in found[0] if name.startswith(("reward", "variety"))]
    assert capsys.readouterr().err.count("no attempt ended") == 3 and (tmp_path / "curves.png").exists()


@pytest.mark.parametrize("name", ["reply", "tokens"])
def test_a_reward_that_reads_the_reply_is_pointed_to_every_reply(name, tmp_path):
    with pytest.raises(AttributeError, match=r"under llmenv\.every_reply"):
        train(tmp_path, rewards={"mine": lambda turn: getattr(turn, name)})
