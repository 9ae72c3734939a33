import pytest
import torch

import llmenv
from llmenv.policies import ModelPolicy
from tests.support import models


@pytest.mark.parametrize("compact", [True, False])
def test_a_cumulative_sum_that_is_not_monotone_never_draws_a_masked_token(compact, monkeypatch):
    env = llmenv.make("chess", models.tokenizer("bpe"), format="pgn", legal_only=True)
    sampling = ModelPolicy(models.model(models.tokenizer("bpe")), env).sampling
    sampling.compact, count, cumsum = compact, 4000, torch.Tensor.cumsum
    inputs = torch.randn(1, 32), torch.zeros(count, dtype=torch.int64), (torch.arange(count) + 0.5) / count
    mask = env.reset()["mask"].expand(count, -1)
    exact, _ = sampling.sample(*inputs, mask, None)
    monkeypatch.setattr(torch.Tensor, "cumsum", lambda x, dim: cumsum(x, dim) + 1e-3 * torch.rand(x.shape[1]))
    token, log_prob = sampling.sample(*inputs, mask, None)
    assert set(token.tolist()) <= set(env.move_tokens[mask[0]].tolist()) and log_prob.isfinite().all()
    assert 0.9 < (token == exact).float().mean() < 1
