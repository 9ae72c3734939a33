"""Deciding whether the fast path gives a model's true numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

FastLogits = Callable[[list[int], list[int], list[int]], torch.Tensor]

# What a short example cannot show: these matter only in long contexts, or for large logits.
_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")
_CAPS = ("attn_logit_softcapping", "final_logit_softcapping", "logits_soft_cap")


def why_slow(lm: Any, max_context: int, fast_logits: FastLogits) -> str:
    """The reason that a model needs plain passes, or an empty string."""
    config = lm.config.get_text_config()
    if config._attn_implementation != "sdpa":
        return f"its attention is {config._attn_implementation}, not sdpa"
    for name in _WINDOWS:
        if 0 < (getattr(config, name, None) or 0) < max_context:
            return f"its {name} is shorter than the context"
    for name in _CAPS:
        if getattr(config, name, None):
            return f"it uses {name}"
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and rope.get("original_max_position_embeddings", 0) < max_context:
        return "its position encoding changes with the length of the batch"
    if lm.device.type == "meta":
        return ""
    try:
        return "" if _agrees(lm, fast_logits) else "it gives other numbers with a cache or a tree-shaped mask"
    except Exception as error:  # Whatever an unknown architecture raises, plain passes still serve it.
        return f"it does not take a packed or tree-shaped input ({type(error).__name__})"


@torch.no_grad()
def _agrees(lm: Any, fast_logits: FastLogits) -> bool:
    """Grow a context, roll it back and fork it, beside an unrelated row. Compare with plain passes."""
    ids = np.random.default_rng(0).integers(lm.get_output_embeddings().weight.shape[0], size=15).tolist()
    second = ids[:3] + ids[7:9]
    other = ids[9:]
    found = fast_logits(ids[:7], second, other)
    contexts = [torch.tensor([context], device=lm.device) for context in (second, other, second)]
    expected = torch.cat([lm(input_ids=each, use_cache=False).logits[:, -1] for each in contexts]).float()
    error = (found.log_softmax(1) - expected.log_softmax(1)).square().mean().sqrt()
    return bool(error <= (1e-4 if lm.dtype == torch.float32 else 0.1) * expected.std(1).mean())
