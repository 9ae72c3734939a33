"""A local language model as a player."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llmenv.common.errors import InputError
from llmenv.games import noise
from llmenv.games.game import Game
from llmenv.games.games import Games
from llmenv.games.player import Reply
from llmenv.games.starts import Starts
from llmenv.games.styles import Style
from llmenv.policies.generator import Request
from llmenv.policies.language import LanguagePlayer
from llmenv.policies.lm.generator import LocalGenerator
from llmenv.policies.lm.mass import move_probabilities
from llmenv.policies.lm.model import LanguageModel
from llmenv.policies.lm.sampling import Sampling
from llmenv.policies.lm.thought import Thought, ThoughtRecorder
from llmenv.transforms.append import AppendToken
from llmenv.transforms.chat import Conversation, Message
from llmenv.transforms.formats import Format, find_renderer
from llmenv.transforms.formats.transcript import UnspellableStart
from llmenv.transforms.mask import LegalMask
from llmenv.transforms.vocabulary import Tokenizer, vocabulary


class MoveConstraint:
    """One attempt a row, stopped, masked and read by the same parts as in the env."""

    def __init__(self, format: Format) -> None:
        self.format = format
        self.limit = format.reader.limit
        self._append = AppendToken(format.games, format.reader)
        self._mask = LegalMask(self._append)

    def begin(self, starts: Starts, max_context: int) -> list[list[int]]:
        """Put each start on a row, and return the prompts. A transcript that is too long gives way to its position."""
        try:
            self._fit(starts, max_context)
        except UnspellableStart:  # Then the model gets the end of the transcript, unless that has a header too.
            self._fit(starts, math.inf)
        tokens, counts = self.restart()
        rows = zip(tokens[:, : int(counts.max())].tolist(), counts.tolist(), strict=True)
        return [row[max(0, count + self.limit - max_context) : count] for row, count in rows]

    def restart(self) -> tuple[Tensor, Tensor]:
        """Begin an attempt in each game as it stands. Returns the prompts [B, W] and their lengths [B]."""
        games = self.format.games
        everyone = torch.ones_like(games.cut)
        self.format.reader.clear(everyone)
        self._append.list_moves(everyone)
        self.moves = torch.zeros_like(games.played)
        """[B] The legal move that each finished attempt spells, or `NO_MOVE`."""
        return self.format.opening(games.rows(everyone))

    def _fit(self, starts: Starts, limit: float) -> None:
        while True:
            self.format.games.use(starts)
            self.format.use_starts()
            if (needed := self.format.longest_opening + self.format.room) <= limit:
                return
            if not starts.length.any():
                raise InputError(f"the longest prompt and a move need {needed} tokens, but the context holds {limit}")
            starts = starts.without_history(starts.length >= 0.9 * starts.length.max())

    def allowed(self) -> tuple[Tensor, Tensor | None]:
        return self._mask.current(), self.format.reader.answering()

    def advance(self, token: Tensor, active: Tensor) -> Tensor:
        reading = self.format.reader.read(token, active)
        self.moves = torch.where(reading.ended, self._append.match(reading), self.moves)
        return reading.ended


class ModelPlayer(LanguagePlayer):
    """Chooses whole moves with a causal LM. After `attempts` illegal ones in a row it resigns.

    `temperature`, `legal_only` and `attempts` may be changed between moves. When a transcript outgrows the
    model's context, the model is shown the current position as a new start.
    """

    settings = (*LanguagePlayer.settings, "legal_only", "on_token", "on_thought")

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
        super().__init__(find_renderer(game.to(self.model.device), format), temperature, attempts)
        self.tokenizer = tokenizer
        self.legal_only = legal_only
        self.on_token: Callable[[Tensor, Tensor], None] | None = None
        """As in `LocalGenerator`."""
        self.on_thought: Callable[[Thought], None] | None = None
        """Shows a turn in a single game as it grows. Then used-up attempts are followed by legal-only ones."""
        if self.model.width > 256 and self.model.device.type == "cpu":
            self.batch = 64  # A large model's cache must fit in memory.
        self._build(1)  # So that a tokenizer, a format or a temperature that cannot work is refused now.

    @property
    def name(self) -> str:
        return self.model.lm.name_or_path or "model"

    def prompts(self, starts: Starts) -> list[list[int]]:
        if len(starts) != len(self.constraint.format.games):
            self._build(len(starts))
        return self.constraint.begin(starts, self.model.max_context)

    def ask(
        self, conversations: dict[int, Conversation], games: Games, mask: Tensor, keys: Tensor
    ) -> Iterator[tuple[int, Reply]]:
        # Rows that are not to move may be over, so they borrow a position from one that is.
        lenders = torch.where(mask, torch.arange(len(games), device=mask.device), mask.long().argmax()).cpu()
        prompts = self.prompts(games.as_starts().take(lenders))
        self.generator.sampling.legal_only = self.legal_only
        self.generator.on_token = self.on_token
        format = self.constraint.format
        rows = mask.nonzero().flatten().tolist()
        for row in conversations.keys() & rows:
            tokens = format.encode(conversations[row], self.model.max_context)
            if len(tokens) + format.room <= self.model.max_context:  # Otherwise it is asked afresh.
                prompts[row] = tokens
        completions = list(
            self.generator.generate(Request({row: prompts[row] for row in rows}, keys, self.temperature))
        )
        moves = self.constraint.moves.tolist()
        for row, completion in completions:
            text = format.reader.thought + completion.text
            word = self.renderer.read(text, opened=not self.renderer.reasoning)
            cut_off = completion.stop == "length" and word is None
            reply = Reply(
                text=text,
                answer=text.strip() if word is None else word,
                move=moves[row],
                unanswered="cut off" if cut_off else None,
                tokens=completion.tokens,
                prompt_tokens=completion.prompt_tokens,
                completion_tokens=completion.completion_tokens,
            )
            yield row, reply

    def as_message(self, reply: Reply) -> Message:
        return Message("assistant", self.renderer.opener * (not self.renderer.reasoning) + reply.text, reply.tokens)

    def legal_mass(self, starts: Starts) -> list[float] | None:
        """At temperature 0 it is the mass at temperature 1. After free reasoning there is no one distribution."""
        if self.renderer.reasoning:
            return None
        lexicon = self.generator.lexicon
        sampling = Sampling(self.model, lexicon, self.temperature or 1.0, legal_only=False)
        return [
            min(1.0, sum(each.values())) for each in move_probabilities(sampling, lexicon, starts, self.prompts(starts))
        ]

    def setup(self) -> dict[str, Any]:
        return super().setup() | {"legal_only": self.legal_only, "max_tokens": self.constraint.limit}

    def _converse(
        self, conversations: dict[int, Conversation], games: Games, mask: Tensor, keys: Tensor
    ) -> Iterator[tuple[int, Reply]]:
        converse = partial(super()._converse, conversations, games, mask)
        if self.on_thought is None:
            yield from converse(keys)
            return
        position = games.as_starts()
        self.prompts(position)
        opened = self.constraint.format.reader.thought
        recorder = ThoughtRecorder(position, self.renderer, self.generator, self.on_thought, opened)
        for legal_only in (True,) if self.legal_only else (False, True):
            tries = converse(keys)
            for _ in range(self.tries):
                with self.configured(legal_only=legal_only, on_token=recorder.note_token):
                    recorder.begin(legal_only)
                    row, reply = next(tries)
                recorder.end(reply)
                yield row, reply
                if reply.played:
                    return
            keys = noise.mix(keys, -self.attempts)

    def _build(self, rows: int) -> None:
        games = Games(self.game, rows, capacity=2, in_order=True)
        self.constraint = MoveConstraint(
            self.renderer.tokenize(games, vocabulary(self.tokenizer, self.model.stop_tokens))
        )
        self.generator = LocalGenerator(self.model, self.constraint.format.reader.lexicon, self.constraint, rows)
        self.generator.sampling.temperature = self.temperature
