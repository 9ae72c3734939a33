"""The whole stack: rows, partial steps, and TorchRL's own tools."""

from copy import deepcopy
from functools import partial

import chess
import pytest
import torch
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import ConditionalSkip, ParallelEnv, SerialEnv
from torchrl.envs.utils import check_env_specs

import llmenv
from llmenv import Template
from llmenv.games import Starts
from llmenv.games.adapter import adapt
from llmenv.games.chess import Chess
from llmenv.policies import RandomLegal
from tests.support.envs import Sloppy, Table, flags, make, rollout
from tests.support.games import Nim, TicTacToe
from tests.support.models import tokenizer

OPENINGS = Starts.random(Chess(), (0, 60), count=32)
BUSY = {"color": "random", "legal_only": True, "material": 0.1, "max_moves": 3}
SETUPS = {
    "pgn": BUSY | {"positions": OPENINGS, "tokens": tokenizer("bpe"), "on_illegal": "random"},
    "squares": BUSY | {"positions": OPENINGS, "format": "squares", "opponent": "greedy"},
    "fen": {"positions": OPENINGS, "format": "fen", "opponent": None, "on_illegal": "forfeit", "history": True},
    "nim": BUSY | {"game": Nim(), "opponent": "greedy", "positions": ["13/0", "2/1", "7/4"]},
    "reasoning": BUSY | {"game": Nim(), "format": Template("{history}?", answer="<{move}>", reasoning=3)},
    "connect4": BUSY | {"game": "connect4", "opponent": "greedy", "max_moves": 21},
    "plain": BUSY | {"game": adapt(TicTacToe)},
}
setups = pytest.mark.parametrize("setup", SETUPS.values(), ids=list(SETUPS))


def assert_same(one, other):
    assert set(one.keys(True)) == set(other.keys(True))
    assert (one == other).all()


@setups
def test_a_rows_trajectory_is_the_same_alone_and_among_others(setup):
    def trajectory(seeds):
        env = make(num_envs=len(seeds), seed=seeds, **setup)
        return rollout(env, 50, Sloppy(env, seeds))

    together = trajectory([11, 5, 7, 3])
    assert_same(together[1:2], trajectory([5]))
    assert together[1]["next", "done"].any() and together[1]["next", "illegal"].any()


@pytest.mark.parametrize("name", sorted(SETUPS.keys() - {"plain"}))
def test_fixed_shapes_give_the_same_steps_as_compact_rows(name):
    compact, fixed = (make(num_envs=4, compact=choice, **SETUPS[name]) for choice in (True, False))
    assert (compact.games.compact, fixed.games.compact) == (True, False)
    assert_same(rollout(compact, 40), rollout(fixed, 40))


@pytest.mark.parametrize("compact", [True, False])
@pytest.mark.parametrize("name", ["pgn", "fen", "reasoning"])
def test_stepping_never_rewrites_earlier_steps_and_restart_is_a_partial_reset(name, compact):
    env, twin = (make(num_envs=3, compact=compact, **SETUPS[name]) for _ in range(2))
    td, policy, steps, copies = env.reset(), Sloppy(env), [], []
    for _ in range(30):
        steps.append(env.step(policy(td)))
        copies.append(steps[-1].clone())
        td = env.restart(steps[-1]["next"].exclude("reward", "score"))
    assert_same(torch.stack(steps, 1), torch.stack(copies, 1))
    assert_same(torch.stack(steps, 1), rollout(twin, 30))


@pytest.mark.parametrize("compact", [True, False])
def test_a_skipped_row_goes_on_later_as_if_it_had_never_waited(compact):
    steady, halting = (Table(make(num_envs=3, compact=compact, history=True, **SETUPS["pgn"])) for _ in range(2))
    policy, actions, outputs = Sloppy(steady.env), [], []
    for _ in range(25):
        actions.append(policy(steady.td.copy())["action"])
        outputs.append(steady.step(actions[-1]))
    clock, generator, waits = torch.zeros(3, dtype=torch.int64), torch.Generator().manual_seed(0), 0
    while (clock < 25).any():
        stepping, before = (torch.rand(3, generator=generator) < 0.5) & (clock < 25), halting.td
        action = torch.stack(actions).gather(0, clock.clamp(max=24)[None])[0]
        td = halting.see(halting.env.step(before.copy().update({"action": action, "_step": stepping}))["next"])
        for row in range(3):
            if stepping[row]:
                assert_same(td[row], outputs[clock[row]][row])
            else:
                assert flags(td[row:], "moved", "illegal", "reward", "score") == (False, False, 0, 0)
                kept = ("keep", "tokens", "count", "mask", "ply", "material", "san", "done")
                assert_same(td[row].select(*kept), before[row].select(*kept))
        clock, waits = clock + stepping, waits + (not stepping.any())
    assert halting.contexts == steady.contexts and waits > 0


