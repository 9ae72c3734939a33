"""Optimizers and learning-rate schedules."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from llmenv.policies.lm.model import LanguageModel, multiplies_bf16
from llmenv.training.config.settings import OptimizerConfig, Schedule

_BETAS = (0.9, 0.99)
_SHARED_RATE = 0.5  # A factorised embedding moves by several vectors at once.
_RAMP = 10  # Steps over which the rate rises from zero, while Adam's moments settle.


def learning_rate(peak: float, schedule: Schedule, step: int, progress: float) -> float:
    """The learning rate at a `step`, when a share `progress` of the phase is done."""
    decay = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[schedule]
    return peak * min(1.0, (step + 1) / _RAMP) * max(decay, 0.02)


def make_optimizers(
    model: LanguageModel, config: OptimizerConfig, features: Tensor | None = None
) -> list[torch.optim.Optimizer]:
    """AdamW for everything, or Muon for the matrices inside the layers and AdamW for the rest.

    With the tokens' `features` [V, F], the input and output embeddings get a `FactorisedAdam`.
    """
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    factorised = []
    if features is not None and not config.fsdp:
        tables = {layer.weight for layer in (model.lm.get_input_embeddings(), model.lm.get_output_embeddings())}
        factorised = [FactorisedAdam(weight, features) for weight in weights.values() if weight in tables]
        weights = {name: weight for name, weight in weights.items() if weight not in tables}
    inner = {name for name, weight in weights.items() if weight.ndim == 2 and any(map(str.isdigit, name.split(".")))}
    matrices = [weight for name, weight in weights.items() if name in inner]
    rest = [weight for name, weight in weights.items() if name not in inner]
    output = model.lm.get_output_embeddings().weight  # It has a group to itself, whose rate can differ.
    groups = ([weight for weight in rest if weight is not output], [weight for weight in rest if weight is output])
    others: list[dict[str, Any]] = [{"params": group, "weight_decay": 0.0} for group in groups if group]
    options: dict[str, Any] = {"betas": _BETAS, "weight_decay": config.weight_decay, "fused": True}
    if config.name == "muon":
        dtype = torch.bfloat16 if multiplies_bf16(model.device) else torch.float32
        return [Muon(matrices, config.weight_decay, dtype), torch.optim.AdamW(others, **options), *factorised]
    return [torch.optim.AdamW([{"params": matrices}, *others], **options), *factorised]


class FactorisedAdam(torch.optim.Optimizer):
    """Moves an embedding as Adam would if each token were the sum of its own vector and one for each of its features.

    What one token learns thus reaches those like it, and the model stays a plain one with a single table.
    """

    def __init__(self, embedding: nn.Parameter, features: Tensor) -> None:
        super().__init__([embedding], {"lr": 0.0})
        self.features = pad(features, (0, 0, 0, len(embedding) - len(features))).to(embedding.device)
        self.rows = self.features.any(1).nonzero().flatten()

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        (weight,) = group["params"]
        size, count = len(weight), self.features.shape[1]
        state = self.state[weight]
        if not state:
            state.update(step=torch.zeros(()), mean=weight.new_zeros(size + count, weight.shape[1]))
            state["square"] = torch.zeros_like(state["mean"])
        state["step"] += 1
        # A row that has never had a gradient would not move, and most of a large vocabulary never has one.
        touched, values = _rows_of(weight.grad)
        used = state["square"][:size, 0].index_fill(0, touched, 1).nonzero().flatten()
        own = values.new_zeros(len(used), values.shape[1]).index_copy_(0, torch.searchsorted(used, touched), values)
        rows = torch.cat([used, torch.arange(size, size + count, device=used.device)])
        gradient = torch.cat([own, self.features[touched].T @ values])
        state["mean"][rows] = mean = state["mean"][rows].lerp_(gradient, 1 - _BETAS[0])
        state["square"][rows] = square = state["square"][rows].lerp_(gradient.square(), 1 - _BETAS[1])
        mean, square = (each / (1 - beta ** state["step"]) for each, beta in zip((mean, square), _BETAS, strict=True))
        own, shared = (mean / (square.sqrt() + 1e-8)).split([len(used), count])
        weight.index_add_(0, used, own, alpha=-_SHARED_RATE * group["lr"])
        weight.index_add_(0, self.rows, self.features[self.rows] @ shared, alpha=-_SHARED_RATE * group["lr"])


def _rows_of(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """[N] The rows that a gradient has, and [N, D] their values. `to_sparse` would take far longer."""
    if gradient.is_sparse:
        return gradient.indices()[0], gradient.values()
    rows = gradient.norm(dim=1).nonzero().flatten()
    return rows, gradient[rows]


class Muon(torch.optim.Optimizer):
    """Momentum with orthogonalised updates, scaled so that AdamW's learning rate fits.

    `torch.optim.Muon` always iterates in bfloat16, which is many times slower on CPUs without it.
    """

    def __init__(self, matrices: list[nn.Parameter], weight_decay: float, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay, "momentum": _BETAS[0]})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                    average.lerp_(weight.grad, 1 - group["momentum"])
                    by_shape[weight.shape].append((weight, weight.grad.lerp(average, group["momentum"])))
            for shape, pairs in by_shape.items():
                updates = _orthogonalise(torch.stack([direction for _, direction in pairs]).to(self.dtype))
                for (weight, _), update in zip(pairs, updates, strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.add_(update, alpha=-group["lr"] * 0.2 * max(shape) ** 0.5)


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring every singular value of each of `matrices` [N, H, W] near 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices.mT if tall else matrices) / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x
