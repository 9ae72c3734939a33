"""A language model as a token policy."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torch.nn.functional import pad

from llmenv.common.errors import InputError
from llmenv.games import noise
from llmenv.policies.lm.contexts import Edit, Edits, follow
from llmenv.policies.lm.decoder import Decoder
from llmenv.policies.lm.model import LanguageModel
from llmenv.policies.lm.operators import PolicyOperator, ValueOperator
from llmenv.policies.lm.sampler import Sampler
from llmenv.policies.lm.sampling import Sampling, constraints
from llmenv.policies.lm.scoring import Steps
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
        context = env.max_context or env.format.renderer.context
        self.model = model if isinstance(model, LanguageModel) else LanguageModel(model, max_context=context)
        if self.model.device != env.device:
            raise InputError(
                f"the model is on {self.model.device}, but the env on {env.device}: put both on one device"
            )
        legal_only = env.legal_only if legal_only is None else legal_only
        self.sampling = Sampling(self.model, env.format.reader.lexicon, temperature, legal_only)
        self.decoder = Decoder(self.model, len(env.games), env.games.compact)
        self.in_keys = ["keep", "count", "tokens"] + ["mask"] * legal_only
        self.out_keys: list[Any] = ["action", "action_log_prob", "state_value"]
        key = noise.mix(noise.row_seeds(seed, len(env.games), env.device), _STREAM)
        self.sampler = Sampler(self.decoder, self.sampling, env.format.reader, key)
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
            context = pad(tokens, (0, self._room - tokens.shape[1])).to(self.model.device, copy=True)
            tensordict.update({"context": context, ("next", "context"): context}).del_("state_value")
        return tensordict

    @torch.no_grad()
    def act(self, tensordict: TensorDictBase, edits: Edits) -> TensorDictBase:
        """`forward` for a caller that has fetched the `edits`, and calls `decoder.invalidate` when weights change."""
        if edits.count.any():
            self.decoder.edit(edits)
            active = torch.from_numpy(edits.count > 0).to(self.model.device, non_blocking=True)
            action, log_prob, value, *_ = self.sampler.draw(active, *constraints(tensordict))
        else:
            action = torch.zeros_like(self.sampler.key)
            log_prob, value = action.float(), action.float()
        return tensordict.update({"action": action, "action_log_prob": log_prob, "state_value": value[:, None]})

    def evaluate(self, rollout: TensorDictBase, *, budget: int = 4096) -> tuple[Tensor, Tensor]:
        """Score a [B, T] rollout that starts at a reset, with gradients and one pass for each shared prefix.

        Returns the log-probabilities of its actions [B, T] and the values [B, T, 1]. Both are 0 where a row
        was idle. `budget` is the number of tokens in one pass.
        """
        trie = PrefixTrie(forks=not self.model.slow)
        edits: list[dict[int, Edit]] = [{} for _ in range(len(rollout))]
        for number, step in enumerate(rollout.unbind(1)):
            for row, edit in Edits.read(step).by_row().items():
                if edit[0] and not edits[row]:
                    raise InputError(f"row {row} of the rollout starts in the middle of a context")
                edits[row][number] = edit
        places = np.full((*rollout.shape, 2), -1)
        for row, each in enumerate(edits):
            for number, place in follow(trie, each, []).items():
                places[row, number] = place
        flat = rollout.select("action", "mask", "answering", strict=False).contiguous().flatten()
        steps = Steps(trie, places.reshape(-1, 2), flat["action"], *constraints(flat))
        log_prob, value = steps.score_all(self.sampling, budget)
        return log_prob.reshape(rollout.shape), value.reshape(*rollout.shape, 1)
