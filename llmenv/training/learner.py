"""Gradient steps, in passes of bounded size, on one process or many."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from llmenv.games.errors import RunError
from llmenv.policies.lm.model import LanguageModel
from llmenv.policies.lm.sampling import Sampling
from llmenv.policies.lm.scoring import Scored, Steps
from llmenv.training.cluster import Cluster
from llmenv.training.models import blocks, copy_weights, trained_weights
from llmenv.training.optimizers import make_optimizers
from llmenv.training.settings import Optimizer

Loss = Callable[[Scored], dict[str, Tensor]]
"""Sums over the scored steps. `loss` is minimised, and the rest is reported."""


class Learner:
    """Trains the weights of `actor`, the model that plays.

    Under FSDP it trains a sharded copy instead, and `publish` refreshes the actor. Ranks sample different
    numbers of tokens, so they could not gather weights in step for each one.
    """

    def __init__(self, actor: LanguageModel, settings: Optimizer, cluster: Cluster) -> None:
        self.actor, self.settings, self.cluster = actor, settings, cluster
        self.model = _shard(actor) if settings.fsdp and cluster.size > 1 else actor
        self._run: nn.Module = self.model
        if cluster.size > 1 and self.model is actor:
            self._run = DistributedDataParallel(actor, broadcast_buffers=False)
        self.restart()

    def restart(self) -> None:
        """Forget the optimizer's moments, as a new phase has gradients of another size."""
        self.optimizers = make_optimizers(self.model, self.settings)

    def accumulate(
        self, steps: Steps, sampling: Sampling, trees: Sequence[int], loss: Loss, *, legality: bool = False
    ) -> dict[str, float]:
        """Set the gradient to that of the mean loss over these trees' steps on all ranks. Returns the means."""
        batches = steps.forest.batches(trees, self.settings.tokens_per_pass)
        (total,), (passes,) = self.cluster.sum([steps.count(trees)]), self.cluster.max([len(batches)])
        sums: dict[str, Tensor] = {}
        self.model.zero_grad()
        for number in range(int(passes)):
            # A rank that has run out repeats a tree at no weight, so that no other rank waits for it.
            real = number < len(batches)
            last, ddp = number == passes - 1, isinstance(self._run, DistributedDataParallel)
            with self._run.no_sync() if ddp and not last else nullcontext():  # type: ignore[operator]
                scored = steps.score(self._run, sampling, batches[number] if real else [0], legality=legality)
                parts = {name: value * real for name, value in loss(scored).items()}
                # The value head must get a gradient, if only zero: ranks wait for one for every weight.
                (parts["loss"] * (self.cluster.size / total) + 0 * scored.value.sum()).backward()
            sums = {name: sums.get(name, 0) + value.detach() for name, value in parts.items()}
        totals = self.cluster.sum([float(value) for value in sums.values()])
        return {name: value / total for name, value in zip(sums, totals, strict=True)}

    def step(self, lr: float, loss: float) -> float:
        """Apply the gradient, unless it or its `loss` is not finite. Returns its norm."""
        norm = float(_whole(nn.utils.clip_grad_norm_(self.model.parameters(), self.settings.max_grad_norm)))
        if not math.isfinite(loss + norm):
            raise RunError(f"the loss ({loss:.3g}) or its gradient ({norm:.3g}) is not finite: lower the learning rate")
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
        return norm

    @torch.no_grad()
    def publish(self) -> None:
        """Bring the actor up to date, and free the gradients."""
        self.model.zero_grad()
        if self.model is not self.actor:
            for name, weight in trained_weights(self.model).items():
                self.actor.get_parameter(name).copy_(_whole(weight))

    def snapshot(self) -> dict[str, Any]:
        """This rank's part of the weights and of the optimizer's state."""
        weights = trained_weights(self.model)
        states = {weight: state for optimizer in self.optimizers for weight, state in optimizer.state.items()}
        moments = {name: {k: _local(v) for k, v in states.get(weight, {}).items()} for name, weight in weights.items()}
        return {"weights": {name: _local(weight) for name, weight in weights.items()}, "moments": moments}

    def restore(self, snapshot: dict[str, Any]) -> None:
        weights = trained_weights(self.model)
        copy_weights({name: _like(weights[name], saved) for name, saved in snapshot["weights"].items()}, self.model)
        owners = {w: each for each in self.optimizers for group in each.param_groups for w in group["params"]}
        for name, weight in weights.items():
            if saved := snapshot["moments"][name]:
                owners[weight].state[weight] = {k: _like(weight, v) if v.ndim else v for k, v in saved.items()}
        self.publish()


def _shard(actor: LanguageModel) -> LanguageModel:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(actor.device.type, (torch.distributed.get_world_size(),))
    model = deepcopy(actor)
    for module in [*blocks(model), model]:
        fully_shard(module, mesh=mesh)
    if actor.bf16:
        for weight in actor.lm.parameters():  # Not the buffers: rotary frequencies need their precision.
            weight.data = weight.data.to(torch.bfloat16)
    return model


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _like(weight: Tensor, local: Tensor) -> Tensor:
    """The inverse of `_local`, for a tensor that is laid out like `weight`."""
    if not isinstance(weight, DTensor):
        return local
    return DTensor.from_local(local, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride())
