import pytest
from tensordict import TensorDict

import llmenv
from llmenv.policies import RandomLegal
from tests.support import envs


def test_an_env_goes_on_from_its_state_dict():
    first, second = (envs.make(num_envs=4, random_plies=(0, 5), max_moves=3, seed=seed) for seed in (0, 1))
    td = first.step_mdp(envs.rollout(first, 7, RandomLegal(first))[:, -1])
    state = first.state_dict()
    assert state.keys() == {"starts", "games", "score", "move_limit", "append", "prompt"}
    second.load_state_dict(state)
    rest = [
        env.rollout(30, RandomLegal(env), break_when_any_done=False, auto_reset=False, tensordict=td.clone())
        for env in (first, second)
    ]
    assert (rest[0] == rest[1]).all() and rest[0]["next", "done"].any()


def test_a_reset_refuses_a_position_that_it_would_pass_over():
    with pytest.raises(llmenv.InputError, match="cannot start from 'fen'"):
        envs.make().reset(TensorDict({"fen": "4k3/8/8/8/8/8/8/4K2R b K - 3 9"}, [1]))


def test_a_state_without_the_replies_in_progress_is_refused_before_anything_changes():
    env = envs.make()
    env.reset()
    state = env.state_dict()
    state["append"] = {"reader": {}, **state["append"]["attempts"]}  # As the first releases had it.
    with pytest.raises(llmenv.InputError, match="from an earlier release"):
        env.load_state_dict(state)
