"""A rollout whose whole token step is one graph: the model, sampling, the env's step and its resets."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from llmenv.games import noise
from llmenv.games.stateful import Stateful
from llmenv.policies.lm.contexts import Edits
from llmenv.policies.lm.policy import ModelPolicy
from llmenv.policies.lm.rival import StaticPlayer
from llmenv.policies.lm.static import StaticDecoder
from llmenv.training.collection.opponents import Opponents
from llmenv.training.collection.replay import Capture, Replay, cuda_graph, no_capture
from llmenv.training.collection.rollout import Rollout, Step, hold_edits, pack_edit, stack
from llmenv.transforms.compiling import compile_method
from llmenv.transforms.env import TokenEnv
from llmenv.transforms.formats.base import lengths
from llmenv.transforms.lexicon import Lexicon
from llmenv.transforms.opponent import Opponent

CHECK_EVERY = 24
"""Steps between looks at whether every game is over, when they are played out."""
_PREFILL_BUDGET = 2**16  # Tokens in one pass over the contexts that a rollout starts from.


class GraphRollout(Rollout):
    """Steps come in cycles: one that prefills a chunk of each row, then some that decode one token.

    A row whose context is not yet computed sits a step out, which changes none of its games. On CUDA, a cycle is
    captured and replayed until the pool of starts changes, or the result of `settings`: any plain values that a step
    branches on.
    """

    def __init__(self, env: TokenEnv, policy: ModelPolicy, settings: Callable[[], object] = tuple) -> None:
        env.check_compilable()
        super().__init__(env, policy)
        policy.sampling.compact = False
        self.decoder = StaticDecoder(policy.model, len(env.games), 1)
        self.cycle = (env.format.chunk, *[1] * (_usual_tokens(env.format.reader.lexicon) - 1))
        self.token_step = compile_method(self._token_step, lambda: (self._captured_for[1], env.format.width))
        self.capture: Capture = partial(cuda_graph, env.device) if env.device.type == "cuda" else no_capture
        self.replay: Replay | None = None
        self._settings = settings
        self._league = _league_state(env)
        self._captured_for: tuple[Any, object] = (None, None)

    @torch.no_grad()
    def values(self) -> Tensor:
        decoder = self.decoder
        decoder.cached = decoder.cached.minimum(decoder.length - 1)
        self._prefill(int((decoder.length - decoder.cached).max()))
        return self.policy.model.value(decoder.advance(1)[0])

    def _play(self, length: int | None) -> tuple[Step, list[Edits]]:
        self._load_contexts()
        replay = self._replay_for(restart=length is not None)
        replay.resume()
        steps: list[Step] = []
        while len(steps) < length if length else self._goes_on(len(steps)):
            steps += replay()
        replay.release()
        fields = _close_gaps(stack(steps))
        seen = fields.pop("seen").cpu().numpy()
        used = max(1, int((seen[:, :, 1] > 0).sum(1).max()))
        edits = [Edits(seen[:, step, 0], seen[:, step, 1], seen[:, step, 2:]) for step in range(used)]
        for edit in edits:
            self.policy.decoder.contexts.apply(edit)
        return {name: column[:, :used] for name, column in fields.items()}, edits

    def _goes_on(self, steps: int) -> bool:
        return not steps or steps % CHECK_EVERY >= len(self.cycle) or not self.observation.get("done").all()

    def _replay_for(self, restart: bool) -> Replay:
        def cycle() -> list[Step]:
            return [self.token_step(width, restart) for width in self.cycle]

        starts, settings = self.env.games.starts, (restart, self.policy.sampling.temperature, self._settings())
        if self.replay is None or self._captured_for[0] is not starts or self._captured_for[1] != settings:
            self.replay = Replay(self.capture, cycle, self._state, self._load)
            self._captured_for = starts, settings
        return self.replay

    def _token_step(self, width: int, restart: bool) -> Step:
        policy, before = self.policy, self.observation
        features, ready = self.decoder.advance(width)
        ready = ready & ~before.get("done")[:, 0]
        policy.key = torch.where(ready, noise.mix(policy.key, 1), policy.key)
        rows = torch.arange(len(ready), device=ready.device)
        action, log_prob = policy.sampling.sample(
            features, rows, noise.uniform(policy.key), before.get("mask", None), None
        )
        chosen = {"action": action, "action_log_prob": log_prob, "state_value": policy.model.value(features)[:, None]}
        step, after = self._step(before.copy().update(chosen), ready)
        changed = ready | step["done"]
        if restart:
            after = self.env.restart(after)
        self.observation = hold_edits(before, after, changed)
        self._apply(self.observation, changed)
        return step | {"seen": pack_edit(before)}

    def _apply(self, td: TensorDictBase, mask: Tensor) -> None:
        self.decoder.edit(td.get("keep")[:, 0].long(), td.get("count")[:, 0].long(), td.get("tokens"), mask)

    def _load_contexts(self) -> None:
        """The host's contexts are the ones that a checkpoint holds, and the weights have changed since the last run."""
        env, contexts = self.env, self.policy.decoder.contexts
        if (room := env.context_room(self.policy.model.max_context)) > self.decoder.capacity:
            self.decoder = StaticDecoder(self.policy.model, len(env.games), room)
            self.replay = None
        tokens, length = (torch.from_numpy(each).to(env.device) for each in (contexts.tokens, contexts.length))
        everyone = torch.ones_like(env.games.cut)
        self.decoder.edit(torch.zeros_like(length), length, tokens, everyone)
        padding = env.format.width - self.observation.get("tokens").shape[1]  # A new pool may have changed the width.
        self.observation = self.observation.select(*self.observation.keys(True, True)).set(
            "tokens", torch.nn.functional.pad(self.observation.get("tokens"), (0, padding))
        )
        self._apply(self.observation, everyone)
        if env.format.grows:
            self._prefill(int(self.decoder.length.max()))

    def _prefill(self, tokens: int) -> None:
        """Compute all but the last token of each context, of which at most so many `tokens` are new."""
        width = max(self.cycle[0], min(tokens, _PREFILL_BUDGET // len(self.env.games)))
        for _ in range(0, tokens - 1, width):
            self.decoder.advance(width, spare=1)

    def _state(self) -> dict[str, Any]:
        sums = {name: getattr(self, name) for name in ("move_nll", "episode_return", "episode_length")}
        parts = {"env": self.env.step_state(), "decoder": self.decoder.state_dict(), "key": self.policy.key}
        parts["league"] = {number: Stateful.state_dict(each) for number, each in enumerate(self._league)}
        return parts | {"sums": sums, "observation": self.observation.to_dict()}

    def _load(self, state: dict[str, Any]) -> None:
        self.env.load_step_state(state["env"])
        self.decoder.load_state_dict(state["decoder"])
        self.policy.key = state["key"]
        self.observation = TensorDict(state["observation"], self.env.batch_size, device=self.env.device)
        vars(self).update(state["sums"])
        for number, each in enumerate(self._league):
            Stateful.load_state_dict(each, state["league"][number])


def _league_state(env: TokenEnv) -> list[Stateful]:
    """The parts of the model's frozen copies whose tensors a step reads and then replaces."""
    players = [each.player for each in env.transform if isinstance(each, Opponent)]
    leagues = [each.league for each in players if isinstance(each, Opponents) and each.league]
    copies = [each for league in leagues for each in league.players if isinstance(each, StaticPlayer)]
    return [part for each in copies for part in (each.decoder, each.constraint._append)]


def _usual_tokens(lexicon: Lexicon) -> int:
    """In a move, with the one that ends it. Where words differ in length, short ones are played most."""
    return int(lengths(lexicon.spellings[:-1, 0]).median()) if lexicon.prefix_free else 3


def _close_gaps(fields: Step) -> Step:
    """Move each row's valid steps to its front, and blank the rest."""
    order = (~fields["valid"]).to(torch.uint8).argsort(dim=1, stable=True)
    rows = torch.arange(len(order), device=order.device)[:, None]
    valid = fields["valid"][rows, order]
    return {
        name: column[rows, order] * valid.view(*valid.shape, *[1] * (column.ndim - 2))
        for name, column in fields.items()
    }
