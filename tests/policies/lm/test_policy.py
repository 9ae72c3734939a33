import pytest
import torch
from torchrl.collectors import Collector

import llmenv
from llmenv.policies import LanguageModel, ModelPolicy
from llmenv.policies.lm import sampling
from tests.support import models
from tests.support.oracle import contexts_of, plain_log_probs


def play(architecture, *, steps=24, kind="bpe", temperature=0.7, settings=None, **options):
    tokenizer = models.tokenizer(kind)
    lm = models.model(tokenizer, architecture, **settings or {})
    options = {"num_envs": 4, "color": "random", "max_moves": 3, "random_plies": (0, 4), **options}
    env = llmenv.make("chess", tokenizer, **options)
    policy = ModelPolicy(lm, env, temperature=temperature)
    return env, policy, env.rollout(steps, policy, break_when_any_done=False)


def assert_matches_plain_passes(env, policy, rollout):
    expected = plain_log_probs(policy.model.lm, env, rollout, policy.sampling.temperature, policy.sampling.legal_only)
    torch.testing.assert_close(rollout["action_log_prob"], expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(policy.evaluate(rollout, budget=300)[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen3"])
@pytest.mark.parametrize(("format", "legal_only"), [("pgn", True), ("pgn", False), ("squares", False), ("chat", True)])
def test_the_cache_and_the_tree_pass_equal_plain_passes(architecture, format, legal_only):
    env, policy, rollout = play(architecture, format=format, legal_only=legal_only, steps=50)
    assert not policy.model.slow
    assert rollout["next", "done"][:, :-1].any()
    assert rollout["next", "moved" if legal_only else "illegal"].any()
    assert_matches_plain_passes(env, policy, rollout)


@pytest.mark.parametrize(
    ("architecture", "settings", "reason"),
    [("bloom", {}, "tree-shaped"), ("gpt_neo", {"attention_types": [[["local"], 2]], "window_size": 4}, "window_size")],
)
def test_a_model_that_the_fast_path_cannot_serve_is_still_right(architecture, settings, reason):
    env, policy, rollout = play(architecture, settings=settings, steps=14)
    assert policy.model.slow
    assert reason in policy.model.slow
    assert_matches_plain_passes(env, policy, rollout)


def test_with_reasoning_the_mask_applies_inside_the_answer_only():
    tokenizer, style = models.tokenizer(), llmenv.Template("{position}", answer="[{move}]", reasoning=12)
    lm = models.model(tokenizer, "llama", tie_word_embeddings=False)
    lm.lm_head.bias = torch.nn.Parameter(torch.zeros(len(tokenizer)))
    lm.lm_head.bias.data[tokenizer.convert_tokens_to_ids("[")] = 4.0
    env = llmenv.make("chess", tokenizer, num_envs=4, format=style, legal_only=True)
    policy = ModelPolicy(lm, env)
    rollout = env.rollout(30, policy, break_when_any_done=False)
    thinking = rollout["action"][~rollout["answering"].squeeze(2)]
    assert rollout["next", "moved"].any()
    assert not torch.isin(thinking, env.move_tokens).all()
    assert not (rollout["next", "illegal"] & rollout["answering"]).any()
    assert_matches_plain_passes(env, policy, rollout)


def test_logits_in_chunks_give_the_same_gradient(monkeypatch):
    _, policy, rollout = play("gpt2")

    def gradient():
        weight = policy.model.lm.lm_head.weight
        return torch.autograd.grad(policy.evaluate(rollout)[0].sum(), weight)[0]

    whole = gradient()
    monkeypatch.setattr(sampling, "CHUNK", 5 * policy.model.vocabulary_size)
    torch.testing.assert_close(gradient(), whole, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("fused", [False, True])
def test_the_cache_is_rebuilt_after_an_optimizer_step(fused):
    env, policy, rollout = play("gpt2", legal_only=True, steps=6)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=0.05, fused=fused)
    policy.evaluate(rollout)[0].sum().backward()
    optimizer.step()
    more = env.rollout(4, policy, auto_reset=False, tensordict=env.step_mdp(rollout[:, -1]), break_when_any_done=False)
    expected = plain_log_probs(policy.model.lm, env, torch.cat([rollout, more], 1), 0.7, True)[:, 6:]
    torch.testing.assert_close(more["action_log_prob"], expected, atol=1e-4, rtol=0)


def test_samples_follow_the_models_distribution():
    tokenizer = models.tokenizer()
    lm, env = models.model(tokenizer), llmenv.make("chess", tokenizer, num_envs=4000)
    action = ModelPolicy(lm, env, temperature=0.5)(env.reset())["action"]
    expected = (lm(torch.tensor([tokenizer("1.")["input_ids"]])).logits[0, -1] / 0.5).softmax(0)
    assert (torch.bincount(action, minlength=len(tokenizer)) / 4000 - expected).abs().max() < 0.02


def test_temperature_zero_takes_the_likeliest_token():
    _, policy, rollout = play("gpt2", temperature=0, steps=5)
    for context, action in zip(contexts_of(rollout)[0], rollout["action"][0], strict=True):
        assert policy.model.lm(torch.tensor([context])).logits[0, -1].argmax() == action


def test_a_row_samples_the_same_alone_and_among_others():
    tokenizer = models.tokenizer("bpe")
    lm = models.model(tokenizer)

    def actions(seeds):
        env = llmenv.make("chess", tokenizer, num_envs=len(seeds), legal_only=True, seed=seeds, max_moves=4)
        return env.rollout(40, ModelPolicy(lm, env, seed=seeds), break_when_any_done=False)["action"]

    assert torch.equal(actions([7])[0], actions([3, 7, 9])[1])


def test_equal_contexts_are_computed_once():
    tokenizer = models.tokenizer()
    env = llmenv.make("chess", tokenizer, num_envs=16, format="squares")
    policy, sizes = ModelPolicy(models.model(tokenizer), env), []
    policy.model.lm.transformer.wte.register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].numel()))
    policy(env.reset())
    assert sizes == [65]


