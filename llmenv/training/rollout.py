"""Collecting a batch of token steps."""

from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from llmenv.games.history import MARKS
from llmenv.policies.lm.contexts import Contexts, Edits
from llmenv.policies.lm.decoder import last_features
from llmenv.policies.lm.forest import Forest
from llmenv.policies.lm.policy import ModelPolicy
from llmenv.policies.lm.scoring import Steps, follow
from llmenv.transforms.env import TokenEnv

_OBSERVED = ("mask", "answering", "action", "action_log_prob", "state_value")
_FOLLOWING = ("reward", "done", "terminated", "moved", "illegal", "keep", "count", "tokens")


class Batch(NamedTuple):
    data: TensorDictBase
    """[B, T] The steps. `valid` is false where a row was idle. Where a legal `move` was finished, `surprise`
    is its −log p."""
    steps: Steps
    """The same steps, flattened and placed in trees of shared prefixes."""


class Rollouts:
    """Runs a policy in an env. The loop reads from the device once a step, to fetch the edits."""

    def __init__(self, env: TokenEnv, policy: ModelPolicy) -> None:
        self.env, self.policy = env, policy
        self.restart()

    def restart(self) -> None:
        """Start new games on every row."""
        self.td = self.env.reset()
        self.surprise = torch.zeros(len(self.env.games), device=self.env.device)  # Of the attempt so far.

    def episodes(self) -> Batch:
        """Play each row's game to its end."""
        return self._batch(*self.play(None))

    def window(self, length: int, budget: int) -> Batch:
        """Take `length` steps, with finished rows reset, and find the value after each step."""
        data, edits, contexts = self.play(length)
        batch = self._batch(data, edits, contexts)
        with torch.no_grad():
            features, which = self.policy.observe(Edits.read(self.td))
            last = self.policy.model.value(features).take(which)[:, None, None]
            values = torch.cat([data["state_value"][:, 1:], last], 1)
            # The policy never sees a truncated game's last observation, so it is scored here.
            cut = (data["next", "done"] & ~data["next", "terminated"]).squeeze(2)
            if cut.any():
                ends = _final_contexts(batch, cut.cpu().numpy())
                values[cut] = self.policy.model.value(last_features(self.policy.model, ends, budget))[:, None]
        data["next", "state_value"] = values
        return batch

    @torch.no_grad()
    def play(self, length: int | None) -> tuple[TensorDictBase, Edits, list[list[int]]]:
        """Returns [B, T] the steps, their edits, and the contexts from before the first."""
        env, policy, games, steps, edits = self.env, self.policy, self.env.games, list[TensorDictBase](), []
        policy.decoder.forget()
        contexts = [policy.decoder.contexts[row] for row in range(len(games))]
        with policy.model.autocast():  # Around the loop, so that weights are cast once.
            while len(steps) != length and (edit := Edits.read(self.td)).count.any():
                edits.append(edit)
                choices, ply = games.state.count, games.played.clamp(max=games.capacity)[:, None]
                td = env.step(policy(self.td, edit))
                played = games.moves.gather(1, ply).squeeze(1)
                steps.append(self._record(td, move=played // MARKS, choices=choices))
                self.td = env.step_mdp(td).exclude(*policy.out_keys)
                if length is not None:
                    self.td = env.restart(self.td)
        stacked = Edits(*(np.stack(parts, 1) for parts in zip(*edits, strict=True)))
        return torch.stack(steps, 1), stacked, contexts

    def _record(self, td: TensorDictBase, **more: Tensor) -> TensorDictBase:
        after = td.get("next")
        ended = (after.get("moved") | after.get("illegal")).squeeze(1)
        entries = {key: td.get(key) for key in _OBSERVED if key in td}
        entries |= {"valid": ~td.get("done").squeeze(1), "surprise": self.surprise, **more}
        # The token that ends a move is left out: its many forms say nothing about the move.
        spent = td.get("action_log_prob") * (td.get("answering").squeeze(1) if "answering" in td else 1)
        self.surprise = (self.surprise - spent) * ~ended
        return TensorDict(entries | {"next": after.select(*_FOLLOWING)}, td.batch_size, device=td.device)

    def _batch(self, data: TensorDictBase, edits: Edits, contexts: list[list[int]]) -> Batch:
        forest = Forest(forks=not self.policy.model.slow)
        flat = data.select("action", "mask", "answering", strict=False).flatten()
        return Batch(data, Steps(forest, flat, *follow(forest, edits, contexts)))

    def snapshot(self) -> dict[str, Any]:
        contexts = self.policy.decoder.contexts
        held = {"tokens": torch.from_numpy(contexts.tokens), "length": torch.from_numpy(contexts.length)}
        own = {"observation": self.td.to_dict(), "surprise": self.surprise, "key": self.policy.key}
        return {"env": self.env.snapshot(), "contexts": held, **own}

    def restore(self, snapshot: dict[str, Any]) -> None:
        self.env.restore(snapshot["env"])
        contexts: Contexts = self.policy.decoder.contexts
        contexts.tokens, contexts.length = (snapshot["contexts"][key].cpu().numpy() for key in ("tokens", "length"))
        self.td = TensorDict(snapshot["observation"], self.env.batch_size, device=self.env.device)
        self.surprise, self.policy.key = snapshot["surprise"], snapshot["key"]


def _final_contexts(batch: Batch, cut: np.ndarray) -> list[list[int]]:
    """The context after each step under `cut` [B, T]."""
    edits, steps = Edits.read(batch.data["next"].exclude("done")), batch.steps
    contexts = []
    for row, step in zip(*cut.nonzero(), strict=True):
        flat = row * cut.shape[1] + step
        before = steps.forest.trees[steps.tree[flat]].context(steps.node[flat])
        contexts.append(before[: edits.keep[row, step]] + edits.tokens[row, step, : edits.count[row, step]].tolist())
    return contexts
