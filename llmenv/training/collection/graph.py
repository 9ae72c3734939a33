"""A rollout whose whole token step is one graph: the model, sampling, the env's step and its resets."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from llmenv.games.stateful import Stateful
from llmenv.policies.lm.player import StaticPlayer
from llmenv.policies.lm.policy import ModelPolicy
from llmenv.policies.lm.sampler import Draw
from llmenv.policies.lm.static import StaticDecoder
from llmenv.prompting.formats.base import lengths
from llmenv.prompting.lexicon import Lexicon
from llmenv.training.collection.opponents import Opponents
from llmenv.training.collection.recording import Recording
from llmenv.training.collection.replay import Capture, Replay, cuda_graph, no_capture
from llmenv.training.collection.rollout import Rollout
from llmenv.transforms.compiling import compile_method
from llmenv.transforms.env import TokenEnv
from llmenv.transforms.opponent import Opponent

Step = dict[str, Any]
"""A draw, the outcome of the env's step, and its packed edits."""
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
        self.sampler.decoder = self.decoder = StaticDecoder(policy.model, len(env.games), 1)
        self.cycle = (env.format.chunk, *[1] * (_usual_tokens(env.format.reader.lexicon) - 1))
        self.token_step = compile_method(self._token_step, lambda: (self._captured_for[1], env.format.width))
        self.capture: Capture = partial(cuda_graph, env.device) if env.device.type == "cuda" else no_capture
        self.replay: Replay | None = None
        self.playing: Tensor = env.games.live
        self._settings = settings
        self._league = _league_state(env)
        self._captured_for: tuple[Any, object] = (None, None)

    @torch.no_grad()
    def values(self) -> Tensor:
        decoder = self.decoder
        decoder.cached = decoder.cached.minimum(decoder.length - 1)
        self._prefill(int((decoder.length - decoder.cached).max()))
        return self.policy.model.value(decoder.advance(1)[0])

    def _play(self, recording: Recording, length: int | None) -> None:
        self._load_contexts()
        replay = self._replay_for(restart=length is not None)
        replay.resume()
        steps: list[Step] = []
        while len(steps) < length if length else self._goes_on(len(steps)):
            steps += replay()
        replay.release()
        for step, packed in zip(steps, torch.stack([step["edits"] for step in steps]).cpu().numpy(), strict=True):
            edits = recording.add([Draw(**step["draw"])], step["outcome"], packed, 3 + self.env.format.width)
            self.policy.decoder.edit(edits)

    def _goes_on(self, steps: int) -> bool:
        return not steps or steps % CHECK_EVERY >= len(self.cycle) or bool(self.playing.any())

    def _replay_for(self, restart: bool) -> Replay:
        def cycle() -> list[Step]:
            return [self.token_step(width, restart) for width in self.cycle]

        starts, settings = self.env.games.starts, (restart, self.policy.sampling.temperature, self._settings())
        if self.replay is None or self._captured_for[0] is not starts or self._captured_for[1] != settings:
            self.replay = Replay(self.capture, cycle, self._state, self._load)
            self._captured_for = starts, settings
        return self.replay

    def _token_step(self, width: int, restart: bool) -> Step:
        draw = self.sampler.step(self.playing, self.observation.get("mask", None), width)
        outcome, packed, split = self._step_env(draw, draw.valid, draw.valid, restart)
        self.decoder.edit(packed[:, 1].long(), packed[:, 2].long(), packed[:, 3:split], packed[:, 2] > 0)
        self.playing = self.playing if restart else self.playing & ~outcome["done"]
        return {"draw": draw._asdict(), "outcome": outcome, "edits": packed}

    def _load_contexts(self) -> None:
        """The host's contexts are the ones that a checkpoint holds, and the weights have changed since the last run."""
        env, contexts = self.env, self.policy.decoder.contexts
        if (room := env.context_room(self.policy.model.max_context)) > self.decoder.capacity:
            self.sampler.decoder = self.decoder = StaticDecoder(self.policy.model, len(env.games), room)
            self.replay = None
        tokens, length = (torch.from_numpy(each).to(env.device) for each in (contexts.tokens, contexts.length))
        self.playing = torch.ones_like(env.games.cut)
        self.decoder.edit(torch.zeros_like(length), length, tokens, self.playing)
        if env.format.grows:
            self._prefill(int(self.decoder.length.max()))

    def _prefill(self, tokens: int) -> None:
        """Compute all but the last token of each context, of which at most so many `tokens` are new."""
        width = max(self.cycle[0], min(tokens, _PREFILL_BUDGET // len(self.env.games)))
        for _ in range(0, tokens - 1, width):
            self.decoder.advance(width, spare=1)

    def _state(self) -> dict[str, Any]:
        parts = {"env": self.env.step_state(), "decoder": self.decoder.state_dict(), "key": self.sampler.key}
        parts["league"] = {number: each.state_dict() for number, each in enumerate(self._league)}
        return parts | {"playing": self.playing, "observation": self.observation.to_dict()}

    def _load(self, state: dict[str, Any]) -> None:
        self.env.load_step_state(state["env"])
        self.decoder.load_state_dict(state["decoder"])
        self.sampler.key = state["key"]
        self.playing = state["playing"]
        self.observation = TensorDict(state["observation"], self.env.batch_size, device=self.env.device)
        for number, each in enumerate(self._league):
            each.load_state_dict(state["league"][number])


def _league_state(env: TokenEnv) -> list[Stateful]:
    """The parts of the model's frozen copies whose tensors a step reads and then replaces."""
    players = [each.player for each in env.transform if isinstance(each, Opponent)]
    leagues = [each.league for each in players if isinstance(each, Opponents) and each.league]
    copies = [each for league in leagues for each in league.players if isinstance(each, StaticPlayer)]
    return [part for each in copies for part in (each.decoder, each.format.reader)]


def _usual_tokens(lexicon: Lexicon) -> int:
    """In a move, with the one that ends it. Where words differ in length, short ones are played most."""
    return int(lengths(lexicon.spellings[:-1, 0]).median()) if lexicon.prefix_free else 3
