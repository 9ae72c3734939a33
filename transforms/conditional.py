"""Applies any TorchRL transform only to the rows that moved."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from tensordict import NonTensorStack, TensorDictBase
from torch import Tensor
from torchrl.envs import Compose, Transform, VecNormV2

from llmenv.common.errors import InputError
from llmenv.transforms.select import leaves, select

Condition = str | tuple[str, ...] | Callable[[TensorDictBase], Tensor]


class Conditional(Compose):
    """Lets a forward transform take effect only on some rows of each step: by default, those that moved.

    On the other rows, entries that the transform creates keep their last value, and entries that it
    modifies pass through. The output has the same keys either way, and a reset always runs it.

    Args:
        transform: Any TorchRL transform that leaves actions alone.
        when: The key of a boolean entry of the step's output, or a function of that output.
        gather: Hand the transform the chosen rows alone, instead of choosing from its output. This keeps
            the other rows out of its statistics and spares their cost, but reads the mask on the host.
            The default is to gather for a `VecNormV2` that pools its rows. One that keeps statistics
            for each row has those of the skipped rows put back instead. A partial reset, too, leaves the
            other rows' statistics alone, and pooled ones do not learn from it.
    """

    def __init__(self, transform: Transform, when: Condition = "moved", *, gather: bool | None = None) -> None:
        super().__init__(transform)
        if any(each.in_keys_inv for each in transform.modules() if isinstance(each, Transform)):
            raise InputError(f"Conditional wraps forward transforms, but {transform} changes the action")
        norms = [each for each in transform.modules() if isinstance(each, VecNormV2) and each.stateful]
        self._per_row = [each for each in norms if not each.reduce_batch_dims]
        self._pooled = [each for each in norms if each.reduce_batch_dims]
        self.when, self.gather = when, bool(self._pooled) if gather is None else gather
        if self.gather and self._per_row:
            raise InputError("gather=True changes the batch size, so VecNormV2 needs reduce_batch_dims=True")
        self.on_host = self.gather
        self._created: set[Any] = set()
        self._started = False

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        mask, given = self._mask(next_tensordict), leaves(next_tensordict)
        run = self._run_on_chosen if self.gather and mask.ndim == 1 else self._run_on_all
        outputs = run(mask, tensordict, next_tensordict)
        for key in outputs.keys() | self._created:
            old = given[key] if key in given else tensordict.get(key, None)
            if key in outputs and old is None:  # A new reward, which no step carries over.
                old = torch.zeros_like(outputs[key])
            if old is not None:
                next_tensordict.set(key, select(mask, outputs[key], old) if key in outputs else old)
        return next_tensordict

    def _mask(self, td: TensorDictBase) -> Tensor:
        mask = self.when(td) if callable(self.when) else td.get(self.when, None)
        if mask is None or mask.dtype != torch.bool or mask.numel() != td.numel():
            raise InputError(f"when={self.when!r} must give one boolean for each row of the step's output")
        return mask.reshape(td.shape)

    def _run_on_all(self, mask: Tensor, td: TensorDictBase, next_td: TensorDictBase) -> dict[Any, Any]:
        with self._learning_only(mask):
            return leaves(super()._step(td, next_td.clone()))  # A copy, since a transform may write into its input.

    def _run_on_chosen(self, mask: Tensor, td: TensorDictBase, next_td: TensorDictBase) -> dict[Any, Any]:
        index = mask.nonzero().flatten()
        if not len(index):
            rewards = self.container.full_reward_spec.zero()
            return {key: zeros for key, zeros in leaves(rewards).items() if key not in next_td.keys(True)}
        outputs = leaves(super()._step(td[index], next_td[index]))
        source = (mask.cumsum(0) - 1).clamp(min=0)  # Skipped rows get a neighbour's, which `select` drops.
        return {
            key: value[source] if isinstance(value, Tensor) else NonTensorStack(*[value[n] for n in source.tolist()])
            for key, value in outputs.items()
        }

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        given, mask = set(leaves(tensordict_reset)), tensordict.get("_reset", None)
        with ExitStack() as guards:
            if mask is not None and self._started:
                guards.enter_context(self._learning_only(mask.reshape(tensordict_reset.shape)))
                for norm in self._pooled:
                    if not norm.frozen:
                        guards.callback(norm.freeze().unfreeze)
            tensordict_reset = super()._reset(tensordict, tensordict_reset)
        first = not self._started
        self._created = set(leaves(tensordict_reset)) - given
        self._started = True
        for norm in self._per_row if first else ():
            # Stock `VecNormV2` counts once for all rows, but here each row learns at its own pace.
            state = norm.get_extra_state()
            for key in [key for key in state if key.startswith("count")]:
                state[key] = state[key].expand_as(state[key.replace("count", "loc", 1)]).clone()
            norm.set_extra_state(state)
        return tensordict_reset

    @contextmanager
    def _learning_only(self, mask: Tensor) -> Iterator[None]:
        """Afterwards, put back the statistics that the rows outside `mask` keep for themselves."""
        statistics = [(each, each.clone()) for norm in self._per_row for each in norm.get_extra_state().values()]
        yield
        for current, before in statistics:
            current.copy_(select(mask, current, before))
