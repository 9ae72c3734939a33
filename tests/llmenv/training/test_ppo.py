import math

import pytest
import torch
from tensordict import TensorDict
from torchrl.objectives import ClipPPOLoss

from llmenv.policies.lm.scoring import Scored
from llmenv.training.builder import Extensions, build_trainer
from llmenv.training.collection.trajectory import Trajectory
from llmenv.training.config.settings import PPOConfig
from llmenv.training.learning import advantages
from llmenv.training.learning.ppo import ppo_loss
from tests.support import models
from tests.support.oracle import contexts_of, plain_log_probs
from tests.support.runs import WINDOWS, accumulate, build, collect


def score(trainer, trajectory, **options):
    steps = trajectory.steps()
    return steps.score(trainer.ppo.sampling, [[tree] for tree in steps.trees], **options)


def watch(trainer):
    """A list that fills with the steps of each trajectory, as a second env gives them when it is stepped plainly."""
    collector, seen, observed = trainer.collector, [], []
    twin = build_trainer(trainer.config, trainer.world, Extensions(), trainer.cleanup)[0].collector.env
    reset, collect = collector.env.reset, collector.collect

    def reset_both():
        observed[:] = [reset()]
        twin.load_state_dict(collector.env.state_dict())
        return observed[0]

    def replay(seed):
        trajectory = collect(seed)
        for action, log_prob in zip(trajectory.action.T, trajectory.log_prob.T, strict=True):
            seen.append(observed[0].copy().update({"action": action, "action_log_prob": log_prob}))
            after = twin.step_mdp(twin.step(seen[-1].copy())).exclude("action_log_prob")
            observed[0] = twin.restart(after) if trainer.config.ppo.baseline == "value" else after
        return trajectory

    collector.env.reset, collector.collect = reset_both, replay
    return seen


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen3"])
@pytest.mark.parametrize(("legal_only", "on_illegal"), [(True, "retry"), (False, "retry"), (False, "random")])
def test_the_first_ratio_is_one_in_every_iteration(tmp_path, architecture, legal_only, on_illegal):
    changes = {"model.name": models.save_model(tmp_path, "bpe", architecture), "prompt.format": "pgn"}
    changes |= {"env.legal_only": legal_only, "env.on_illegal": on_illegal, "ppo.temperature": 0.8}
    trainer = build(**WINDOWS | changes | {"ppo.envs": 4, "ppo.steps": 7, "positions.refresh": 50})
    seen, flags = watch(trainer), set()
    for number in range(5):
        trajectory = collect(trainer, number)
        contexts = [row[-7:] for row in contexts_of(torch.stack(seen, 1))]
        lm, env = trainer.learner.actor.lm, trainer.collector.env
        expected = plain_log_probs(lm, env, torch.stack(seen[-7:], 1), 0.8, legal_only, contexts)
        scored = score(trainer, trajectory)
        assert len(scored.index) == trajectory.numel()
        for old in (trajectory.log_prob, expected):
            assert ((scored.log_prob - old.flatten()[scored.index]).exp() - 1).abs().max() < 1e-4
        metrics = trainer.ppo.update(trajectory, lr=1e-2, seed=number)
        assert metrics["first_ratio_error"] < 1e-4 and metrics["grad_norm"] > 0
        flags |= {key for key in ("done", "illegal", "moved") if getattr(trajectory, key).any()}
    assert flags >= {"done", "moved" if legal_only else "illegal"}


@pytest.mark.parametrize("format", ["pgn", "pieces"])
def test_forced_tokens_spare_passes_and_change_no_game(format, monkeypatch):
    def play():
        trainer = build(**{"model.format": format, "env.opponent": "random", "env.max_moves": 6, "ppo.group": 2})
        model, passes = trainer.learner.actor, []
        torch.nn.init.normal_(model.value_head.weight, generator=torch.Generator().manual_seed(0))
        with model.lm.base_model.register_forward_hook(lambda *_: passes.append(0)):
            trajectory = collect(trainer)
        assert accumulate(trainer, trajectory)["ratio_error"] < 1e-4
        fields = ("action", "log_prob", "value", "reward", "done", "advantage", "value_target", "move_nll")
        return {name: getattr(trajectory, name)[trajectory.valid] for name in fields}, len(passes)

    found, passes = play()
    monkeypatch.setattr("llmenv.policies.lm.sampler._FORCED_SHARE", 2)
    expected, every_step = play()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert passes < every_step


def test_a_truncated_game_is_bootstrapped_from_its_last_observation():
    trainer = build(**WINDOWS | {"env.max_moves": 1, "ppo.steps": 3})
    model, env = trainer.learner.actor, trainer.collector.env
    torch.nn.init.normal_(model.value_head.weight)
    outputs, step = [], env.advance
    env.advance = lambda td: outputs.append(step(td)) or outputs[-1]
    trajectory = trainer.collect(0)
    assert trajectory.done[:, 2].all()
    hidden = model.lm.transformer(outputs[-1]["tokens"].long()).last_hidden_state[:, -1]
    torch.testing.assert_close(trajectory.next_value[:, 2], model.value(hidden), atol=1e-4, rtol=1e-4)


