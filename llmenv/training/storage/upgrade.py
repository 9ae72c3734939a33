"""Bringing the checkpoints of earlier releases up to the current format."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict

from llmenv.games.starts import Starts
from llmenv.policies.lm.contexts import Contexts, Edits
from llmenv.prompting.reader import Reader

# Version 1 stored a transform under its place in the stack. Each is known by a field that no other has.
_COMPONENTS = {"seeds": "games", "lead": "score", "made": "move_limit", "reader": "append", "anchor": "prompt"}


def upgrade(version: int, state: dict[str, Any], pool_at: Callable[[int], Starts], reader: Reader) -> dict[str, Any]:
    """`pool_at` draws an iteration's starts, which version 1 did not store. `reader` is that of the run's env."""
    if version < 2:
        state = _from_version_1(state, pool_at)
    return _from_version_2(state, reader) if version < 3 else state


def _from_version_2(state: dict[str, Any], reader: Reader) -> dict[str, Any]:
    """The replies in progress are taken from the contexts, and read again."""
    env, collector = state["env"], state["collector"]
    append, prompt = env["append"], env["prompt"]
    base = prompt["base"]
    observation = TensorDict(collector["observation"], len(base))
    contexts = Contexts(len(base))
    contexts.load_state_dict(collector["contexts"])
    contexts.apply(Edits.read(observation))
    collector["contexts"] = contexts.state_dict()
    collector["observation"] = observation.exclude("keep", "count", "tokens").to_dict()

    tokens = torch.from_numpy(contexts.tokens).to(base.device).long()
    written = (prompt["length"] - base) * ~observation["done"][:, 0]
    reader.clear(torch.ones_like(base, dtype=torch.bool))
    for step in range(int(written.max())):
        reader.read(tokens.gather(1, (base + step).clamp(max=tokens.shape[1] - 1)[:, None])[:, 0], step < written)
    env["append"] = {"reader": reader.state_dict() | {"legal": append}, "attempts": append}
    none: list[list[Any]] = [[] for _ in base]
    conversations = prompt["format"].get("conversations", none)
    prompt["format"] = {"turn": {"conversations": conversations}, "prompts": prompt["format"].get("prompts", none)}
    return state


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
