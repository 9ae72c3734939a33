"""A policy stepping an env, and what is noted of each step."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from llmenv.games.history import MARKS
from llmenv.policies.lm.contexts import Edits
from llmenv.policies.lm.policy import ModelPolicy
from llmenv.policies.lm.sampling import constraints
from llmenv.policies.lm.scoring import follow
from llmenv.policies.lm.trie import PrefixTrie
from llmenv.training.collection.trajectory import Trajectory
from llmenv.transforms.env import TokenEnv

Step = dict[str, Tensor]
"""Fields of a `Trajectory`, the reward terms, and `edit`: the observation that followed, before any reset."""
_TERM = "reward/"
_EDIT = ("keep", "count", "tokens")
_FORCED_SHARE = 0.125  # Of the rows. Fewer are not worth a step of their own.


class Rollout:
    """Plans each pass on the host, to compute only what is new. That takes a read from the device a step.

    When games are played out under the mask, rows with one choice take a step of their own, without the model. Their
    tokens then join the next pass, so there are fewer passes, and the other rows have an idle step.
    """

    def __init__(self, env: TokenEnv, policy: ModelPolicy) -> None:
        self.env = env
        self.policy = policy
        self._terms = [key for key in env.reward_keys if isinstance(key, str) and key.startswith(_TERM)]
        self._prefix_free = env.format.reader.lexicon.prefix_free
        self.reset()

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
    def run(self, length: int | None) -> tuple[Trajectory, Tensor]:
        """Take `length` steps with resets, or else play every game out. Also returns [B, T, 2 + W] each `edit`."""
        decoder = self.policy.decoder
        decoder.invalidate()
        contexts = [decoder.contexts[row] for row in range(len(self.env.games))]
        fields, edits = self._play(length)
        shape = fields["action"].shape
        following = fields.pop("edit")
        if length is None and self.policy.sampling.legal_only:
            fields["value"] = _carry(
                fields["value"], fields["valid"] & ~_forced(fields["mask"], fields.get("answering"))
            )
        terms = {key.removeprefix(_TERM): fields.pop(key) for key in self._terms}
        terms["penalty"] = -self.env.append.penalty * fields["illegal"].float()
        trie = PrefixTrie(forks=not self.policy.model.slow)
        place = torch.from_numpy(follow(trie, edits, contexts))
        return Trajectory(trie=trie, place=place, terms=TensorDict(terms, shape), **fields, batch_size=shape), following

    @torch.no_grad()
    def values(self) -> Tensor:
        """[B] Of the observation that comes next."""
        features, inverse = self.policy.decoder.advance(Edits.read(self.observation))
        return self.policy.model.value(features).take(inverse)

    def _play(self, length: int | None) -> tuple[Step, list[Edits]]:
        """The steps' fields, stacked as [B, T], and the edit that each step acted on."""
        env, policy = self.env, self.policy
        steps: list[Step] = []
        edits = []
        # Other libraries' transforms would count the idle steps.
        skips = length is None and policy.sampling.legal_only and not policy.model.slow and env.built_in
        with policy.model.autocast():  # Around the loop, so that weights are cast once.
            while len(steps) != length and (edit := Edits.read(self.observation)).count.any():
                before = self.observation
                valid = ~before.get("done")[:, 0]
                forced = valid & _forced(*constraints(before)) if skips else None
                if forced is not None and forced.sum() >= _FORCED_SHARE * valid.sum():
                    edit = edit._replace(count=edit.count * forced.cpu().numpy())
                    step, after = self._step(policy.act_forced(before, edit), forced)
                    after = hold_edits(before, after, forced)
                else:
                    step, after = self._step(policy.act(before, edit), valid)
                self.observation = after if length is None else env.restart(after)
                steps.append(step)
                edits.append(edit)
        return stack(steps), edits

    def _step(self, td: TensorDictBase, valid: Tensor) -> tuple[Step, TensorDictBase]:
        """Hand the env the policy's output `td` on the `valid` [B] rows. Also returns the next observation."""
        env, games = self.env, self.env.games
        choices = games.state.count
        ply = games.played.clamp(max=games.capacity)[:, None]
        answering = td.get("answering")[:, 0] if "answering" in td else env.format.reader.answering()
        after = env.advance(td.copy().set("stepping", valid))
        step = {key: after.get(key)[:, 0] for key in ("reward", "done", "terminated", "moved", "illegal", *self._terms)}
        step |= {
            "action": td.get("action"),
            "log_prob": td.get("action_log_prob"),
            "value": td.get("state_value")[:, 0],
            "valid": valid,
            "choices": choices,
            "move": games.moves.gather(1, ply)[:, 0] // MARKS * step["moved"],
            "result": games.result(games.side),
            "episode_return": self.episode_return + step["reward"] * valid,
            "episode_length": self.episode_length + step["moved"],
            "edit": pack_edit(after),
        }
        if "mask" in td:
            step["mask"] = td.get("mask")
        if "answering" in td:
            step["answering"] = answering
        move_nll = self.move_nll - torch.where(valid if answering is None else valid & answering, step["log_prob"], 0)
        # A token that only ends a move is left out: its many forms say nothing about the move.
        step["move_nll"] = move_nll if self._prefix_free else self.move_nll
        self.move_nll = move_nll * ~(step["moved"] | step["illegal"])
        self.episode_return = step["episode_return"] * ~step["done"]
        self.episode_length = step["episode_length"] * ~step["done"]
        return step, after.select(*self.observation.keys(True, True), strict=False).exclude(*self.policy.out_keys)


def _forced(mask: Any, answering: Tensor | None) -> Tensor:
    """[...] Where the `mask` [..., K] leaves one token."""
    single = mask.sum(-1) == 1
    return single if answering is None else single & answering


def _carry(values: Tensor, known: Tensor) -> Tensor:
    """[B, T] At each step, the last of the `values` that is `known`, or 0."""
    last = (known * torch.arange(known.shape[1], device=known.device)).cummax(1).values
    return (values * known).gather(1, last)


def hold_edits(before: TensorDictBase, after: TensorDictBase, stepped: Tensor) -> TensorDictBase:
    """The observation `after` a step, in which rows outside `stepped` [B] still have the edit that they had."""
    return after.update({key: torch.where(stepped[:, None], after.get(key), before.get(key)) for key in _EDIT})


def pack_edit(td: TensorDictBase) -> Tensor:
    return torch.cat([td.get("keep"), td.get("count"), td.get("tokens")], 1)


def stack(steps: list[Step]) -> Step:
    return {name: torch.stack([step[name] for step in steps], 1) for name in steps[0]}