def test_it_runs_under_the_stock_collector():
    tokenizer = models.tokenizer("bpe")
    env = llmenv.make("chess", tokenizer, num_envs=3, legal_only=True, max_moves=2)
    policy = ModelPolicy(models.model(tokenizer), env)
    collector = Collector(env, policy, frames_per_batch=30, total_frames=60, auto_register_policy_transforms=False)
    rollout = torch.cat([batch.clone() for batch in collector], 1)
    assert rollout["next", "done"].any()
    assert_matches_plain_passes(env, policy, rollout)


def test_plain_generate_still_works_on_the_wrapped_model():
    _, policy, _ = play("llama", steps=3)
    assert policy.model.lm.generate(torch.tensor([[5, 6]]), min_new_tokens=3, max_new_tokens=3).shape == (1, 5)


def test_a_context_longer_than_the_models_is_refused_with_the_remedy():
    tokenizer = models.tokenizer()
    env = llmenv.make("chess", tokenizer, legal_only=True)
    policy = ModelPolicy(LanguageModel(models.model(tokenizer), max_context=20), env)
    with pytest.raises(llmenv.InputError, match="max_context=20"):
        env.rollout(50, policy)


def test_a_model_with_too_few_tokens_is_refused():
    with pytest.raises(llmenv.InputError, match="the tokenizer has"):
        ModelPolicy(models.model(models.tokenizer()), llmenv.make("chess", models.tokenizer("bpe")))


@pytest.mark.parametrize(
    ("format", "ending"), [("pgn", " "), ("pgn", "+"), ("pgn", "\n"), ("chat", "+"), ("chat", " ")]
)
def test_a_model_that_is_sure_of_short_castling_plays_it_however_it_would_end_the_move(format, ending):
    tokenizer = models.tokenizer()
    lm = models.model(tokenizer, "llama", tie_word_embeddings=False)
    lm.lm_head.weight.data.zero_()
    lm.lm_head.bias = torch.nn.Parameter(torch.full((len(tokenizer),), -30.0))
    lm.lm_head.bias.data[tokenizer.convert_tokens_to_ids([ending, "-"])] = torch.tensor([0.85, 0.15]).log()
    env = llmenv.make(
        "chess", tokenizer, format=format, legal_only=True, positions=["5k2/8/8/8/8/8/8/R3K2R w KQ - 0 1"]
    )
    policy, td = ModelPolicy(lm, env), env.reset()
    for token in tokenizer.encode(" O-O" if format == "pgn" else "O-O"):
        td = env.step_mdp(env.step(policy(td).set("action", torch.tensor([token]))))
    chances = policy.get_policy_operator().get_dist(policy(td)).probs[0]
    assert chances[tokenizer.convert_tokens_to_ids("-")].item() == pytest.approx(0.15, abs=1e-4)


def test_a_model_and_an_env_on_different_devices_are_refused():
    tokenizer = models.tokenizer()
    with pytest.raises(llmenv.InputError, match="the model is on cpu, but the env on meta"):
        ModelPolicy(models.model(tokenizer), llmenv.make("chess", tokenizer, device="meta"))
