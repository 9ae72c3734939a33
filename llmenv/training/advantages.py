"""Rewards into advantages. Discounts apply once a move, however many tokens it takes."""

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.objectives.value import GAE

from llmenv.training.cluster import Cluster
from llmenv.training.settings import PPO

MAX_SURPRISE = 5.0
"""In nats. Beyond this, a rarer move earns no more."""


def legal_moves(data: TensorDictBase) -> Tensor:
    """[B, T] The steps that finished a legal move of the model's own."""
    return (data["next", "moved"] & ~data["next", "illegal"]).squeeze(2)


def add_variety_bonus(data: TensorDictBase, weight: float) -> None:
    """Pay legal moves for being unlikely. Rewarded for legality alone, a policy settles on a few safe moves."""
    bonus = weight * data["surprise"].clamp(max=MAX_SURPRISE) * legal_moves(data)
    data["next", "reward"] = data["next", "reward"] + bonus[..., None]


def estimate(data: TensorDictBase, settings: PPO) -> None:
    """Write `advantage` and `value_target` [B, T, 1]."""
    if settings.baseline == "value":
        data.update(_gae(data, settings.gamma, settings.lam))
        return
    # With no values and λ = 1, GAE gives the discounted return.
    zeros = torch.zeros_like(data["state_value"])
    returns = _gae(data.copy().update({"state_value": zeros, ("next", "state_value"): zeros}), settings.gamma, 1.0)
    whole = returns["advantage"][:, 0].view(-1, settings.group)
    advantage = (whole - whole.mean(1, keepdim=True)).view(-1, 1, 1).expand_as(zeros)
    data.update({"advantage": advantage, "value_target": returns["value_target"]})


def normalise(data: TensorDictBase, cluster: Cluster, *, centre: bool) -> None:
    """Scale the advantages by their spread over the valid steps of all ranks."""
    valid = data["advantage"].squeeze(2)[data["valid"]].double()
    count, total, squares = cluster.sum([len(valid), float(valid.sum()), float(valid.square().sum())])
    mean = total / count if centre else 0.0
    data["advantage"] = (data["advantage"] - mean) / (max(squares / count - mean**2, 0.0) ** 0.5 + 1e-6)


def _gae(data: TensorDictBase, gamma: float, lam: float) -> TensorDictBase:
    moved = data["next", "moved"]
    steps = data.select("state_value", *(("next", key) for key in ("state_value", "reward", "done", "terminated")))
    steps["steps_to_next_obs"] = moved.long()
    estimator = GAE(gamma=gamma, lmbda=torch.where(moved, lam, 1.0), value_network=None, vectorized=False, time_dim=1)
    return estimator(steps).select("advantage", "value_target")
