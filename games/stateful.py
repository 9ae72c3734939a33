"""A mixin that saves and restores an object's state."""

from dataclasses import replace
from typing import Any, ClassVar

from llmenv.games.state import State


class Stateful:
    """An object that names the attributes to save: tensors, states, plain data, or other `Stateful`s.

    The names are keys in checkpoints, so a change to them needs a step in `training/storage/upgrade.py`.
    """

    state_fields: ClassVar[tuple[str, ...]] = ()

    def state_dict(self) -> dict[str, Any]:
        """The values as nested dicts. They are not copied."""
        values = {name: getattr(self, name) for name in self.state_fields}
        for name, value in values.items():
            if isinstance(value, Stateful):
                values[name] = value.state_dict()
            elif isinstance(value, State):
                values[name] = dict(vars(value))
        return values

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the values of an object that was built the same way."""
        for name in self.state_fields:
            current = getattr(self, name)
            if isinstance(current, Stateful):
                current.load_state_dict(state[name])
            elif isinstance(current, State):
                setattr(self, name, replace(current, **state[name]))
            else:
                setattr(self, name, state[name])
