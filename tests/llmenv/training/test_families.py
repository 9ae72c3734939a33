"""Each family of models, tiny and random, with its kind of chat template."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

import llmenv
from llmenv.games.chess import Chess
from llmenv.policies import LanguageModel, ModelPolicy
from tests.support import chats, models
from tests.support.oracle import plain_log_probs
from tests.support.runs import SMALL, WINDOWS

peft = pytest.importorskip("peft")

MIXED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
PER_LAYER = {"vocab_size_per_layer_input": 500, "hidden_size_per_layer_input": 8}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 32, "num_local_experts": 0}
FAMILIES = {  # The template, whether the fast path serves it, and its settings.
    "llama": ("plain", True, {}),
    "qwen3": ("switchable", True, {}),
    "qwen3_moe": ("thinking", True, EXPERTS),
    "mistral": ("strict", True, {"sliding_window": 9}),
    "phi3": ("plain", True, {"sliding_window": 9}),
    "granite": ("plain", True, {"logits_scaling": 4.0}),
    "gemma2": ("strict", True, MIXED | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}),
    "gemma3_text": ("strict", True, MIXED),
    "gemma3": ("strict", True, MIXED),
    "gemma3n_text": ("strict", True, MIXED | PER_LAYER | {"num_kv_shared_layers": 0, "laurel_rank": 4}),
    "gemma4_text": ("switchable", True, MIXED | PER_LAYER | {"global_head_dim": 16}),
    "gpt_oss": ("channels", True, MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_next": ("switchable", False, LINEAR | EXPERTS | {"shared_expert_intermediate_size": 16}),
    "qwen3_5_text": ("switchable", False, LINEAR),
    "lfm2": ("plain", False, {"layer_types": ["conv", "full_attention"]}),
    "granitemoehybrid": (
        "plain",
        False,
        MAMBA | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 16},
    ),
}
SHORT = {"prompt.format": "dialogue", "prompt.system": "Play.", "prompt.text": "{side}: {history}", "prompt.turns": 1}


def build(family):
    template, _, settings = FAMILIES[family]
    tokenizer = chats.tokenizer(template)
    if family == "gemma3_text":  # As in Gemma 3 1B, the tokenizer has a token for images that the model lacks.
        tokenizer = chats.deepcopy(tokenizer)
        tokenizer.add_tokens(["<image>"], special_tokens=True)
        return models.model(chats.tokenizer(template), family, **settings), tokenizer
    if family == "gemma3":
        text = models.model(tokenizer, "gemma3_text", **settings).config
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 3, "num_attention_heads": 1}
        vision |= {"image_size": 8, "patch_size": 4}
        config = AutoConfig.for_model(family, text_config=text.to_dict(), vision_config=vision, mm_tokens_per_image=4)
        return AutoModelForCausalLM.from_config(config).eval(), tokenizer
    return models.model(tokenizer, family, **settings), tokenizer


def assert_plain(lm, tokenizer):
    style = llmenv.Template("{side}", "{move}", chat=True, turns=1, feedback="No.")
    env = llmenv.make("chess", tokenizer, num_envs=3, format=style, legal_only=True, random_plies=(0, 1), max_moves=2)
    policy = ModelPolicy(lm, env)
    rollout = env.rollout(9, policy, break_when_any_done=False)
    expected = plain_log_probs(lm, env, rollout, 1, True)
    assert rollout["next", "moved"].any()
    torch.testing.assert_close(rollout["action_log_prob"], expected, atol=3e-4, rtol=0)
    torch.testing.assert_close(policy.evaluate(rollout)[0], expected, atol=3e-4, rtol=0)
    return policy.model.slow


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_plain_passes_trains_saves_and_loads(family, tmp_path):
    lm, tokenizer = build(family)
    slow = assert_plain(lm, tokenizer)
    assert (not slow) == FAMILIES[family][1], slow

    for each in (lm, tokenizer):
        each.save_pretrained(tmp_path / "base")
    settings = SMALL | WINDOWS | SHORT | {"model.name": tmp_path / "base", "model.lora": 2, "warmup.steps": 0}
    settings |= {"iterations": 1, "ppo.envs": 2, "ppo.lr": 0.1, "optimizer.name": "adamw", "ppo.entropy": 1.0}
    result = llmenv.train("moves", out=tmp_path / "run", settings=settings | {"evaluation.positions": 1})
    assert max(line.get("first_ratio_error", 0) for line in result.metrics) < 1e-3

    ids = torch.arange(5, 25)[None]
    adapted = peft.PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "run/adapter"
    )
    merged = llmenv.find_player(tmp_path / "run", Chess()).model.lm
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits, atol=1e-3, rtol=0)
    assert (merged(ids).logits - lm(ids).logits).abs().max() > 2e-3


def test_soft_caps_count_where_the_models_own_attention_applies_them():
    lm, tokenizer = build("gemma2")
    lm.set_attn_implementation("eager")
    assert not assert_plain(lm, tokenizer)


def test_a_hybrid_reuses_its_cache_within_a_turn():
    lm, tokenizer = build("lfm2")
    env, sizes = llmenv.make("chess", tokenizer, num_envs=2, format="chat", legal_only=True), []
    policy = ModelPolicy(LanguageModel(lm), env)
    lm.get_input_embeddings().register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].shape[1]))
    env.rollout(4, policy)
    assert sizes[0] > 100 and sizes[1:] == [1, 1, 1]


def test_a_small_update_survives_a_bfloat16_base_and_an_adapter_trains_on(tmp_path):
    lm, tokenizer = build("llama")
    for each in (lm.to(torch.bfloat16), tokenizer):
        each.save_pretrained(tmp_path / "base")
    settings = SMALL | SHORT | {"model.lora": 2, "warmup.steps": 0, "ppo.lr": 1e-4, "optimizer.name": "adamw"}
    llmenv.train("moves", out=tmp_path / "a", settings=settings | {"model.name": tmp_path / "base"})
    adapter, name = load_file(tmp_path / "a/adapter/adapter_model.safetensors"), "model.layers.0.mlp.up_proj"
    update = 2 * adapter[f"base_model.model.{name}.lora_B.weight"] @ adapter[f"base_model.model.{name}.lora_A.weight"]
    base, merged = (load_file(tmp_path / each / "model.safetensors")[f"{name}.weight"] for each in ("base", "a/model"))
    assert 0 < update.norm() / base.norm() < 1e-3
    assert (merged - base - update).norm() < 0.01 * update.norm()

    for folder, rank in (("b", 2), ("c", 0)):
        changes = {"model.name": tmp_path / "a/adapter", "model.lora": rank, "iterations": 0}
        llmenv.train("moves", out=tmp_path / folder, settings=settings | changes)
        torch.testing.assert_close(load_file(tmp_path / folder / "model/model.safetensors")[f"{name}.weight"], merged)
    assert load_file(tmp_path / "b/adapter/adapter_model.safetensors").keys() == adapter.keys()


def test_a_dialogue_with_rejected_moves_trains_with_a_first_ratio_of_one_and_resumes(tmp_path):
    lm, tokenizer = build("qwen3")
    for each in (lm, tokenizer):
        each.save_pretrained(tmp_path / "base")
    settings = SMALL | WINDOWS | SHORT | {"model.name": tmp_path / "base", "warmup.steps": 0, "ppo.steps": 30}
    settings |= {"env.legal_only": False, "env.on_illegal": "retry", "ppo.envs": 2, "ppo.schedule": "constant"}
    whole = llmenv.train("moves", out=tmp_path / "whole", settings=settings).metrics
    llmenv.train("moves", out=tmp_path / "parts", settings=settings | {"iterations": 1})
    parts = llmenv.train(resume=tmp_path / "parts", settings={"iterations": 3}).metrics
    whole, parts = ([line for line in lines if line["phase"] == "ppo"] for lines in (whole, parts))
    assert all(line["first_ratio_error"] < 1e-4 and line["reward/penalty"] < 0 for line in whole)
    assert [line["loss"] for line in whole] == [line["loss"] for line in parts]


def test_the_chat_recipe_runs_on_its_real_model(tmp_path):
    try:
        AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError:
        pytest.skip("SmolLM2 cannot be downloaded")
    settings = {"iterations": 1, "warmup.steps": 0, "ppo.envs": 2, "ppo.group": 2, "positions.count": 8}
    settings |= {"evaluation.positions": 1, "evaluation.samples": 1, "precision": "fp32", "logger": "none"}
    result = llmenv.train("chat", out=tmp_path, settings=settings)
    assert max(line.get("first_ratio_error", 0) for line in result.metrics) < 1e-3
    assert peft.PeftConfig.from_pretrained(tmp_path / "adapter").base_model_name_or_path.endswith("135M-Instruct")
