"""A language model as a player: a renderer and a generator."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llmenv.common.errors import RunError
from llmenv.games import noise
from llmenv.games.game import NO_MOVE, Game
from llmenv.games.games import Games
from llmenv.games.history import MARKS
from llmenv.games.player import Ask, BasePlayer, Reply
from llmenv.games.styles import Template
from llmenv.transforms.chat import Conversation, Message
from llmenv.transforms.formats import Renderer


class LanguagePlayer(BasePlayer):
    """Asks until a reply holds a legal move, in any spelling. After `attempts` without one it resigns."""

    on_host = True
    game: Game
    settings: tuple[str, ...] = ("temperature", "attempts", "strict")
    strict = False
    """Take only the format's own notation and markers, as the env does."""

    def __init__(self, renderer: Renderer, temperature: float, attempts: int) -> None:
        self.renderer = renderer
        self.game = renderer.game
        self.style = renderer.style
        self.notation = renderer.style.notation
        self.temperature = temperature
        self.attempts = attempts
        self._last: dict[int, tuple[str | None, list[int], Conversation]] = {}
        """By row: the origin and the moves of the game in which it last moved, and the conversation up to there."""

    @abstractmethod
    def ask(
        self, conversations: dict[int, Conversation], games: Games, mask: Tensor, keys: Tensor
    ) -> Iterator[tuple[int, Reply]]:
        """One try on each row under `mask`, as it finishes. The rows' `conversations` are given if they matter."""

    @abstractmethod
    def as_message(self, reply: Reply) -> Message: ...

    @property
    def tries(self) -> int:
        # At temperature 0, a retry that is told nothing would repeat the first.
        told = bool(getattr(self.style, "feedback", ""))
        return self.attempts if told or not self.deterministic else 1

    @property
    def deterministic(self) -> bool:
        return not self.temperature

    def __call__(self, games: Games, mask: Tensor) -> Tensor:
        moves, tried = self.choose(games, mask)
        if errors := [tried[row][-1].error for row in sorted(tried) if tried[row][-1].error]:
            raise RunError(f"a request to {self.name} failed: {errors[0]}")
        return moves

    def choose(self, games: Games, mask: Tensor) -> tuple[Tensor, dict[int, list[Reply]]]:
        rows = mask.nonzero().flatten().tolist()
        lines = dict(zip(rows, games.lines(rows), strict=True)) if self.renderer.converses else {}
        conversations = self._begin_turn(games, {row: self._earlier(row, *line) for row, line in lines.items()})
        tried: dict[int, list[Reply]] = defaultdict(list)
        for row, reply in self._converse(conversations, games, mask, games.draw()):
            tried[row].append(reply)
        last = {row: replies[-1] for row, replies in tried.items()}
        for row, (origin, line) in lines.items():
            moves = [entry // MARKS for entry in line] + [last[row].played]
            self._last[row] = (origin, moves, [*conversations[row], self.as_message(last[row])])
        moves = [last[row].played if row in last else NO_MOVE for row in range(len(games))]
        return torch.tensor(moves, device=games.device), tried

    def replies(self, games: Games, mask: Tensor, keys: Tensor) -> Iterator[tuple[int, Reply]]:
        rows = mask.nonzero().flatten().tolist() if self.renderer.converses else []
        return self._converse(self._begin_turn(games, {row: [] for row in rows}), games, mask, keys)

    def _converse(
        self, conversations: dict[int, Conversation], games: Games, mask: Tensor, keys: Tensor
    ) -> Iterator[tuple[int, Reply]]:
        """Each try. Rejected ones and their feedback are added to the `conversations`."""
        for attempt in range(self.attempts):
            if not mask.any():
                return
            # A try that would only repeat the first is not asked for, but it counts if the journal has it.
            ask: Ask = partial(self._ask_and_review, conversations) if attempt < self.tries else lambda *_: iter(())
            again = [False] * len(games)
            for row, reply in self._recall_or(ask, games, mask, noise.mix(keys, -attempt) if attempt else keys):
                again[row] = not (reply.played or reply.error)
                if again[row] and row in conversations:
                    conversations[row] = self.renderer.ask_again(games, row, conversations[row], self.as_message(reply))
                yield row, reply
            mask = torch.tensor(again, device=games.device)

    def _ask_and_review(
        self, conversations: dict[int, Conversation], games: Games, mask: Tensor, keys: Tensor
    ) -> Iterator[tuple[int, Reply]]:
        game = games.game
        for row, reply in self.ask(conversations, games, mask, keys):
            found = None if self.strict else NO_MOVE
            if not (self.strict or reply.move or reply.error or reply.unanswered):
                state = games.state.take(torch.tensor([row], device=games.device))
                if word := game.review(game.describe(state)[0], reply.answer, self.notation, False).move:
                    found = int(game.find_moves(state, [word], game.plain))
            yield row, reply._replace(lenient=found)

    def _begin_turn(self, games: Games, earlier: dict[int, Conversation]) -> dict[int, Conversation]:
        begun = self.renderer.ask(games, list(earlier), list(earlier.values())) if earlier else []
        return dict(zip(earlier, begun, strict=True))

    def _earlier(self, row: int, origin: str | None, line: list[int]) -> Conversation:
        """The row's conversation, if this game goes on from the player's last move in it."""
        known_origin, moves, conversation = self._last.get(row, (None, [], []))
        goes_on = origin == known_origin and len(line) - len(moves) in (0, 1)
        return conversation if goes_on and [entry // MARKS for entry in line[: len(moves)]] == moves else []

    def setup(self) -> dict[str, Any]:
        setup = {"format": self.renderer.name or "custom", "temperature": self.temperature, "legal_only": False}
        setup["attempts"] = self.tries
        return setup | ({"template": self.style.to_dict()} if isinstance(self.style, Template) else {})
