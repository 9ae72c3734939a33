"""Copying the weights that are trained."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from llmenv.policies.lm.model import LanguageModel


def trained_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def frozen_copy(model: LanguageModel) -> LanguageModel:
    """A copy that shares the weights that are never trained. Nothing may take gradients through it."""
    return deepcopy(model, {id(weight): weight for weight in model.parameters() if not weight.requires_grad})


@torch.no_grad()
def copy_weights(source: dict[str, Tensor], model: nn.Module) -> None:
    for name, weight in trained_weights(model).items():
        weight.copy_(source[name])
