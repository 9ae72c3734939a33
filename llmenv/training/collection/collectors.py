"""Collectors run a policy in an env, and yield a `Trajectory`."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from llmenv.games.history import MARKS
from llmenv.policies.lm.contexts import Edits
from llmenv.policies.lm.policy import ModelPolicy
from llmenv.policies.lm.scoring import follow
from llmenv.policies.lm.trie import PrefixTrie
from llmenv.training.collection.trajectory import Trajectory
from llmenv.transforms.env import TokenEnv

_TERM = "reward/"


class Collector(ABC):
    """Its loop reads from the device once a step, to fetch the edits."""

    def __init__(self, env: TokenEnv, policy: ModelPolicy) -> None:
        self.env = env
        self.policy = policy
        self._terms = [key for key in env.reward_keys if isinstance(key, str) and key.startswith(_TERM)]
        self._prefix_free = env.format.reader.lexicon.prefix_free
        self.reset()

    @abstractmethod
    def collect(self, seed: int) -> Trajectory:
        """One iteration's steps."""

    def reset(self) -> None:
        """Start new games on every row."""
        self.observation = self.env.reset()
        self.move_nll = self.episode_return = torch.zeros(len(self.env.games), device=self.env.device)
        self.episode_length = torch.zeros_like(self.env.games.played)

    def state_dict(self) -> dict[str, Any]:
        return {
            "observation": self.observation.to_dict(),
            "contexts": self.policy.decoder.contexts.state_dict(),
            "key": self.policy.key,
            "move_nll": self.move_nll,
            "episode_return": self.episode_return,
            "episode_length": self.episode_length,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.observation = TensorDict(state["observation"], self.env.batch_size, device=self.env.device)
        self.policy.decoder.contexts.load_state_dict(state["contexts"])
        self.policy.key = state["key"]
        self.move_nll = state["move_nll"]
        self.episode_return = state["episode_return"]
        self.episode_length = state["episode_length"]

    @torch.no_grad()
    def _rollout(self, length: int | None) -> tuple[Trajectory, list[TensorDictBase]]:
        """Take `length` steps with resets, or else play every game out. Also returns the env's output of each step."""
        env, policy = self.env, self.policy
        policy.decoder.invalidate()
        contexts = [policy.decoder.contexts[row] for row in range(len(env.games))]
        steps: list[dict[str, Tensor]] = []
        edits = []
        outputs = []
        with policy.model.autocast():  # Around the loop, so that weights are cast once.
            while len(steps) != length and (edit := Edits.read(self.observation)).count.any():
                choices = env.games.state.count
                ply = env.games.played.clamp(max=env.games.capacity)[:, None]
                td = env.step(policy.act(self.observation, edit))
                steps.append(
                    self._record(td) | {"choices": choices, "move": env.games.moves.gather(1, ply)[:, 0] // MARKS}
                )
                edits.append(edit)
                outputs.append(td.get("next"))
                self.observation = env.step_mdp(td).exclude(*policy.out_keys)
                if length is not None:
                    self.observation = env.restart(self.observation)
        fields = {name: torch.stack([step[name] for step in steps], 1) for name in steps[0]}
        shape = fields["action"].shape
        terms = {key.removeprefix(_TERM): fields.pop(key) for key in self._terms}
        terms["penalty"] = -env.append.penalty * fields["illegal"].float()
        trie = PrefixTrie(forks=not policy.model.slow)
        place = torch.from_numpy(follow(trie, edits, contexts))
        return Trajectory(trie=trie, place=place, terms=TensorDict(terms, shape), **fields, batch_size=shape), outputs

    def _record(self, td: TensorDictBase) -> dict[str, Tensor]:
        after = td.get("next")
        step = {key: after.get(key)[:, 0] for key in ("reward", "done", "terminated", "moved", "illegal", *self._terms)}
        step |= {
            "action": td.get("action"),
            "log_prob": td.get("action_log_prob"),
            "value": td.get("state_value")[:, 0],
            "valid": ~td.get("done")[:, 0],
            "result": self.env.games.result(self.env.games.side),
            "episode_return": self.episode_return + step["reward"],
            "episode_length": self.episode_length + step["moved"],
        }
        if "mask" in td:
            step["mask"] = td.get("mask")
        if "answering" in td:
            step["answering"] = td.get("answering")[:, 0]
        move_nll = self.move_nll - step["log_prob"] * step.get("answering", 1)
        # A token that only ends a move is left out: its many forms say nothing about the move.
        step["move_nll"] = move_nll if self._prefix_free else self.move_nll
        self.move_nll = move_nll * ~(step["moved"] | step["illegal"])
        self.episode_return = step["episode_return"] * ~step["done"]
        self.episode_length = step["episode_length"] * ~step["done"]
        return step


class GroupCollector(Collector):
    """Plays each start `group` times, in neighbouring rows, to the end of the episode."""

    def __init__(self, env: TokenEnv, policy: ModelPolicy, group: int) -> None:
        super().__init__(env, policy)
        self.group = group

    def collect(self, seed: int) -> Trajectory:
        # Rows with one seed draw the same start, and the same random replies.
        self.env.games.seed([seed + row // self.group for row in range(len(self.env.games))])
        self.reset()
        return self._rollout(None)[0]


class WindowCollector(Collector):
    """Takes `length` steps. Finished rows start anew, and the others go on in the next window."""

    def __init__(self, env: TokenEnv, policy: ModelPolicy, length: int, tokens_per_pass: int) -> None:
        super().__init__(env, policy)
        self.length = length
        self.tokens_per_pass = tokens_per_pass

    @torch.no_grad()
    def collect(self, seed: int) -> Trajectory:
        trajectory, outputs = self._rollout(self.length)
        model = self.policy.model
        features, inverse = self.policy.decoder.advance(Edits.read(self.observation))
        values = torch.cat([trajectory.value[:, 1:], model.value(features).take(inverse)[:, None]], 1)
        # The policy never sees a truncated game's last observation, so it is scored here.
        cut = trajectory.done & ~trajectory.terminated
        if cut.any():
            contexts = [_context_after(trajectory, outputs[step], row, step) for row, step in cut.nonzero().tolist()]
            values[cut] = model.value(model.features(contexts, self.tokens_per_pass))
        trajectory.next_value = values
        return trajectory


def _context_after(trajectory: Trajectory, output: TensorDictBase, row: int, step: int) -> list[int]:
    keep, count = (int(output.get(key)[row]) for key in ("keep", "count"))
    before = trajectory.trie.context(*trajectory.place[row, step].tolist())
    return before[:keep] + output.get("tokens")[row, :count].tolist()