def made_up(**fields):
    flags = ("moved", "done", "terminated")
    fields = {k: torch.as_tensor(v, dtype=torch.bool if k in flags else torch.float32) for k, v in fields.items()}
    shape = next(iter(fields.values())).shape
    return Trajectory(trie=None, place=None, action=None, **fields, batch_size=shape)


def test_gamma_and_lambda_apply_once_a_move():
    values, never = {"value": [[0, 0, 4, 4, 4]], "next_value": [[0, 4, 4, 4, 8]]}, [[0] * 5]
    trajectory = made_up(reward=[[0, 1, 0, 0, 2]], moved=[[0, 1, 0, 0, 1]], done=never, terminated=never, **values)
    advantages.estimate(trajectory, PPOConfig(baseline="value", gamma=0.5, lam=0.5))
    # The second move's error is 2 + 8/2 − 4 = 2. The first's is 1 + 4/2 − 0 = 3, plus a quarter of the second's.
    assert trajectory.advantage.tolist() == [[3.5, 3.5, 2, 2, 2]]
    assert trajectory.value_target.tolist() == [[3.5, 3.5, 6, 6, 6]]


def test_a_group_is_its_own_baseline():
    done = [[0, 1], [1, 1], [0, 1], [0, 1]]
    rewards = [[0, 1], [-1, 0], [0, 5], [0, 5]]
    trajectory = made_up(reward=rewards, moved=[[0, 1]] * 4, done=done, terminated=done, value=[[9, 9]] * 4)
    advantages.estimate(trajectory, PPOConfig(group=2))
    assert trajectory.advantage[:, 0].tolist() == [1, -1, 0, 0]


def test_clipping_stops_the_gradient_only_where_the_policy_has_moved_far_enough():
    ratios = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1])
    trajectory = made_up(advantage=[1, -1, 1, -1, 2], log_prob=[0] * 5, value_target=[0] * 5)
    log_prob, zeros = ratios.log().requires_grad_(), torch.zeros(5)
    parts = ppo_loss(PPOConfig(clip=0.2), trajectory, None, Scored(torch.arange(5), log_prob, None, None, zeros, zeros))
    parts["loss"].backward()
    assert parts["policy_loss"].item() == pytest.approx(-1.2 + 1.5 - 0.5 + 0.8 - 2.2)
    assert log_prob.grad.tolist() == pytest.approx([0, 1.5, -0.5, 0, -2.2])
    assert parts["clip_fraction"] == 4


def test_the_loss_is_that_of_torchrl_after_the_weights_have_moved():
    trainer = build(**WINDOWS | {"ppo.legality": 0, "ppo.entropy": 0.1, "ppo.value": 0.5})
    policy, seen = trainer.collector.policy, watch(trainer)
    trajectory = collect(trainer)
    trainer.ppo.update(trajectory, lr=0.05, seed=0)
    found = ppo_loss(trainer.config.ppo, trajectory, None, score(trainer, trajectory, entropy=True))
    assert found["clip_fraction"] > 0

    steps = torch.stack(seen, 1)
    contexts = [context + [0] * (80 - len(context)) for row in contexts_of(steps) for context in row]
    targets = {"advantage": trajectory.advantage[..., None], "value_target": trajectory.value_target[..., None]}
    steps.update(TensorDict(targets | {"context": torch.tensor(contexts).view(*steps.shape, -1)}, steps.shape))
    options = {"entropy_coeff": 0.1, "critic_coeff": 0.5, "reduction": "sum"}
    theirs = ClipPPOLoss(policy.get_policy_operator(), policy.get_value_operator(), **options)(steps)
    expected = sum(theirs[f"loss_{name}"] for name in ("objective", "critic", "entropy"))
    assert found["loss"].item() == pytest.approx(expected.item(), rel=1e-3)


def test_a_value_baseline_learns_a_first_move_that_pays_only_after_the_second():
    """With λ = 0, only the value head can carry the reward back."""

    def after_a_knight(turn):
        return float(len(turn.history) == 2 and turn.history[0].startswith("Nf"))

    changes = {"model.format": "pieces", "positions.plies": [0, 0], "env.color": "white", "env.max_moves": 2}
    changes |= {f"reward.{name}": 0 for name in ("legal", "material", "variety")}
    changes |= {"ppo.envs": 32, "ppo.steps": 12, "ppo.gamma": 0.5, "ppo.lam": 0, "optimizer.name": "adamw"}
    changes |= {"ppo.entropy": 0.1, "ppo.value": 10, "ppo.minibatches": 4}
    trainer = build(rewards={"late": after_a_knight}, **WINDOWS | changes | {"ppo.lr": 2e-3})
    returns = []
    for trainer.progress.iterations in range(80):
        returns.append(trainer.iterate(0.0)["episode_return"])
        if returns[-1] > 0.85:
            break
    assert returns[0] < 0.4 and returns[-1] > 0.85


def test_the_rows_of_a_group_share_one_tree():
    assert len(build(**{"positions.plies": [4, 6]}).collect(0).trie.trees) == 2


