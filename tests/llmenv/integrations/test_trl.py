import json
from pathlib import Path

import chess
import pytest
import torch

from llmenv import InputError, Template, every_reply
from llmenv.cli import main
from llmenv.games import Starts
from llmenv.games.chess import Chess
from llmenv.games.held_out import held_out_starts, is_held_out
from llmenv.integrations.trl import dataset, game_reward, reward_functions, rollout_func
from tests.support import chats, models

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

ON_A_CPU = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": "none"}
ON_A_CPU |= {"save_strategy": "no", "logging_steps": 1, "disable_tqdm": True, "per_device_train_batch_size": 16}
MATE = "6k1/5ppp/8/8/8/8/8/R3K3 w - - 0 1"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


def small(kind="bpe"):
    tokenizer = chats.deepcopy(chats.tokenizer(kind=kind))
    tokenizer.pad_token = tokenizer.eos_token
    return models.model(tokenizer, "llama"), tokenizer


def by_name(functions, completions, **columns):
    return {function.__name__: function(completions, **columns) for function in functions}


@pytest.mark.parametrize("wrap", [" {} Kh8", "<answer>{}</answer>", None])
def test_each_term_is_a_function_for_plain_and_conversational_completions(wrap):
    def reply(move):
        return (
            wrap.format(move)
            if wrap
            else [{"role": "assistant", "content": f"<think>x</think><answer>{move}</answer>"}]
        )

    functions = reward_functions(rewards={"rook": lambda turn: 2.0 * turn.move.startswith("R")})
    found = by_name(functions, list(map(reply, ["Ra8#", "Kd1", "Rb8"])), fen=[MATE] * 3, prompts=[""] * 3)
    assert found == {"legal": [1, 1, 0], "result": [1, 0, 0], "rook": [2, 0, 0], "penalty": [0, 0, -1]}


def test_the_data_set_holds_its_positions_and_its_own_format():
    data = dataset(size=40, format=Template("{position}", "I choose {move}!"), plies=(1, 6)).to_dict()
    assert data["prompt"] == [f"{fen}I choose" for fen in data["fen"]]
    assert not is_held_out(Starts.of(Chess(), data["fen"])).any()
    replies = [f" {(board := chess.Board(fen)).san(next(iter(board.legal_moves)))}!" for fen in data["fen"]]
    found = by_name(reward_functions(rewards={"plies": lambda turn: len(turn.history)}), replies, **data)
    assert found["legal"] == [1] * 40 and found["plies"] == [chess.Board(fen).ply() for fen in data["fen"]]


def test_grpo_raises_the_legal_rate():
    lm, tokenizer = small()
    with torch.no_grad():  # A start from which legal moves can be found at all.
        lm.lm_head.weight.zero_()
        lm.lm_head.bias = torch.nn.Parameter(torch.full((len(tokenizer),), -20.0))
        lm.lm_head.bias[tokenizer.convert_tokens_to_ids(list("aeh456"))] = 0
    options = {"max_steps": 12, "learning_rate": 0.03, "num_generations": 16, "max_completion_length": 2}
    trainer = trl.GRPOTrainer(
        lm,
        reward_functions(),
        trl.GRPOConfig("out", **ON_A_CPU | options | {"per_device_train_batch_size": 32}),
        dataset(size=8, plies=(0, 0)),
        processing_class=tokenizer,
    )
    trainer.train()
    rates = [line["rewards/legal/mean"] for line in trainer.state.log_history[:-1]]
    assert rates[0] < 0.3 and max(rates[-3:]) > 0.7


