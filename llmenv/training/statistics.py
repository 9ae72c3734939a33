"""What a batch says about the policy."""

import math

import torch
from tensordict import TensorDictBase
from torch import Tensor

from llmenv.training.advantages import legal_moves
from llmenv.training.cluster import Cluster


def entropy(moves: Tensor) -> float:
    """In bits, of how often each move occurs."""
    shares = moves.unique(return_counts=True)[1].double() / max(1, len(moves))
    return abs(float((shares * shares.log2()).sum()))


def summarise(data: TensorDictBase, word_of_move: Tensor, cluster: Cluster) -> dict[str, float]:
    """Metrics over all ranks, before the variety bonus. The two on distinct moves are the main rank's."""
    valid, legal = data["valid"], legal_moves(data)
    sums = {
        "tokens": valid,
        "attempts": (data["next", "moved"] | data["next", "illegal"]).squeeze(2),
        "legal": legal,
        "reward": data["next", "reward"].squeeze(2) * valid,
        "surprise": data["surprise"] * legal,
        "choices": data["choices"] * legal,
    }
    total = dict(zip(sums, cluster.sum([float(each.sum()) for each in sums.values()]), strict=True))
    words = word_of_move[data["move"][legal].long().cpu()]
    return {
        "legal_rate": total["legal"] / max(1, total["attempts"]),
        "reward": total["reward"] / max(1, total["attempts"]),
        "variety": total["surprise"] / max(1, total["legal"]) / math.log(2),
        "distinct_moves": len(words.unique()),
        "move_entropy": entropy(words),
        "choices": total["choices"] / max(1, total["legal"]),
        "legal_moves": int(total["legal"]),
        "tokens": int(total["tokens"]),
    }


def explained_variance(data: TensorDictBase) -> float:
    target, value = (data[key].squeeze(2)[data["valid"]] for key in ("value_target", "state_value"))
    spread = float(torch.var(target, correction=0))
    return 1 - float(torch.var(target - value, correction=0)) / spread if spread > 0 else 0.0


def has_collapsed(metrics: dict[str, float]) -> bool:
    """Whether the moves played over a whole batch are far fewer than one position offers."""
    return metrics["legal_moves"] >= 32 and 2 ** metrics["move_entropy"] < metrics["choices"] / 3
