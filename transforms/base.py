"""What the transforms of the default stack have in common."""

from typing import Any

from torchrl.envs import Transform

from llmenv.games.games import Games
from llmenv.games.stateful import Stateful


class GameTransform(Transform, Stateful):
    """A transform that works on the `Games` of the env below it."""

    component = ""
    """Its key in `TokenEnv.state_dict`, if it has state."""
    on_host = False
    """Whether a step reads tensors on the host, which rules out compiling."""

    def __init__(self, games: Games) -> None:
        super().__init__()
        self.games = games

    def get_extra_state(self) -> dict[str, Any]:
        """How `nn.Module.state_dict` finds the `state_fields`."""
        return Stateful.state_dict(self)

    def set_extra_state(self, state: dict[str, Any]) -> None:
        Stateful.load_state_dict(self, state)

    def __setattr__(self, name: str, value: Any) -> None:
        # These change every step, and nn.Module's checks would cost more than computing them.
        if name in self.state_fields:
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"
