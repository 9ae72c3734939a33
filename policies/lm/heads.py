"""Attention heads whose logits grew without bound in pretraining, as those of small Pythia models did."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from llmenv.policies.lm.probe import sample_tokens

_LIMIT = 128  # From here on, bfloat16 rounds to whole numbers.
_TARGET = 16


@torch.no_grad()
def clip_attention(lm: Any) -> None:
    """Scale down the queries and keys of each GPT-NeoX head whose logits pass a limit, in place.

    In such a head, the smallest update changes where it attends, and so does rounding.
    """
    with ExitStack() as hooks:
        for name, module in lm.named_modules():
            if lm.config.model_type == "gpt_neox" and name.endswith(".query_key_value"):
                hooks.enter_context(module.register_forward_hook(partial(_clip, lm.config.num_attention_heads)))
        lm.base_model(input_ids=sample_tokens(lm), use_cache=False)


def _clip(heads: int, projection: nn.Linear, _: object, output: Tensor) -> Tensor:
    """Returns the new `output` [1, N, heads * 3 * size], so that later layers are measured as they will run."""
    query, key, _value = output[0].unflatten(1, (heads, 3, -1)).permute(2, 1, 0, 3)
    size = query.shape[2]
    largest = (query @ key.mT).abs().amax((1, 2)) / size**0.5
    factor = torch.where(largest > _LIMIT, _TARGET / largest, 1).sqrt()
    scale = torch.stack([factor, factor, torch.ones_like(factor)], 1).flatten().repeat_interleave(size)
    projection.weight.mul_(scale[:, None])
    if projection.bias is not None:
        projection.bias.mul_(scale)
    return output * scale