def test_a_step_through_rollout_func_scores_only_what_the_model_sampled():
    lm, tokenizer = small()
    with torch.no_grad():
        lm.lm_head.bias = torch.nn.Parameter(torch.full((len(tokenizer),), -30.0))
        lm.lm_head.bias[tokenizer.convert_tokens_to_ids(["Ġ", *"1234", "</s>"])] = 0
    data = dataset(size=4, game="connect4", format="transcript", plies=(0, 3))
    turns = []
    rewards = {"mine": every_reply(lambda turn: turns.append(turn) or 0)}
    play, seen = rollout_func(data, game="connect4", legal=1.0, length=0.01, rewards=rewards), []
    trainer = trl.GRPOTrainer(
        lm,
        game_reward,
        trl.GRPOConfig("out", **ON_A_CPU, max_steps=1, num_generations=8, learning_rate=0.0),
        data,
        processing_class=tokenizer,
        rollout_func=lambda prompts, trainer: seen.append(play(prompts, trainer)) or dict(seen[-1]),
    )
    trainer.train()
    (games,) = seen
    assert sum(turn.move is None for turn in turns) > 0 and len(turns) > 16
    assert any(0 in mask for mask in games["env_mask"]) and len(set(games["game_reward"])) > 1
    assert trainer.state.log_history[0]["reward"] == pytest.approx(sum(games["game_reward"]) / 16)
    for prompt, ids, log_probs, mask in zip(*list(games.values())[:4], strict=True):
        plain = lm(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(1)[range(len(ids)), ids]
        torch.testing.assert_close(plain * torch.tensor(mask), torch.tensor(log_probs), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("format", "name"), [("pgn", "a.jsonl"), ("dialogue", "a.parquet")])
def test_a_teachers_moves_load_in_datasets_and_train_with_sft(format, name):
    assert main(["dataset", "search", "--out", name, "--format", format, "--limit", "70"]) == 0
    data = datasets.load_dataset(
        "json" if format == "pgn" else "parquet", data_files=name, split="train", cache_dir="."
    )
    assert len({chess.Board(fen).epd() for fen in data["fen"]}) == len(data) == 70
    assert not is_held_out(Starts.of(Chess(), list(data["fen"]))).any()
    assert reward_functions()[0](list(data["completion"]), fen=list(data["fen"])) == [1] * 70
    lm, tokenizer = small()
    trainer = trl.SFTTrainer(
        lm, trl.SFTConfig("out", **ON_A_CPU, max_steps=1), train_dataset=data, processing_class=tokenizer
    )
    assert 1 < trainer.train().training_loss < 20


def test_a_files_games_and_puzzles_become_rows_without_repeats():
    Path("a.pgn").write_text("1. e4 e5 2. Qh5 Nc6 3. Bc4 Nf6 4. Qxf7# 1-0\n\n1. e4 e5 2. Nf3 *")
    Path("a.epd").write_text("6k1/5ppp/8/8/8/8/8/R3K3 w - - bm Ra8;")
    board, expected = chess.Board(), []
    for move in ["e4", "e5", "Qh5", "Nc6", "Bc4", "Nf6", "Qxf7#"]:
        expected += [(board.fen(), f" {move}")] * (not is_held_out(Starts.of(Chess(), [board.fen()])))
        board.push_san(move)
    for source, rows in (("a.pgn", expected), ("a.epd", [(MATE, " Ra8#")])):
        assert main(["dataset", source, "--out", "a.jsonl"]) == 0
        found = map(json.loads, Path("a.jsonl").read_text().splitlines())
        assert [(row["fen"], row["completion"]) for row in found] == rows
    assert main(["dataset", "random", "--out", "a.csv"]) == 2


def test_rewards_without_positions_are_refused():
    with pytest.raises(InputError, match="column 'fen'"):
        reward_functions()[0](["e4"])


def game_trainer(max_moves=21, **settings):
    """A trainer for Connect Four whose model mostly plays legal moves, its rollout, and a batch of prompts."""
    lm, tokenizer = small()
    with torch.no_grad():
        lm.lm_head.bias = torch.nn.Parameter(torch.full((len(tokenizer),), -30.0))
        lm.lm_head.bias[tokenizer.convert_tokens_to_ids(["Ġ", *"1234", "</s>"])] = 0
    data = dataset(size=4, game="connect4", format="transcript", plies=(0, 3))
    play = rollout_func(data, game="connect4", legal=1.0, max_moves=max_moves)
    config = trl.GRPOConfig("out", **ON_A_CPU | {"max_steps": 1, "num_generations": 8} | settings)
    trainer = trl.GRPOTrainer(lm, game_reward, config, data, processing_class=tokenizer, rollout_func=play)
    return trainer, lambda: play(list(data["prompt"]) * 16, trainer)


def test_finished_games_are_not_masked_as_clipped():
    trainer, _ = game_trainer(max_moves=1, mask_truncated_completions=True, per_device_train_batch_size=32)
    trainer.train()
    log = trainer.state.log_history[0]
    assert log["completions/clipped_ratio"] == 0 and log["grad_norm"] > 0


def test_max_completion_length_clips_only_the_games_that_outgrow_it():
    trainer, play = game_trainer(max_completion_length=None)
    eos, whole = trainer.processing_class.eos_token_id, play()
    assert all(ids[-1] == eos for ids in whole["completion_ids"])
    assert any(mask[-1] == 0 for mask in whole["env_mask"])
    cut = game_trainer(max_completion_length=3)[1]()["completion_ids"]
    assert {ids[-1] == eos for ids in cut} == {True, False}
    for long, short in zip(whole["completion_ids"], cut, strict=True):
        assert short == long if len(long) <= 4 else short[:3] == long[:3] and short[3:] in ([], [eos])


@pytest.mark.parametrize(
    "setting",
    [{"top_k": 5}, {"top_p": 0.9}, {"min_p": 0.1}, {"repetition_penalty": 1.2}, {"generation_kwargs": {"top_k": 2}}],
    ids=min,
)
def test_sampling_settings_that_cannot_be_followed_are_refused(setting):
    with pytest.raises(InputError, match=f"remove {min(setting)}="):
        game_trainer(**setting)[1]()


def test_the_precision_is_the_accelerators_and_sharded_weights_are_refused(monkeypatch):
    trainer, play = game_trainer()
    dtypes = []
    trainer.model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: dtypes.append(out.dtype))
    monkeypatch.setattr(trainer.accelerator, "autocast", lambda: torch.autocast("cpu", torch.bfloat16))
    play()
    assert dtypes[-1] == torch.bfloat16
    monkeypatch.setattr(trainer.accelerator, "autocast", lambda: torch.autocast("cpu", torch.float16))
    with pytest.raises(InputError, match="train in bf16 or fp32"):
        play()
    trainer.is_fsdp_enabled = True
    with pytest.raises(InputError, match="whole weights"):
        play()


def test_a_files_held_out_positions_stay_out_whatever_their_move_number():
    fens = [f"{chess.Board(fen).epd()} 0 1" for fen in held_out_starts(Chess(), (2, 2), 8).state.fens()]
    Path("a.fen").write_text("\n".join([*fens, chess.STARTING_FEN]))
    assert set(dataset(size=16, positions="a.fen")["fen"]) == {chess.STARTING_FEN}
    Path("a.fen").write_text("\n".join(fens))
    with pytest.raises(InputError, match="held out"):
        dataset(positions="a.fen")
