"""A language model as a player: it writes its moves in a private token env."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from llmenv.games import noise
from llmenv.games.errors import InputError
from llmenv.games.game import NO_MOVE, Game
from llmenv.games.games import Games
from llmenv.games.history import MARKS
from llmenv.games.starts import Starts
from llmenv.games.styles import Style
from llmenv.policies.lm.model import LanguageModel
from llmenv.policies.lm.policy import ModelPolicy
from llmenv.policies.lm.sampling import Sampling
from llmenv.transforms import AppendToken, LegalMask, MoveLimit, Prompt, TokenEnv
from llmenv.transforms.formats import find_style, make_format
from llmenv.transforms.vocabulary import Tokenizer


class Attempt(NamedTuple):
    """One try at a move."""

    tokens: list[int]
    """As sampled, with the one that ended the attempt."""
    move: int
    """Its code, or `NO_MOVE` if the attempt was rejected."""


class ModelPlayer:
    """Chooses whole moves with a causal LM. After `attempts` illegal ones in a row it resigns.

    `temperature`, `legal_only` and `attempts` may be changed between moves. When a transcript outgrows the
    model's context, the model is shown the current position as a new start.
    """

    on_host = True

    def __init__(
        self,
        model: Any,
        tokenizer: Tokenizer,
        game: Game,
        format: str | Style | None = None,
        *,
        temperature: float = 1.0,
        legal_only: bool = False,
        attempts: int = 5,
    ) -> None:
        self.model = model if isinstance(model, LanguageModel) else LanguageModel(model)
        self.tokenizer, self.game, self.style = tokenizer, game.to(self.model.device), find_style(game, format)
        self.temperature, self.legal_only, self.attempts = temperature, legal_only, attempts
        self._build(1)  # So that a tokenizer or a format that cannot work is refused now.

    def __call__(self, games: Games, mask: Tensor) -> Tensor:
        # Rows that are not to move may be over, so they borrow a position from one that is.
        rows = torch.where(mask, torch.arange(len(games), device=mask.device), mask.long().argmax()).cpu()
        for _ in self.steps(games.as_starts().take(rows), games.draw(), mask):
            pass
        return self.chosen().to(games.device)

    def try_moves(self, starts: Starts, keys: Tensor) -> list[list[Attempt]]:
        """The attempts made in each start, up to the first legal one. `keys` [N] seed the sampling."""
        attempts: list[list[Attempt]] = [[] for _ in range(len(starts))]
        tokens: list[list[int]] = [[] for _ in range(len(starts))]
        for td in self.steps(starts, keys):
            ended = (td["next", "moved"] | td["next", "illegal"]).squeeze(1)
            columns = torch.stack([td["done"].squeeze(1), td["action"], ended, self.chosen()], 1)
            for row, (done, token, ends, move) in enumerate(columns.tolist()):
                if not done:
                    tokens[row].append(token)
                if ends:
                    attempts[row].append(Attempt(tokens[row], move))
                    tokens[row] = []
        return attempts

    def steps(self, starts: Starts, keys: Tensor, mask: Tensor | None = None) -> Iterator[TensorDictBase]:
        """Make one move in each start under `mask` [N], and yield each step of the private `env`."""
        td = self.observe(starts)
        env, policy = self.env, self.policy
        env.append.attempts, policy.key = self.attempts, noise.mix(keys.to(env.device), 2)
        if (policy.sampling.temperature, policy.sampling.legal_only) != (self.temperature, self.legal_only):
            policy.sampling = Sampling(self.model, env.format.reader.lexicon, self.temperature, self.legal_only)
        if mask is not None:
            env.games.cut = ~mask.to(env.device)
            td["done"] = env.games.cut[:, None]
        while not td["done"].all():
            td = env.step(policy(td))
            yield td
            td = env.step_mdp(td)

    def observe(self, starts: Starts) -> TensorDictBase:
        """Put each start on a row of the private `env`, and return the prompts."""
        if len(starts) != len(self.env.games):
            self._build(len(starts))
        while True:
            try:
                self.env.use_starts(starts)
                return self.env.reset()
            except InputError:
                if not starts.length.any():
                    raise
                starts = starts.forgetting(starts.length >= 0.9 * starts.length.max())

    def chosen(self) -> Tensor:
        """[N] The move made on each row of the private env so far, or `NO_MOVE`."""
        games = self.env.games
        return torch.where(games.played > 0, games.moves[:, 0].long() // MARKS, NO_MOVE)

    def _build(self, rows: int) -> None:
        games = Games(self.game, rows, capacity=2, in_order=True)
        writing = make_format(games, self.tokenizer, self.style)
        append = AppendToken(games, writing.reader)
        stack = [MoveLimit(games, 1), append, Prompt(writing, self.model.max_context), LegalMask(append)]
        self.env = TokenEnv(games, stack)
        self.policy = ModelPolicy(self.model, self.env, temperature=self.temperature, legal_only=self.legal_only)
