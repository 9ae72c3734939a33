"""A causal language model with a value head."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import embedding, linear

from llmenv.policies.lm.attention import Pass, Route, implementation, routed, windows_of
from llmenv.policies.lm.cache import Cache, Plan
from llmenv.policies.lm.packing import TreeBatch, batches, stack
from llmenv.policies.lm.probe import why_slow
from llmenv.policies.lm.trie import PrefixTrie
from llmenv.prompting.vocabulary import stop_tokens_of

Result = TypeVar("Result")

_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Not cuDNN, which builds a plan for each new shape: nearly every pass has one."""
_SHORT = 128  # On a CPU in bfloat16, flash attention's backward pass is the slower one for rows up to this length.


def has_bf16(device: torch.device) -> bool:
    """Whether this is a GPU that multiplies in bfloat16. Older ones only emulate it, more slowly than float32."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_bf16_supported(including_emulation=False)


def multiplies_bf16(device: torch.device) -> bool:
    """Whether a product of matrices is faster in bfloat16. On Intel's cores it is so only with AMX."""
    if device.type != "cpu":
        return has_bf16(device)
    features = torch.cpu.get_capabilities()
    vectors = features.get("avx512_bf16") and "Intel" not in features.get("cpu_name", "")
    return bool(vectors or features.get("amx_bf16"))


