"""A language model as a token policy."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torch.nn.functional import pad

from llmenv.common.errors import InputError
from llmenv.games import noise
from llmenv.policies.lm.contexts import Edits
from llmenv.policies.lm.decoder import Decoder
from llmenv.policies.lm.model import LanguageModel
from llmenv.policies.lm.operators import PolicyOperator, ValueOperator
from llmenv.policies.lm.sampling import Sampling, constraints
from llmenv.policies.lm.scoring import Steps, follow
from llmenv.policies.lm.trie import PrefixTrie
from llmenv.transforms.env import TokenEnv

_STREAM = 0x706F6C696379  # Keeps the policy's draws apart from those of an env with the same seed.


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
        if self.model.device != env.device:
            raise InputError(
                f"the model is on {self.model.device}, but the env on {env.device}: put both on one device"
            )
        legal_only = env.legal_only if legal_only is None else legal_only
        self.sampling = Sampling(self.model, env.format.reader.lexicon, temperature, legal_only)
        self.decoder = Decoder(self.model, len(env.games))
        self.in_keys = ["keep", "count", "tokens"] + ["mask"] * legal_only
        self.out_keys: list[Any] = ["action", "action_log_prob", "state_value"]
        self.key = noise.mix(noise.row_seeds(seed, len(env.games), env.device), _STREAM)
        """[B] Each row's source of randomness. It moves on with each token of that row."""
        self._room = env.context_room(self.model.max_context)

    def get_policy_operator(self) -> PolicyOperator:
        """The actor for TorchRL's losses. It also serves as a collector's policy."""
        return PolicyOperator(self._writing_contexts(), self.sampling)

    def get_value_operator(self) -> ValueOperator:
        """The critic for TorchRL's losses and value estimators."""
        return ValueOperator(self._writing_contexts().model)

    def _writing_contexts(self) -> Self:
        """The operators score any step alone, so from now on each one holds its whole `context`.

        `state_value` is then the critic's to write: value estimators want it in both observations or in neither.
        """
        if "context" not in self.out_keys:
            self.out_keys = ["action", "action_log_prob", "context", ("next", "context")]
        return self

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        self.decoder.check_weights()
        self.act(tensordict, Edits.read(tensordict))
        if "context" in self.out_keys:
            tokens = torch.from_numpy(self.decoder.contexts.tokens[:, : self._room])
            context = pad(tokens, (0, self._room - tokens.shape[1])).to(self.key.device, copy=True)
            tensordict.update({"context": context, ("next", "context"): context}).del_("state_value")
        return tensordict

    @torch.no_grad()
    def act(self, tensordict: TensorDictBase, edits: Edits) -> TensorDictBase:
        """`forward` for a caller that has fetched the `edits`, and calls `decoder.invalidate` when weights change."""
        if not edits.count.any():
            zeros = torch.zeros_like(self.key)
            return tensordict.update(
                {"action": zeros, "action_log_prob": zeros.float(), "state_value": zeros.float()[:, None]}
            )
        features, inverse = self.decoder.advance(edits)
        self._move_keys(edits)
        action, log_prob = self.sampling.sample(features, inverse, noise.uniform(self.key), *constraints(tensordict))
        value = self.model.value(features).take(inverse)[:, None]
        return tensordict.update({"action": action, "action_log_prob": log_prob, "state_value": value})

    def act_forced(self, tensordict: TensorDictBase, edits: Edits) -> TensorDictBase:
        """`act` without the model, for rows whose mask leaves one token. Their value is given as 0."""
        self.decoder.defer(edits)
        self._move_keys(edits)
        action = self.sampling.tokens.take(tensordict.get("mask").byte().argmax(1))
        zeros = torch.zeros_like(action, dtype=torch.float32)
        return tensordict.update({"action": action, "action_log_prob": zeros, "state_value": zeros[:, None]})

    def _move_keys(self, edits: Edits) -> None:
        active = torch.from_numpy(edits.count > 0).to(self.key.device, non_blocking=True)
        self.key = torch.where(active, noise.mix(self.key, 1), self.key)

    def evaluate(self, rollout: TensorDictBase, *, budget: int = 4096) -> tuple[Tensor, Tensor]:
        """Score a [B, T] rollout that starts at a reset, with gradients and one pass for each shared prefix.

        Returns the log-probabilities of its actions [B, T] and the values [B, T, 1]. Both are 0 where a row
        was idle. `budget` is the number of tokens in one pass.
        """
        trie = PrefixTrie(forks=not self.model.slow)
        places = follow(trie, [Edits.read(step) for step in rollout.unbind(1)])
        flat = rollout.select("action", "mask", "answering", strict=False).flatten()
        steps = Steps(trie, places.reshape(-1, 2), flat["action"], *constraints(flat))
        log_prob, value = steps.score_all(self.sampling, budget)
        return log_prob.reshape(rollout.shape), value.reshape(*rollout.shape, 1)
