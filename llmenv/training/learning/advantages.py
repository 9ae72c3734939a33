"""Advantage estimation. Discounts apply once a move, however many tokens it takes."""

import torch
from tensordict import TensorDict
from torch import Tensor
from torchrl.objectives.value import GAE

from llmenv.training.collection.trajectory import Trajectory
from llmenv.training.config.settings import PPOConfig
from llmenv.training.world import World

MAX_MOVE_NLL = 5.0
"""In nats. Beyond this, a rarer move earns no more."""


def add_variety_bonus(trajectory: Trajectory, weight: float) -> None:
    """Pay legal moves for being unlikely. Rewarded for legality alone, a policy settles on a few safe moves."""
    if weight:
        trajectory.terms["variety"] = weight * trajectory.move_nll.clamp(max=MAX_MOVE_NLL) * trajectory.legal
        trajectory.reward = trajectory.reward + trajectory.terms["variety"]


def estimate(trajectory: Trajectory, config: PPOConfig) -> None:
    """Write `advantage` and `value_target`."""
    if config.baseline == "value":
        trajectory.advantage = _gae(trajectory, trajectory.value, trajectory.next_value, config.gamma, config.lam)
        trajectory.value_target = trajectory.advantage + trajectory.value
        return
    zeros = torch.zeros_like(trajectory.value)
    trajectory.value_target = _gae(trajectory, zeros, zeros, config.gamma, 1.0)  # The discounted return.
    returns = trajectory.value_target[:, 0].view(-1, config.group)
    trajectory.advantage = (returns - returns.mean(1, keepdim=True)).view(-1, 1).expand_as(zeros)


def normalise(trajectory: Trajectory, world: World, *, centre: bool) -> None:
    """Scale the advantages by their spread over the valid steps of all ranks."""
    valid = trajectory.advantage[trajectory.valid].cpu().double()
    count, total, squares = world.sum([len(valid), float(valid.sum()), float(valid.square().sum())])
    mean = total / count if centre else 0.0
    trajectory.advantage = (trajectory.advantage - mean) / (max(squares / count - mean**2, 0.0) ** 0.5 + 1e-6)


def _gae(trajectory: Trajectory, value: Tensor, next_value: Tensor, gamma: float, lam: float) -> Tensor:
    after = {
        "state_value": next_value,
        "reward": trajectory.reward,
        "done": trajectory.done,
        "terminated": trajectory.terminated,
    }
    columns = {"state_value": value, "steps_to_next_obs": trajectory.moved.long(), "next": after}
    steps = TensorDict(columns, value.shape).apply(lambda column: column[..., None])
    lmbda = torch.where(trajectory.moved[..., None], lam, 1.0)
    return GAE(gamma=gamma, lmbda=lmbda, value_network=None, vectorized=False, time_dim=1)(steps)["advantage"][..., 0]
