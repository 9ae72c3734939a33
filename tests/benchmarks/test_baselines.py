import torch

from benchmarks import baselines
from tests.support import models


def test_generate_with_shared_prompts_writes_what_plain_generate_does(monkeypatch):
    lm, prompts, found = models.model(models.tokenizer(), "llama"), [[5, 6, 7, 8, 9], [10, 11]], []
    expected = [lm.generate(torch.tensor([each]), max_new_tokens=6)[0, -6:].tolist() for each in prompts]
    generate = lm.generate
    monkeypatch.setattr(lm, "generate", lambda *a, **k: found.append(generate(*a, **k, do_sample=False)) or found[0])
    assert baselines.generate_replies(lm, prompts, 2, 6) == 24
    assert found[0][:, -6:].tolist() == [expected[0], expected[0], expected[1], expected[1]]
