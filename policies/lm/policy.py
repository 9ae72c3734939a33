"""A language model as a token policy."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from llmenv.games import noise
from llmenv.games.errors import InputError
from llmenv.policies.lm.contexts import Edits
from llmenv.policies.lm.decoder import Decoder
from llmenv.policies.lm.forest import Forest
from llmenv.policies.lm.model import LanguageModel
from llmenv.policies.lm.sampling import Sampling
from llmenv.policies.lm.scoring import Steps, follow
from llmenv.transforms.env import TokenEnv

_STREAM = 0x706F6C696379  # Keeps the policy's draws apart from those of an env with the same seed.


class _OptimizerSteps:
    """Counts the steps of all optimizers: fused ones change weights without raising their version."""

    taken = 0

    @classmethod
    def count(cls, *_: object) -> None:
        cls.taken += 1


register_optimizer_step_post_hook(_OptimizerSteps.count)


class ModelPolicy(TensorDictModuleBase):
    """Samples `action` from a causal LM, and writes `action_log_prob` [B] and `state_value` [B, 1].

    Its KV cache follows the env's edits through steps, rollbacks and resets, so it must see every
    observation. The cache is rebuilt when the weights have changed.

    Args:
        model: A Hugging Face causal LM, or a `LanguageModel`.
        legal_only: Sample under the env's mask. The default is to do so if the env writes one.
        seed: One for the batch, or one a row.
    """

    def __init__(
        self,
        model: Any,
        env: TokenEnv,
        *,
        temperature: float = 1.0,
        legal_only: bool | None = None,
        seed: int | Sequence[int] = 0,
    ) -> None:
        super().__init__()
        if legal_only and not env.legal_only:
            raise InputError("sampling legal tokens only needs an env made with legal_only=True")
        self.model = model if isinstance(model, LanguageModel) else LanguageModel(model, max_context=env.max_context)
        legal_only = env.legal_only if legal_only is None else legal_only
        self.sampling = Sampling(self.model, env.format.reader.lexicon, temperature, legal_only)
        self.decoder = Decoder(self.model, len(env.games))
        self.in_keys = ["keep", "count", "tokens"] + ["mask"] * legal_only
        self.out_keys = ["action", "action_log_prob", "state_value"]
        self.key = noise.mix(noise.row_seeds(seed, len(env.games), env.device), _STREAM)
        """[B] Each row's source of randomness. It moves on with each token of that row."""
        self._weights, self._versions = list(self.model.parameters()), 0

    def observe(self, edits: Edits) -> tuple[Tensor, Tensor]:
        """Follow one edit a row. Returns the distinct features [U, D], and [B] which of them each row has."""
        versions = _OptimizerSteps.taken + sum([weight._version for weight in self._weights])
        if versions != self._versions:
            self._versions = versions
            self.decoder.forget()
        features, which = self.decoder.advance(edits)
        return features, torch.from_numpy(which).to(features.device, non_blocking=True)

    @torch.no_grad()
    def forward(self, tensordict: TensorDictBase, edits: Edits | None = None) -> TensorDictBase:
        """`edits` spares a read from the device if the caller has fetched them already."""
        edits = Edits.read(tensordict) if edits is None else edits
        if not edits.count.any():
            zeros = torch.zeros_like(self.key)
            outputs = (zeros, zeros.float(), zeros.float()[:, None])
            return tensordict.update(dict(zip(self.out_keys, outputs, strict=True)))
        features, which = self.observe(edits)
        active = torch.from_numpy(edits.count > 0).to(self.key.device, non_blocking=True)
        self.key = torch.where(active, noise.mix(self.key, 1), self.key)
        mask, answering = tensordict.get("mask", None), tensordict.get("answering", None)
        answering = None if answering is None else answering.squeeze(1)
        action, log_prob = self.sampling.sample(features, which, noise.uniform(self.key), mask, answering)
        outputs = (action, log_prob, self.model.value(features).take(which)[:, None])
        return tensordict.update(dict(zip(self.out_keys, outputs, strict=True)))

    def evaluate(self, rollout: TensorDictBase, *, budget: int = 4096) -> tuple[Tensor, Tensor]:
        """Score a [B, T] rollout that starts at a reset, with gradients and one pass for each shared prefix.

        Returns the log-probabilities of its actions [B, T] and the values [B, T, 1]. Both are 0 where a row
        was idle. `budget` is the number of tokens in one pass.
        """
        forest = Forest(forks=not self.model.slow)
        steps = Steps(forest, rollout.flatten(), *follow(forest, Edits.read(rollout)))
        both = torch.zeros(rollout.numel(), 2, device=self.model.device)
        for batch in forest.batches(range(len(forest.trees)), budget):
            scored = steps.score(self.model, self.sampling, batch)
            both = both.index_copy(0, scored.index, torch.stack([scored.log_prob, scored.value], 1))
        return both[:, 0].view(rollout.shape), both[:, 1].view(*rollout.shape, 1)
