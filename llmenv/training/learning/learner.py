"""Gradient steps, in passes of bounded size, on one process or many."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from llmenv.common.errors import RunError
from llmenv.policies.lm.model import LanguageModel
from llmenv.policies.lm.packing import PackedRow
from llmenv.policies.lm.sampling import Sampling
from llmenv.policies.lm.scoring import Scored, Steps
from llmenv.policies.lm.weights import copy_weights, trained_weights
from llmenv.training.config.settings import OptimizerConfig
from llmenv.training.learning.models import blocks
from llmenv.training.learning.optimizers import FactorisedAdam, make_optimizers
from llmenv.training.world import World

Loss = Callable[[Scored], dict[str, Tensor]]
"""A function that returns named sums over the scored steps. `loss` is minimised, and the rest is logged."""


class Learner:
    """Trains the weights of `actor`, the model that plays.

    Under FSDP it trains a sharded copy instead, and `sync_weights` refreshes the actor. Ranks sample different
    numbers of tokens, so they could not gather weights in step for each one. If servers play instead, there is no
    copy: the actor itself is sharded, and all ranks must run it together.
    """

    def __init__(
        self,
        actor: LanguageModel,
        config: OptimizerConfig,
        world: World,
        features: Tensor | None = None,
        plays: bool = True,
    ) -> None:
        self.features = features
        self.actor = actor
        self.config = config
        self.world = world
        self.sharded = config.fsdp and world.size > 1
        self.plays = plays
        self.model = actor
        if self.sharded:
            self.model = _shard(deepcopy(actor) if plays else actor)
        if self.model is not actor and actor.bf16:
            for weight in actor.lm.parameters():  # Not the buffers: rotary frequencies need their precision.
                weight.data = weight.data.to(torch.bfloat16)
        self.reset_optimizers()

    def reset_optimizers(self) -> None:
        """Discard the optimizers' moments, since a new phase has gradients of another size."""
        self.optimizers = make_optimizers(self.model, self.config, self.features)

    def accumulate(
        self, steps: Steps, sampling: Sampling, trees: Sequence[int], loss: Loss, **extras: bool
    ) -> dict[str, float]:
        """Set the gradient to that of the mean loss over these trees' steps on all ranks. Returns the means.

        `extras` are the options of `Sampling.score`.
        """
        (total,) = self.world.sum([steps.count(trees)])
        scale = (self.world.size if self.sharded else 1) / total  # FSDP takes the mean of the ranks' gradients.
        sums: dict[str, Tensor] = {}

        def objective(real: bool, scored: Scored) -> Tensor:
            parts = {name: value * real for name, value in loss(scored).items()}
            sums.update({name: sums.get(name, 0) + value.detach() for name, value in parts.items()})
            return parts["loss"] * scale

        self.model.zero_grad()
        with self._sparse_embeddings():
            for real, rows in self._passes(steps, trees):
                steps.backward(sampling, rows, partial(objective, real), **extras)
        if self.world.size > 1 and not self.sharded:
            weights = trained_weights(self.model).values()
            for weight in weights:
                if weight.grad is None:  # Another rank may have used it.
                    weight.grad = torch.zeros_like(weight)
            self.world.sum_in_place([weight.grad for weight in weights if weight.grad is not None])
        totals = self.world.sum([float(value) for value in sums.values()])
        return {name: value / total for name, value in zip(sums, totals, strict=True)}

    @torch.no_grad()
    def score(self, steps: Steps, sampling: Sampling, trees: Sequence[int] | None = None) -> tuple[Tensor, Tensor]:
        """As `Steps.score_all`, by the model that learns, and for some `trees` only. Every rank must call this."""
        both = torch.zeros(len(steps.columns[0]), 2, device=self.model.device)
        for real, rows in self._passes(steps, steps.trees if trees is None else trees):
            scored = steps.score(sampling, rows)
            if real:
                both.index_copy_(0, scored.index, torch.stack([scored.log_prob, scored.value], 1))
        self.reshard()
        return both[:, 0], both[:, 1]

    def reshard(self) -> None:
        """Without a backward pass, FSDP keeps the outermost weights gathered, in place of those that are trained."""
        if self.sharded:
            self.model.reshard()  # type: ignore[operator]

    def _passes(self, steps: Steps, trees: Sequence[int]) -> list[tuple[bool, list[PackedRow]]]:
        """The rows of each pass, and whether it counts.

        Shards are gathered in every pass, so a rank that has run out repeats a tree.
        """
        batches = steps.batches(trees, self.config.tokens_per_pass)
        (passes,) = self.world.max([len(batches)]) if self.sharded else [max(1, len(batches))]
        spare = [(False, steps.batches([0], 1)[0]) for _ in range(len(batches), int(passes))]
        return [(True, rows) for rows in batches] + spare

    @contextmanager
    def _sparse_embeddings(self) -> Iterator[None]:
        """Use sparse gradients for large embeddings on a CPU, where dense ones cost more than a small model's pass.

        They stay sparse for an optimizer that takes them so, unless ranks must sum them.
        """
        if self.sharded or self.model.device.type != "cpu" or self.model.vocabulary_size <= self.config.tokens_per_pass:
            yield
            return
        with self.model.sparse_gradients():
            yield
        for optimizer in self.optimizers:
            stays = isinstance(optimizer, FactorisedAdam) and self.world.size == 1
            for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
                if weight.grad is not None and weight.grad.is_sparse:
                    weight.grad = weight.grad.coalesce() if stays else weight.grad.to_dense()

    def step(self, lr: float, loss: float, output_rate: float = 1.0) -> float:
        """Apply the gradient, unless it or its `loss` is not finite. Returns its norm.

        The output layer's learning rate is `output_rate` times `lr`.
        """
        gradients = [weight.grad for weight in self.model.parameters() if weight.grad is not None]
        gradients = [each.values() if each.is_sparse else each for each in gradients]
        norm = float(_whole(nn.utils.get_total_norm(gradients)))
        if not math.isfinite(loss + norm):
            raise RunError(f"the loss ({loss:.3g}) or its gradient ({norm:.3g}) is not finite: lower the learning rate")
        if norm > self.config.max_grad_norm:
            for gradient in gradients:
                gradient.mul_(self.config.max_grad_norm / norm)
        output = self.model.lm.get_output_embeddings().weight
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * output_rate if any(each is output for each in group["params"]) else lr
            optimizer.step()
        return norm

    @torch.no_grad()
    def sync_weights(self) -> None:
        """Bring the actor up to date, and free the gradients."""
        self.model.zero_grad()
        if self.model is not self.actor:
            for name, weight in trained_weights(self.model).items():
                self.actor.get_parameter(name).copy_(_whole(weight))

    @torch.no_grad()
    def whole_weights(self) -> dict[str, Tensor]:
        """The trained weights by name, not rounded as the actor's may be. Every rank must call this."""
        return {name: _whole(weight).cpu() for name, weight in trained_weights(self.model).items()}

    def copy_weights(self) -> dict[str, Tensor]:
        """As `whole_weights`, but no update changes them."""
        return {name: weight.detach().clone() for name, weight in self.whole_weights().items()}

    @contextmanager
    def using(self, weights: dict[str, Tensor]) -> Iterator[None]:
        """Give the model other whole `weights` for a while. This suits a few, such as an adapter's."""
        own = trained_weights(self.model)
        before = {name: weight.detach().clone() for name, weight in own.items()}
        copy_weights({name: _part(weight, weights[name]) for name, weight in own.items()}, self.model)
        try:
            yield
        finally:
            copy_weights(before, self.model)

    def state_dict(self) -> dict[str, Any]:
        """This rank's part of the weights and of the optimizer's state."""
        weights = trained_weights(self.model)
        states = {weight: state for optimizer in self.optimizers for weight, state in optimizer.state.items()}
        moments = {name: {k: _local(v) for k, v in states.get(weight, {}).items()} for name, weight in weights.items()}
        return {"weights": {name: _local(weight) for name, weight in weights.items()}, "moments": moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        weights = trained_weights(self.model)
        copy_weights({name: _like(weights[name], saved) for name, saved in state["weights"].items()}, self.model)
        owners = {w: each for each in self.optimizers for group in each.param_groups for w in group["params"]}
        for name, weight in weights.items():
            if saved := state["moments"][name]:
                owners[weight].state[weight] = {k: _like(weight, v) if v.ndim else v for k, v in saved.items()}
        self.sync_weights()


def _shard(model: LanguageModel) -> LanguageModel:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(model.device.type, (torch.distributed.get_world_size(),))
    for module in [*blocks(model), model]:
        fully_shard(module, mesh=mesh)
    return model


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _part(weight: Tensor, whole: Tensor) -> Tensor:
    """The inverse of `_whole`, for a tensor that is laid out like `weight`."""
    if not isinstance(weight, DTensor):
        return whole
    return distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None)


def _like(weight: Tensor, local: Tensor) -> Tensor:
    """The inverse of `_local`, for a tensor that is laid out like `weight`."""
    if not isinstance(weight, DTensor):
        return local
    return DTensor.from_local(local, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride())
