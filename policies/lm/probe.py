"""Tests whether the fast path gives the same logits as a model's plain forward pass."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from llmenv.policies.lm.attention import implementation

FastLogits = Callable[[list[int], list[int], list[int]], torch.Tensor]

# A short example cannot show these, which matter only in long contexts.
_WINDOWS = ("attention_chunk_size", "window_size")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}


def why_slow(lm: Any, max_context: int, fast_logits: FastLogits) -> str:
    """The reason that a model needs plain passes, or an empty string."""
    config = lm.config.get_text_config()
    if implementation(config) not in ("sdpa", "eager"):
        return f"its attention is {implementation(config)}, not sdpa or eager"
    if others := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        return f"it has {min(others)} layers"
    for name in _WINDOWS:
        if 0 < (getattr(config, name, None) or 0) < max_context:
            return f"its {name} is shorter than the context"
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and rope.get("original_max_position_embeddings", 0) < max_context:
        return "its position encoding changes with the length of the batch"
    if lm.device.type == "meta":
        return ""
    try:
        return "" if _agrees(lm, fast_logits) else "it gives other numbers with a cache or a tree-shaped mask"
    except Exception as error:  # Whatever an unknown architecture raises, plain passes still serve it.
        return f"it does not take a packed or tree-shaped input ({type(error).__name__})"


def sample_tokens(lm: Any) -> torch.Tensor:
    """[1, 15] Always the same."""
    ids = np.random.default_rng(0).integers(min(1000, lm.get_output_embeddings().weight.shape[0]), size=15)
    return torch.from_numpy(ids)[None].to(lm.device)


@torch.no_grad()
def _agrees(lm: Any, fast_logits: FastLogits) -> bool:
    """Grow a context, roll it back and fork it, beside an unrelated row. Compare with plain passes."""
    ids = sample_tokens(lm)[0].tolist()
    second = ids[:3] + ids[7:9]
    other = ids[9:]
    found = fast_logits(ids[:7], second, other)
    contexts = [torch.tensor([context], device=lm.device) for context in (second, other, second)]
    expected = torch.cat([lm(input_ids=each, use_cache=False).logits[:, -1] for each in contexts]).float()
    error = (found.log_softmax(1) - expected.log_softmax(1)).square().mean().sqrt()
    return bool(error <= (1e-4 if lm.dtype == torch.float32 else 0.1) * expected.std(1).mean())
