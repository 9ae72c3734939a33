"""The env in which one step is one move."""

import pytest
import torch
from tensordict import TensorDict
from torchrl.envs import ConditionalSkip, TransformedEnv
from torchrl.envs.utils import check_env_specs

from llmenv.games import GameEnv, Games, Starts
from llmenv.games.chess import Chess
from tests.support.games import Nim

compacts = pytest.mark.parametrize("compact", [True, False])


def nim(*positions, **options):
    env = GameEnv(Games(Nim(), len(positions), Starts.of(Nim(), positions), in_order=True, **options))
    env.reset()
    return env


def step(env, moves, **more):
    return env.step(TensorDict({"move": moves, **more}, env.batch_size))["next"]


def column(td, name):
    return td[name].flatten().tolist()


def positions(env):
    return env.games.game.describe(env.games.state)


@pytest.mark.parametrize("game", [Chess(), Nim()], ids=["chess", "nim"])
def test_the_specs_hold(game):
    check_env_specs(GameEnv(Games(game, 3)))


@compacts
def test_only_a_legal_move_advances_its_row(compact):
    env = nim("9/0", "2/0", "9/0", "9/0", compact=compact)
    assert column(step(env, [3, 3, 0, 77]), "moved") == [True, False, False, False]
    assert positions(env) == ["6/1", "2/0", "9/0", "9/0"]


@compacts
def test_the_result_goes_once_to_the_side_that_moved(compact):
    env = nim("1/0", "2/0", compact=compact)
    steps = [step(env, [1, 1]) for _ in range(3)]
    assert [column(td, "reward") for td in steps] == [[1, 0], [0, 1], [0, 0]]
    assert [column(td, "terminated") for td in steps] == [[True, False], [True, True], [True, True]]


@compacts
def test_the_step_mask_leaves_rows_out_even_all_of_them(compact):
    env = nim("1/0", "9/0", "9/0", compact=compact)
    td = step(env, [1, 1, 1], _step=[True, True, False])
    assert (column(td, "moved"), column(td, "reward")) == ([True, True, False], [1, 0, 0])
    td = step(env, [1, 1, 1], **td, _step=[False] * 3)
    assert (column(td, "moved"), column(td, "reward")) == ([False] * 3, [0] * 3)
    assert (column(td, "done"), positions(env)) == ([True, False, False], ["0/1", "8/1", "9/0"])


def test_stock_conditional_skip_gives_the_same_games_later():
    plain, halting = (GameEnv(Games(Chess(), 4, seed=3, capacity=12)) for _ in range(2))
    generator = torch.Generator().manual_seed(0)
    skipping = TransformedEnv(halting, ConditionalSkip(lambda td: torch.rand(4, generator=generator) < 0.7))
    steps = []
    for env, games in [(plain, plain.games), (skipping, halting.games)]:
        td = env.reset()
        steps.append(0)
        while games.live.any():
            td = env.step(td.set("move", games.random_moves(games.live)))["next"]
            steps[-1] += 1
    assert halting.games.records() == plain.games.records()
    assert steps[0] == 12 and steps[1] > 30


@compacts
def test_a_reset_takes_some_rows_only(compact):
    env = nim("9/0", "7/0", compact=compact)
    td = env.reset(step(env, [1, 1]).set("_reset", torch.tensor([[False], [True]])))
    assert (positions(env), column(td, "ply")) == (["8/1", "7/0"], [1, 0])


def test_a_game_that_fills_its_capacity_is_truncated():
    env = nim("9/0", "2/0", capacity=2)
    step(env, [1, 1])
    td = step(env, [1, 1])
    assert (column(td, "truncated"), column(td, "terminated")) == ([True, False], [False, True])
    assert column(step(env, [1, 1]), "moved") == [False, False]