class LanguageModel(nn.Module):
    """Wraps a Hugging Face causal LM, with dropout off.

    The passes return *features*, from which `logits` and `value` follow. On the fast path those are the
    last hidden states, so the output layer runs only where it is needed, and only for the tokens that
    matter. The fast path is taken if the model shows, on a small example, that it gives the numbers of a
    plain pass. Otherwise `slow` says why not, and the features hold the logits of plain passes too.

    Args:
        max_context: The longest context that will be used. The default is the model's limit, up to 4,096.
        bf16: Multiply in bfloat16. The default is to do so for bfloat16 weights on a GPU that has it.
    """

    def __init__(self, lm: Any, *, max_context: int | None = None, bf16: bool | None = None) -> None:
        super().__init__()
        self.lm = lm.eval()
        config = lm.config.get_text_config()
        limit = getattr(config, "max_position_embeddings", None) or 2**31
        self.max_context = min(limit, max_context or 4096)
        self.vocabulary_size, self.width = lm.get_output_embeddings().weight.shape
        self.stop_tokens = stop_tokens_of(getattr(lm, "generation_config", None))
        self.value_head = nn.Linear(self.width, 1, device=self.device)
        nn.init.zeros_(self.value_head.weight)
        nn.init.zeros_(self.value_head.bias)
        self._windows = windows_of(config, self.max_context)
        self._eager = implementation(config) == "eager"
        self._logit_cap = getattr(config, "final_logit_softcapping", None)
        self._logit_scale = getattr(config, "logit_scale", None) or 1 / (getattr(config, "logits_scaling", None) or 1)
        self.bf16 = False
        self.slow = ""
        self._frozen_head: Tensor | None = None
        self._sparse = False
        self.slow = why_slow(self.lm, self.max_context, self._fast_logits)
        self.bf16 = (has_bf16(self.device) and lm.dtype == torch.bfloat16) if bf16 is None else bf16

    @property
    def device(self) -> torch.device:
        return self.lm.get_output_embeddings().weight.device

    @contextmanager
    def autocast(self, length: int | None = None) -> Iterator[None]:
        """The precision and the attention kernels in which the model runs, on rows of this `length` if it is known."""
        cuda = self.device.type == "cuda"
        short = self.bf16 and length is not None and length <= _SHORT
        with (
            torch.autocast("cuda" if cuda else "cpu", torch.bfloat16, enabled=self.bf16),
            sdpa_kernel(_ATTENTION) if cuda else sdpa_kernel(SDPBackend.MATH) if short else nullcontext(),
        ):
            yield

    @contextmanager
    def sparse_gradients(self) -> Iterator[None]:
        """Give the input and output embeddings sparse gradients, where only some of their rows are used."""
        inputs = self.lm.get_input_embeddings()
        inputs.sparse = self._sparse = True
        try:
            yield
        finally:
            inputs.sparse = self._sparse = False

    def forward(self, trees: TreeBatch, nodes: Tensor, head: Callable[[Tensor], Result]) -> Result:
        """Apply `head` to the features [N, D] of `nodes` [N], which index the flattened `trees`.

        The head runs inside this call because sharded weights are whole only here.
        """
        with self.autocast(trees.tokens.shape[1]):
            if self.slow:
                features, _ = self.plain_pass(trees.tokens, use_cache=False)
                return head(features.flatten(0, 1)[nodes])
            # With no mask at all, transformers would take the padding's positions for packed sequences.
            positions = None if trees.mask is None else trees.positions
            inputs = {"input_ids": trees.tokens, "position_ids": positions, "attention_mask": self._tree_masks(trees)}
            hidden = self.lm.base_model(**inputs, use_cache=False).last_hidden_state
            return head(hidden.flatten(0, 1).index_select(0, nodes))

    def plain_pass(self, tokens: Tensor, **options: Any) -> tuple[Tensor, Any]:
        """The slow path's features [R, N, D] of `tokens` [R, N], and the model's own output."""
        seen: list[Tensor] = []
        head = self.lm.get_output_embeddings()
        with self.autocast(), head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            out = self.lm(input_ids=tokens, **options)
        return torch.cat([seen[-1].float(), out.logits.float()], 2), out

    def _tree_masks(self, trees: TreeBatch) -> Tensor | dict[str, Tensor] | None:
        """The mask as the model's own attention takes it: one for each kind of layer, if they differ."""
        if trees.mask is None:
            return None
        masks = {"full_attention": trees.mask}
        if window := max(each or 0 for each in self._windows):
            distance = trees.positions[:, None, :, None] - trees.positions[:, None, None, :]
            masks["sliding_attention"] = trees.mask & (distance < window)
        # Given booleans, or another type than its queries', every layer would make a copy and keep it.
        dtype = torch.bfloat16 if self.bf16 and not self._eager else self.lm.dtype
        zero = trees.mask.new_zeros((), dtype=dtype)
        masks = {kind: torch.where(mask, zero, -torch.inf) for kind, mask in masks.items()}
        return masks if len(set(self._windows)) > 1 else masks["sliding_attention" if window else "full_attention"]

    def at(
        self, trie: PrefixTrie, places: Sequence[tuple[int, int]], head: Callable[[Tensor], Tensor], budget: int
    ) -> Tensor:
        """[N, ...] `head` of the features at each (tree, node), in passes of at most `budget` tokens."""
        tree, node = np.array(places).T
        found = []
        order = []
        for rows in batches(trie, np.unique(tree).tolist(), budget):
            stacked = stack(trie, rows, self.device)
            roots = np.full(len(trie.trees), -1)
            roots[list(stacked.roots)] = list(stacked.roots.values())
            inside = np.flatnonzero(roots[tree] >= 0)
            nodes = roots[tree[inside]] + node[inside]
            found.append(self(stacked, torch.from_numpy(nodes).to(self.device), head))
            order.append(inside)
        return torch.cat(found)[torch.from_numpy(np.concatenate(order).argsort()).to(self.device)]

    def features(self, contexts: Sequence[list[int]], budget: int) -> Tensor:
        """[N, D] At the end of each context, without a cache."""
        trie = PrefixTrie(forks=not self.slow)
        return self.at(trie, [trie.add(context) for context in contexts], lambda features: features, budget)

    def extend(self, tokens: Tensor, plan: Plan) -> Tensor:
        """[R, D] The features of each row's last token, after writing the packed `tokens` [N] to the cache."""
        return self.through(plan, tokens[None], plan.position[None])[0].index_select(0, plan.last)

    def through(self, cached: Pass, tokens: Tensor, positions: Tensor) -> Tensor:
        """[R, N, D] The features of `tokens` [R, N] at `positions`, with attention over a cache."""
        inputs = {"input_ids": tokens, "position_ids": positions, "use_cache": False}
        route = Route(cached, self._windows, self._eager)
        with self.autocast(), routed(self.lm.config.get_text_config()):
            return self.lm.base_model(**inputs, llmenv_route=route).last_hidden_state

    def logits(self, features: Tensor, tokens: Tensor | slice, *, frozen: bool = False) -> Tensor:
        """[N, K] The logits of some `tokens`. They are computed in float32: rounding would upset PPO's ratio.

        If `frozen`, gradients reach the features but not the output layer's weights.
        """
        if self.slow:
            return features[:, self.width :][:, tokens]
        head = self.lm.get_output_embeddings()
        weight = self._in_float32(head.weight)
        if frozen:
            weight = weight.detach()
        if isinstance(tokens, Tensor):
            weight = embedding(tokens, weight, sparse=self._sparse)
        elif tokens.stop != self.vocabulary_size:
            weight = weight[tokens]
        with torch.autocast("cuda" if self.device.type == "cuda" else "cpu", enabled=False):
            bias = None if head.bias is None else head.bias[tokens].float()
            logits = linear(features.float(), weight, bias)
        if self._logit_scale != 1:
            logits = logits * self._logit_scale
        return self._logit_cap * (logits / self._logit_cap).tanh() if self._logit_cap else logits

    def _in_float32(self, weight: Tensor) -> Tensor:
        """The cast of a frozen output layer is kept, as it is large."""
        if weight.dtype == torch.float32 or weight.requires_grad or type(weight) is not nn.Parameter:
            return weight.float()
        if self._frozen_head is None or self._frozen_head.device != weight.device:
            self._frozen_head = weight.float()
        return self._frozen_head

    def refresh_casts(self) -> None:
        """Cast the output layer again, in place: a captured graph keeps the address of the cast."""
        if self._frozen_head is not None:
            self._frozen_head.data.copy_(self.lm.get_output_embeddings().weight.data)

    def value(self, features: Tensor) -> Tensor:
        """[N] Features are scaled first: those of pretrained models can be in the hundreds."""
        hidden = features[:, : self.width].float()
        return self.value_head(nn.functional.layer_norm(hidden, (self.width,))).squeeze(1).float()

    def _fast_logits(self, first: list[int], second: list[int], other: list[int]) -> Tensor:
        """[3, V] For the probe: after `second` and `other` by the cache, and after `second` in a tree.

        `second` shares its first three tokens with `first`, so the cache rolls back and the tree forks.
        """
        cache = Cache(2, self.max_context)
        for start, contexts in (([0, 0], [first, other[:2]]), ([3, 2], [second, other])):
            plan = Plan(cache, np.arange(2), np.array(start), np.array([*map(len, contexts)]), np.zeros(0), self.device)
            tokens = [contexts[row][place] for row, place in zip(plan.host_row, plan.host_position, strict=True)]
            cached = self.extend(torch.tensor(tokens, device=self.device), plan)
        trie = PrefixTrie()
        trie.edit(0, first)
        forked = self.at(trie, [trie.edit(3, second[3:])], lambda features: features, 64)
        return self.logits(torch.cat([cached, forked]), slice(self.vocabulary_size))
