"""Bringing the checkpoints of earlier releases up to the current format."""

from collections.abc import Callable
from typing import Any

import torch

from llmenv.games.starts import Starts

# Version 1 stored a transform under its place in the stack. Each is known by a field that no other has.
_COMPONENTS = {"seeds": "games", "lead": "score", "made": "move_limit", "reader": "append", "anchor": "prompt"}


def upgrade(version: int, state: dict[str, Any], pool_at: Callable[[int], Starts]) -> dict[str, Any]:
    """`pool_at` draws an iteration's starts, which version 1 did not store."""
    return _from_version_1(state, pool_at) if version == 1 else state


def _from_version_1(state: dict[str, Any], pool_at: Callable[[int], Starts]) -> dict[str, Any]:
    parts = state["parts"]
    rollouts = parts["rollouts"]
    env = {name: saved for saved in rollouts["env"].values() for field, name in _COMPONENTS.items() if field in saved}
    env["prompt"]["format"] = {}
    if iterations := state["progress"]["iterations"]:
        pool = pool_at(iterations - 1)
        env["starts"] = pool.to_dict() | {"drawn": len(pool)}
    frozen = parts["frozen"]
    return {
        "progress": state["progress"],
        "learner": parts["learner"],
        "env": env,
        "collector": {
            "observation": rollouts["observation"],
            "contexts": rollouts["contexts"],
            "key": rollouts["key"],
            "move_nll": rollouts["surprise"],
            "episode_return": torch.zeros_like(rollouts["surprise"]),
            "episode_length": env["move_limit"]["made"],
        },
        "ppo": {"reference": frozen.get("reference")},
        "opponents": {"copies": [frozen["opponent"]] if "opponent" in frozen else [], "active": 1, "tally": [0, 0]},
        "warmup": {},
    }
