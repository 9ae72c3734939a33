from contextlib import ExitStack

import pytest
import torch
from tensordict import TensorDict

from llmenv.training import advantages
from llmenv.training.cluster import Cluster
from llmenv.training.parts import Parts
from llmenv.training.recipe import load_recipe
from llmenv.training.settings import PPO
from tests.support import models
from tests.support.oracle import contexts_of, plain_log_probs
from tests.support.runs import SMALL, WINDOWS


def build(**changes):
    return Parts(load_recipe("quickstart", SMALL | changes), Cluster("cpu"), None, None, ExitStack())


def score(parts, batch, **options):
    steps = batch.steps
    return steps.score(parts.model, parts.update.sampling, range(len(steps.forest.trees)), **options)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen3"])
@pytest.mark.parametrize(("legal_only", "on_illegal"), [(True, "retry"), (False, "retry"), (False, "random")])
def test_the_first_ratio_is_one_in_every_iteration(tmp_path, architecture, legal_only, on_illegal):
    changes = {"model.name": models.save_model(tmp_path, "bpe", architecture), "prompt.format": "pgn"}
    changes |= {"env.legal_only": legal_only, "env.on_illegal": on_illegal, "ppo.temperature": 0.8}
    parts = build(**WINDOWS | changes | {"ppo.envs": 4})
    observations, flags = [], set()
    parts.policy.register_forward_hook(lambda _, __, td: observations.append(td.copy()))
    for number in range(5):
        batch = parts.rollouts.window(7, budget=512)
        contexts = [row[-7:] for row in contexts_of(torch.stack(observations, 1))]
        expected = plain_log_probs(parts.model.lm, parts.env, batch.data, 0.8, legal_only, contexts)
        scored = score(parts, batch)
        assert len(scored.index) == batch.data.numel()
        for old in (batch.data["action_log_prob"], expected):
            assert ((scored.log_prob - old.flatten()[scored.index]).exp() - 1).abs().max() < 1e-4
        advantages.estimate(batch.data, parts.settings.ppo)
        metrics = parts.update(batch, lr=1e-2, seed=number)
        assert metrics["first_ratio_error"] < 1e-4 and metrics["grad_norm"] > 0
        flags |= {key for key in ("done", "illegal", "moved") if batch.data["next", key].any()}
    assert flags >= {"done", "moved" if legal_only else "illegal"}


def test_a_truncated_game_is_bootstrapped_from_its_last_observation():
    parts = build(**WINDOWS | {"env.max_moves": 1})
    torch.nn.init.normal_(parts.model.value_head.weight)
    data = parts.rollouts.window(3, budget=512).data
    assert data["next", "done"][:, 2].all()
    hidden = parts.model.lm.transformer(data["next", "tokens"][:, 2].long()).last_hidden_state[:, -1]
    torch.testing.assert_close(data["next", "state_value"][:, 2, 0], parts.model.value(hidden), atol=1e-4, rtol=1e-4)


def steps(reward, moved, value=None, done=None):
    def column(values, dtype=torch.float32):
        return torch.tensor(values, dtype=dtype)[..., None]

    value = torch.zeros(len(reward), len(reward[0]) + 1, 1) if value is None else column(value)
    done = torch.zeros_like(column(moved, torch.bool)) if done is None else column(done, torch.bool)
    after = {"reward": column(reward), "moved": column(moved, torch.bool), "done": done, "terminated": done}
    return TensorDict({"state_value": value[:, :-1], "next": after | {"state_value": value[:, 1:]}}, done.shape[:2])


def test_gamma_and_lambda_apply_once_a_move():
    data = steps([[0, 1, 0, 0, 2]], moved=[[0, 1, 0, 0, 1]], value=[[0, 0, 4, 4, 4, 8]])
    advantages.estimate(data, PPO(baseline="value", gamma=0.5, lam=0.5))
    # The second move's error is 2 + 8/2 − 4 = 2. The first's is 1 + 4/2 − 0 = 3, plus a quarter of the second's.
    assert data["advantage"].flatten().tolist() == [3.5, 3.5, 2, 2, 2]


