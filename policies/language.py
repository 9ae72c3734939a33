"""A language model as a player: a renderer and a generator."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from llmenv.common.errors import RunError
from llmenv.games import noise
from llmenv.games.game import NO_MOVE, Game
from llmenv.games.games import Games
from llmenv.games.player import BasePlayer, Reply
from llmenv.games.styles import Template
from llmenv.transforms.formats import Renderer


class LanguagePlayer(BasePlayer):
    """Asks for a move until the answer is legal. After `attempts` illegal ones in a row it resigns."""

    on_host = True
    game: Game
    settings: tuple[str, ...] = ("temperature", "attempts")

    def __init__(self, renderer: Renderer, temperature: float, attempts: int) -> None:
        self.renderer = renderer
        self.game = renderer.game
        self.style = renderer.style
        self.notation = renderer.style.notation
        self.temperature = temperature
        self.attempts = attempts

    @abstractmethod
    def ask(self, games: Games, mask: Tensor, keys: Tensor) -> Iterator[tuple[int, Reply]]:
        """One try on each row under `mask`, as it finishes."""

    @property
    def tries(self) -> int:
        return self.attempts if self.temperature else 1  # At 0, a retry would repeat the first.

    def __call__(self, games: Games, mask: Tensor) -> Tensor:
        moves, errors = self.choose(games, mask)
        if errors:
            raise RunError(f"a request to {self.name} failed: {errors[min(errors)]}")
        return moves

    def choose(self, games: Games, mask: Tensor) -> tuple[Tensor, dict[int, str]]:
        last = {row: replies[-1] for row, replies in self.replies(games, mask, games.draw())}
        moves = [last[row].move if row in last else NO_MOVE for row in range(len(games))]
        return torch.tensor(moves, device=games.device), {row: each.error for row, each in last.items() if each.error}

    def replies(self, games: Games, mask: Tensor, keys: Tensor) -> Iterator[tuple[int, list[Reply]]]:
        tried: dict[int, list[Reply]] = defaultdict(list)
        for attempt in range(self.attempts):
            if not mask.any():
                return
            again = [False] * len(games)
            for row, reply in self.ask(games, mask, noise.mix(keys, -attempt) if attempt else keys):
                tried[row].append(reply)
                again[row] = not (reply.move or reply.error or attempt + 1 == self.attempts)
                if not again[row]:
                    yield row, tried[row]
            mask = torch.tensor(again, device=games.device)

    def setup(self) -> dict[str, Any]:
        setup = {"format": self.renderer.name or "custom", "temperature": self.temperature, "legal_only": False}
        return setup | ({"template": asdict(self.style)} if isinstance(self.style, Template) else {})