def test_the_variety_bonus_pays_legal_moves_for_their_own_tokens():
    trajectory = build().collect(0)
    before = trajectory.reward.clone()
    advantages.add_variety_bonus(trajectory, 0.3)
    move_nll = -(trajectory.log_prob * trajectory.valid * (trajectory.valid.cumsum(1) <= 2)).sum(1)
    torch.testing.assert_close((trajectory.reward - before).sum(1), 0.3 * move_nll.clamp(max=5))


def test_the_legality_loss_counts_every_token_that_ends_a_move(tmp_path):
    trainer = build(**{"model.name": models.save_model(tmp_path, "bpe"), "prompt.format": "pgn", "ppo.legality": 1.0})
    seen, tokenizer = watch(trainer), models.tokenizer("bpe")
    trajectory = trainer.collect(0)
    scored = score(trainer, trajectory, legality=True)
    found = dict(zip(scored.index.tolist(), scored.log_legal.exp().tolist(), strict=True))
    spaces = {token for token in range(len(tokenizer)) if tokenizer.decode([token])[0].isspace()}
    for step, context in enumerate(contexts_of(torch.stack(seen, 1))[0]):
        if trajectory.valid[0, step]:
            allowed = set(trainer.collector.env.move_tokens[trajectory.mask[0, step]].tolist())
            allowed |= spaces if tokenizer.eos_token_id in allowed else set()
            mass = trainer.learner.actor.lm(torch.tensor([context])).logits[0, -1].softmax(0)[list(allowed)].sum()
            assert math.isclose(found[step], mass.item(), rel_tol=1e-3)


def gradient(trainer, trajectory):
    accumulate(trainer, trajectory)
    return torch.cat([weight.grad.flatten() for weight in trainer.learner.model.parameters()])


@pytest.mark.parametrize("changes", [{"optimizer.tokens_per_pass": 70}, {"model.gradient_checkpointing": True}])
def test_saving_memory_does_not_change_the_gradient(changes):
    plain = build(**WINDOWS)
    trajectory = collect(plain)
    expected = gradient(plain, trajectory)
    assert expected.norm() > 0.01
    torch.testing.assert_close(gradient(build(**WINDOWS | changes), trajectory), expected, atol=1e-5, rtol=1e-4)


def test_checkpointing_recomputes_with_the_same_attention_kernel_in_bf16():
    plain, saving = (build(**WINDOWS | {"model.gradient_checkpointing": on}, precision="bf16") for on in (False, True))
    trajectory = collect(plain)
    torch.testing.assert_close(gradient(saving, trajectory), gradient(plain, trajectory), atol=1e-3, rtol=1e-2)


def test_the_update_stops_early_when_the_policy_has_moved_too_far():
    def updates(target_kl):
        trainer = build(**WINDOWS | {"ppo.epochs": 4, "ppo.minibatches": 1, "ppo.target_kl": target_kl})
        return trainer.ppo.update(collect(trainer), lr=0.05, seed=0)["updates"]

    assert (updates(0), updates(1e-6)) == (4, 1)


@pytest.mark.parametrize("tied", [True, False])
def test_an_embedding_that_is_larger_than_a_pass_gets_the_same_dense_gradient(tied, tmp_path):
    for each in (models.model(models.tokenizer(), "llama", tie_word_embeddings=tied), models.tokenizer()):
        each.save_pretrained(tmp_path)
    gradients = []
    for budget in (64, 4096):
        settings = {"model.name": tmp_path, "model.train_embeddings": True, "optimizer.tokens_per_pass": budget}
        trainer = build(**settings, **WINDOWS)
        trajectory = collect(trainer)
        trajectory.advantage = torch.ones_like(trajectory.advantage)
        accumulate(trainer, trajectory)
        gradients.append(trainer.learner.model.lm.get_input_embeddings().weight.grad)
    assert gradients[0].any()
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("tied", [True, False])
def test_sparse_gradients_take_the_same_clipped_steps_as_dense_ones(tied, tmp_path):
    for each in (models.model(models.tokenizer("bpe"), "llama", tie_word_embeddings=tied), models.tokenizer("bpe")):
        each.save_pretrained(tmp_path)
    settings = {"model.name": tmp_path, "model.add_tokens": True, "model.train_embeddings": True}
    settings |= {"prompt.format": "pieces", "env.legal_only": True, "optimizer.max_grad_norm": 0.01}
    found = []
    for budget in (512, 4096):
        trainer = build(**settings | WINDOWS | {"optimizer.tokens_per_pass": budget})
        trajectory, learner = collect(trainer), trainer.learner
        trajectory.advantage = torch.ones_like(trajectory.advantage)
        for _ in range(2):
            accumulate(trainer, trajectory)
            norm = learner.step(1e-3, 0.0)
        assert learner.model.lm.lm_head.weight.grad.is_sparse == (budget == 512)
        gradients = [each.grad.to_dense() for each in learner.model.parameters()]
        assert norm > 0.02 and torch.nn.utils.get_total_norm(gradients) == pytest.approx(0.01, rel=1e-4)
        found.append((norm, learner.model.lm.lm_head.weight, learner.model.lm.get_input_embeddings().weight))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)
