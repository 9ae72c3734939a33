"""Deciding whether the fast path gives a model's true numbers."""

import numpy as np
import torch

from llmenv.policies.lm.contexts import Edits
from llmenv.policies.lm.decoder import Decoder
from llmenv.policies.lm.forest import Forest
from llmenv.policies.lm.model import LanguageModel

# What a short example cannot show: these matter only in long contexts, or for large logits.
_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")
_CAPS = ("attn_logit_softcapping", "final_logit_softcapping", "logits_soft_cap")


def why_slow(model: LanguageModel) -> str:
    """The reason that a model needs plain passes, or an empty string."""
    config = model.lm.config.get_text_config()
    if config._attn_implementation != "sdpa":
        return f"its attention is {config._attn_implementation}, not sdpa"
    for name in _WINDOWS:
        if 0 < (getattr(config, name, None) or 0) < model.max_context:
            return f"its {name} is shorter than the context"
    for name in _CAPS:
        if getattr(config, name, None):
            return f"it uses {name}"
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and rope.get("original_max_position_embeddings", 0) < model.max_context:
        return "its position encoding changes with the length of the batch"
    if model.device.type == "meta":
        return ""
    try:
        return "" if _agrees(model) else "it gives other numbers with a cache or a tree-shaped mask"
    except Exception as error:  # Whatever an unknown architecture raises, plain passes still serve it.
        return f"it does not take a packed or tree-shaped input ({type(error).__name__})"


@torch.no_grad()
def _agrees(model: LanguageModel) -> bool:
    """Grow a context, roll it back and fork it, beside an unrelated row. Compare with plain passes."""
    ids = np.random.default_rng(0).integers(model.vocabulary_size, size=(3, 2, 5), dtype=np.int32)
    steps = [([0, 0], [5, 2]), ([5, 2], [2, 1]), ([3, 3], [2, 3])]
    decoder, forest, everything = Decoder(model, 2), Forest(), slice(model.vocabulary_size)
    for (keep, count), tokens in zip(steps, ids, strict=True):
        features, _ = decoder.advance(Edits(np.array(keep), np.array(count), tokens))
        _, node = forest.edit(keep[0], tokens[0, : count[0]].tolist())
    forked = model(forest.stack([0], model.device), torch.tensor([node], device=model.device), lambda x: x)
    found = model.logits(torch.cat([features, forked]), everything)
    contexts = [torch.tensor([decoder.contexts[row]], device=model.device) for row in (0, 1, 0)]
    expected = torch.cat([model.lm(input_ids=ids, use_cache=False).logits[:, -1] for ids in contexts]).float()
    error = (found.log_softmax(1) - expected.log_softmax(1)).square().mean().sqrt()
    return bool(error <= (1e-4 if model.lm.dtype == torch.float32 else 0.1) * expected.std(1).mean())
