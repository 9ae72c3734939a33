"""A model as the actor and the critic of TorchRL's losses and value estimators.

Unlike the policy, these keep no cache: they score any steps in any order, from the `context` that each holds.
"""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torch.distributions import Categorical

from llmenv.common.errors import InputError
from llmenv.policies.lm.model import LanguageModel
from llmenv.policies.lm.sampling import Sampling, constraints

_OBSERVED = ["context", "keep", "count", "tokens"]
_BUDGET = 4096  # Tokens in one pass.


class PolicyOperator(TensorDictModuleBase):
    """Calling it calls the policy. `get_dist` gives the distribution that each step's action was drawn from."""

    def __init__(self, policy: TensorDictModuleBase, sampling: Sampling) -> None:
        super().__init__()
        self.policy = policy
        self.sampling = sampling
        self.in_keys = policy.in_keys
        self.out_keys = policy.out_keys

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self.policy(tensordict)

    def get_dist(self, tensordict: TensorDictBase) -> Categorical:
        steps = tensordict.reshape(-1)
        features = _features(self.sampling.model, *_observed(steps))
        return Categorical(logits=self.sampling.distribution(features, *constraints(steps)).view(*tensordict.shape, -1))


class ValueOperator(TensorDictModuleBase):
    """Writes `state_value`."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__()
        self.model = model
        self.in_keys = _OBSERVED
        self.out_keys = ["state_value"]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        def value(context: Tensor, *edit: Tensor) -> Tensor:
            flat = (each.flatten(0, -2) for each in (context, *edit))
            return self.model.value(_features(self.model, *flat)).view(*context.shape[:-1], 1)

        observed = _observed(tensordict)
        needs_gradient = torch.is_grad_enabled() and self.model.value_head.weight.requires_grad
        return tensordict.set(
            "state_value", value(*observed) if needs_gradient else _WholeBatch.apply(value, *observed)
        )


class _WholeBatch(torch.autograd.Function):
    """Value estimators call a critic under `vmap`, where tokens cannot be read. This hands it the plain tensors."""

    @staticmethod
    def forward(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        return function(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(
        _info: Any, dims: tuple[int, ...], function: Callable[..., Tensor], *tensors: Tensor
    ) -> tuple[Tensor, int]:
        return function(*(each.movedim(dim, 0) for each, dim in zip(tensors, dims[1:], strict=True))), 0


def _observed(tensordict: TensorDictBase) -> list[Tensor]:
    if "context" not in tensordict:
        raise InputError("these steps hold no `context`: ask the policy for its operators before collecting them")
    return [tensordict.get(key) for key in _OBSERVED]


def _features(model: LanguageModel, context: Tensor, keep: Tensor, count: Tensor, tokens: Tensor) -> Tensor:
    """[S, D] After each edit of a context. One that holds its edit already is not changed by it."""
    known = context[:, : int(keep.max())].tolist()
    rows = zip(known, keep.flatten().tolist(), tokens.tolist(), count.flatten().tolist(), strict=True)
    return model.features([before[:kept] + new[:added] for before, kept, new, added in rows], _BUDGET)