def test_a_group_is_its_own_baseline():
    data = steps([[0, 1], [-1, 0], [0, 5], [0, 5]], moved=[[0, 1]] * 4, done=[[0, 1], [1, 1], [0, 1], [0, 1]])
    advantages.estimate(data, PPO(group=2))
    assert data["advantage"][:, 0, 0].tolist() == [1, -1, 0, 0]


def test_the_rows_of_a_group_share_one_tree():
    parts = build(**{"positions.plies": [4, 6]})
    parts.env.games.seed([0] * 4 + [1] * 4)
    parts.rollouts.restart()
    assert len(parts.rollouts.episodes().steps.forest.trees) == 2


def test_the_variety_bonus_pays_legal_moves_for_their_own_tokens():
    parts = build()
    data = parts.rollouts.episodes().data
    before = data["next", "reward"].clone()
    advantages.add_variety_bonus(data, 0.3)
    surprise = -data["action_log_prob"][:, :2].sum(1)
    torch.testing.assert_close((data["next", "reward"] - before).sum((1, 2)), 0.3 * surprise.clamp(max=5))


def test_the_legality_loss_counts_every_token_that_ends_a_move(tmp_path):
    parts = build(**{"model.name": models.save_model(tmp_path, "bpe"), "prompt.format": "pgn", "ppo.legality": 1.0})
    observations = []
    parts.policy.register_forward_hook(lambda _, __, td: observations.append(td.copy()))
    batch = parts.rollouts.episodes()
    scored, tokenizer = score(parts, batch, legality=True), parts.tokenizer
    found = dict(zip(scored.index.tolist(), scored.log_legal.exp().tolist(), strict=True))
    spaces = {token for token in range(len(tokenizer)) if tokenizer.decode([token])[0].isspace()}
    for step, context in enumerate(contexts_of(torch.stack(observations, 1))[0]):
        if batch.data["valid"][0, step]:
            allowed = set(parts.env.move_tokens[batch.data["mask"][0, step]].tolist())
            allowed |= spaces if tokenizer.eos_token_id in allowed else set()
            mass = parts.model.lm(torch.tensor([context])).logits[0, -1].softmax(0)[list(allowed)].sum()
            assert found[step] == pytest.approx(mass.item(), rel=1e-3)


def gradient(parts, batch):
    data = batch.data.select("action", "action_log_prob", "advantage", "value_target").flatten()
    trees = range(len(batch.steps.forest.trees))
    parts.learner.accumulate(batch.steps, parts.update.sampling, trees, lambda scored: parts.update.loss(scored, data))
    return torch.cat([weight.grad.flatten() for weight in parts.model.parameters()])


@pytest.mark.parametrize("changes", [{"optimizer.tokens_per_pass": 70}, {"model.gradient_checkpointing": True}])
def test_saving_memory_does_not_change_the_gradient(changes):
    plain = build(**WINDOWS)
    batch = plain.rollouts.window(6, budget=512)
    advantages.estimate(batch.data, plain.settings.ppo)
    expected = gradient(plain, batch)
    assert expected.norm() > 0.01
    torch.testing.assert_close(gradient(build(**WINDOWS | changes), batch), expected, atol=1e-5, rtol=1e-4)


def test_the_update_stops_early_when_the_policy_has_moved_too_far():
    def updates(target_kl):
        parts = build(**WINDOWS | {"ppo.epochs": 4, "ppo.minibatches": 1, "ppo.target_kl": target_kl})
        batch = parts.rollouts.window(6, budget=512)
        advantages.estimate(batch.data, parts.settings.ppo)
        return parts.update(batch, lr=0.05, seed=0)["updates"]

    assert (updates(0), updates(1e-6)) == (4, 1)