def test_a_step_that_skips_every_row_repeats_no_flag_and_no_reward():
    table = Table(make(Nim(), num_envs=2, legal=1.0, history=True))
    before = table.say(" one")
    td = table.env.step(before.copy().update({"action": torch.zeros(2).long(), "_step": torch.zeros(2).bool()}))["next"]
    assert flags(before, "moved", "reward", "score") == (True, 1, 1)
    assert flags(td, "moved", "reward", "score") == (False, 0, 0)
    assert_same(td.exclude("moved", "reward", "score"), before.exclude("moved", "reward", "score"))


@pytest.mark.parametrize("name", ["pgn", "nim"])
def test_stock_conditional_skip_in_front_of_the_game_env_changes_nothing(name):
    plain, skipping = (make(num_envs=3, **SETUPS[name]) for _ in range(2))
    skipping.insert_transform(0, ConditionalSkip(lambda td: ~td["ready"]))
    steps = rollout(skipping, 60)
    assert_same(steps, rollout(plain, 60))
    assert skipping.pgns() == plain.pgns()
    assert {0, 1} <= set(steps["next", "moved"].sum(0).flatten().tolist())


def test_stock_conditional_skip_in_front_of_the_stack_holds_rows_back():
    env = make(Nim(), num_envs=2, positions=["99/0"]).append_transform(ConditionalSkip(lambda td: td["ply"] >= 4))
    steps = rollout(env, 40, RandomLegal(env))["next"]
    assert steps["moved"].sum(1).flatten().tolist() == [2, 2] and env.games.played.tolist() == [4, 4]


def test_a_partial_reset_leaves_the_other_rows_in_the_middle_of_their_move():
    table = Table(make(num_envs=2, history=True))
    table.say(" e4")
    table.type(" Nf")
    table.see(table.env.reset(table.td.copy().set("_reset", torch.tensor([[True], [False]]))))
    assert (table.text(0), table.td["san"][0]) == ("1.", "")
    assert table.text(1) == f"1. {table.td['san'][1]} 2. Nf"
    assert table.say("3")["moved"].flatten().tolist() == [False, True]


def test_history_is_the_san_of_python_chess():
    env = make(num_envs=4, history=True, positions=OPENINGS, color="random")
    td = rollout(env, 40)[:, -1]["next"]
    for text, record in zip(td["san"], env.games.records(), strict=True):
        board = chess.Board()
        assert text == " ".join(board.san_and_push(chess.Move.from_uci(move)) for move in record.moves)


@pytest.mark.parametrize("name", ["pgn", "fen", "reasoning"])
def test_a_restored_snapshot_goes_on_the_same_way(name):
    first, second = (make(num_envs=3, seed=seed, **SETUPS[name]) for seed in (0, 1))
    td = first.restart(rollout(first, 13)[:, -1]["next"].exclude("reward", "score"))
    second.reset()
    second.load_state_dict(deepcopy(first.state_dict()))
    rest = [
        e.rollout(25, Sloppy(e), auto_reset=False, tensordict=td.clone(), break_when_any_done=False)
        for e in (first, second)
    ]
    assert_same(*rest)


def test_the_seed_decides_the_games():
    env = make(num_envs=4, **SETUPS["pgn"])
    runs = []
    for seed in (1, 2, 1):
        env.set_seed(seed)
        runs.append(rollout(env, 15)["tokens"])
    assert torch.equal(runs[0], runs[2]) and not torch.equal(runs[0], runs[1])


def test_another_pool_of_starts_takes_over_at_the_next_reset():
    env = make(num_envs=2)
    env.reset()
    env.use_starts(OPENINGS)
    check_env_specs(env)
    env.reset()
    assert set(env.fens()) <= set(OPENINGS.game.describe(OPENINGS.state)) - {chess.STARTING_FEN}


@setups
def test_the_specs_hold(setup):
    check_env_specs(make(num_envs=3, **setup))


def test_a_collector_fills_a_replay_buffer_with_the_steps_of_a_rollout():
    from torchrl.collectors import Collector  # Importing it warns.

    env, twin = (make(num_envs=4, **SETUPS["pgn"]) for _ in range(2))
    collector = Collector(
        env, RandomLegal(env), frames_per_batch=60, total_frames=120, auto_register_policy_transforms=False
    )
    steps = torch.cat([batch.clone() for batch in collector], 1).exclude("collector")
    collector.shutdown()
    assert steps["next", "done"].any() and not steps["next", "illegal"].any()
    assert_same(steps, rollout(twin, 30, RandomLegal(twin)))
    buffer = ReplayBuffer(storage=LazyTensorStorage(120), batch_size=16)
    buffer.extend(steps.reshape(-1))
    sample, info = buffer.sample(return_info=True)
    assert_same(sample, steps.reshape(-1)[info["index"]])


def test_serial_and_parallel_envs_take_random_actions_alike():
    create = partial(llmenv.make, "chess", tokenizer(), num_envs=2, on_illegal="random", max_moves=2, legal_only=True)
    runs = []
    for env in (SerialEnv(2, create), ParallelEnv(2, create, mp_start_method="fork")):
        try:
            env.set_seed(0)
            torch.manual_seed(0)
            runs.append(env.rollout(30, break_when_any_done=False))
        finally:
            env.close()
    assert runs[0].shape == (2, 2, 30) and runs[0]["next", "done"].any()
    assert_same(*runs)
