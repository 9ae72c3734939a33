from copy import deepcopy

import pytest
import torch

from llmenv.policies.lm.heads import clip_attention
from llmenv.policies.lm.loading import Card, Loaded, save_model
from llmenv.policies.lm.probe import sample_tokens
from tests.support import models
from tests.support.runs import build


def neox(offset):
    """In the first head of its last layer, the keys share an `offset` outside their rotary part."""
    lm = models.model(models.tokenizer(), "gpt_neox", hidden_size=128, head_dim=32)
    with torch.no_grad():
        for layer in lm.gpt_neox.layers:
            layer.attention.query_key_value.weight *= 0.5
        layer.attention.query_key_value.weight[64:96] *= 8  # So that its values matter.
        layer.attention.query_key_value.bias[40:64] = offset
    return lm


def test_only_the_queries_and_keys_of_a_runaway_head_are_scaled():
    lm = neox(3000)
    before = deepcopy(lm.state_dict())
    clip_attention(lm)
    changed = {name for name, weight in lm.state_dict().items() if not torch.equal(weight, before[name])}
    assert changed == {f"gpt_neox.layers.1.attention.query_key_value.{name}" for name in ("weight", "bias")}
    for name in changed:
        assert torch.equal(lm.state_dict()[name][64:], before[name][64:])
    layer = lm.gpt_neox.layers[1]
    hidden = lm(sample_tokens(lm), output_hidden_states=True).hidden_states[1][0]
    projected = layer.attention.query_key_value(layer.input_layernorm(hidden)).detach()
    assert (projected[:, :32] @ projected[:, 32:64].T).abs().max() / 32**0.5 == pytest.approx(16)


@pytest.mark.parametrize("lm", [neox(0), models.model(models.tokenizer(), "llama")], ids=["calm", "llama"])
def test_other_models_are_left_as_they_are(lm):
    before = deepcopy(lm.state_dict())
    clip_attention(lm)
    torch.testing.assert_close(lm.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(("clip", "bf16"), [(False, False), (True, True)])
def test_auto_precision_keeps_float32_for_a_model_that_rounding_upsets(clip, bf16, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True})
    for each in (neox(3000).half(), models.tokenizer()):
        each.save_pretrained(tmp_path)
    assert build(**{"model.name": tmp_path, "model.clip_attention": clip}).learner.actor.bf16 is bf16


def test_a_model_that_llmenv_trained_is_not_clipped_again(tmp_path):
    lm = neox(3000)
    save_model(tmp_path, Loaded(lm, models.tokenizer(), Card("chess", "pgn")))
    found = build(**{"model.name": tmp_path, "model.clip_attention": True}).learner.actor.lm
    torch.testing.assert_close(found.state_dict(), lm.state_dict(), rtol=0, atol=0)
