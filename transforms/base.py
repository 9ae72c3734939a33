"""What the transforms of the default stack have in common."""

from typing import Any

from torchrl.envs import Transform

from llmenv.games.games import Games
from llmenv.games.stateful import Stateful


class GameTransform(Transform, Stateful):
    """A transform that works on the `Games` of the env below it."""

    on_host = False
    """Whether a step reads tensors on the host, which rules out compiling."""

    def __init__(self, games: Games) -> None:
        super().__init__()
        self.games = games

    def __setattr__(self, name: str, value: Any) -> None:
        # Carried values change every step, and nn.Module's checks would cost more than computing them.
        if name in self.carried:
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"
