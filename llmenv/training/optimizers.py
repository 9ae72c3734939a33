"""Optimizers and learning-rate schedules."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from llmenv.training.settings import Optimizer, Schedule

_RAMP = 10  # Steps over which the rate rises from zero, while Adam's moments settle.


def rate(peak: float, schedule: Schedule, step: int, progress: float) -> float:
    """The learning rate at a `step`, when a share `progress` of the phase is done."""
    decay = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[schedule]
    return peak * min(1.0, (step + 1) / _RAMP) * max(decay, 0.02)


def make_optimizers(model: nn.Module, settings: Optimizer) -> list[torch.optim.Optimizer]:
    """AdamW for everything, or Muon for the matrices inside the layers and AdamW for the rest."""
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    inner = {name for name, weight in weights.items() if weight.ndim == 2 and any(map(str.isdigit, name.split(".")))}
    matrices = [weight for name, weight in weights.items() if name in inner]
    others: dict[str, Any] = {
        "params": [weight for name, weight in weights.items() if name not in inner],
        "weight_decay": 0.0,
    }
    options: dict[str, Any] = {"betas": (0.9, 0.99), "weight_decay": settings.weight_decay, "fused": True}
    if settings.name == "muon":
        return [Muon(matrices, settings.weight_decay), torch.optim.AdamW([others], **options)]
    return [torch.optim.AdamW([{"params": matrices}, others], **options)]


class Muon(torch.optim.Optimizer):
    """Momentum with orthogonalised updates, scaled so that AdamW's learning rate fits.

    `torch.optim.Muon` always iterates in bfloat16, which is many times slower on CPUs without it.
    """

    def __init__(self, matrices: list[nn.Parameter], weight_decay: float, momentum: float = 0.9) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                average = self.state[weight].setdefault("average", torch.zeros_like(weight))
                average.lerp_(weight.grad, 1 - group["momentum"])
                update = _orthogonalise(weight.grad.lerp(average, group["momentum"]))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.add_(update, alpha=-group["lr"] * 0.2 * max(weight.shape) ** 0.5)


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring every singular value near 1."""
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix) / matrix.norm().clamp(min=1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.T if tall else x
