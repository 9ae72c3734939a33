"""State that is carried from one step to the next, in a form that can be saved."""

from dataclasses import replace
from typing import Any, ClassVar

from llmenv.games.state import State


class Stateful:
    """An object that names the attributes it carries: tensors, states, plain data, or other `Stateful`s."""

    carried: ClassVar[tuple[str, ...]] = ()

    def snapshot(self) -> dict[str, Any]:
        """The carried values as nested dicts. They are not copied: step again only after saving them."""
        values = {name: getattr(self, name) for name in self.carried}
        for name, value in values.items():
            if isinstance(value, Stateful):
                values[name] = value.snapshot()
            elif isinstance(value, State):
                values[name] = dict(vars(value))
        return values

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Take the values of a `snapshot` of an object that was built the same way."""
        for name in self.carried:
            current = getattr(self, name)
            if isinstance(current, Stateful):
                current.restore(snapshot[name])
            elif isinstance(current, State):
                setattr(self, name, replace(current, **snapshot[name]))
            else:
                setattr(self, name, snapshot[name])
