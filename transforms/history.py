"""The moves so far, as a string in the observation."""

from tensordict import NonTensorData, NonTensorStack, TensorDictBase
from torchrl.data import Composite, NonTensor

from llmenv.games import history
from llmenv.games.env import reset_mask
from llmenv.games.games import Games
from llmenv.transforms.base import GameTransform


class History(GameTransform):
    """Writes each row's moves under the name of their notation: `td["san"]` is `"e4 e5 Nf3"` in chess.

    Strings make a step far slower, so the default stack leaves this out; `env.pgns()` needs none.
    """

    component = "history"
    state_fields = ("texts",)
    on_host = True

    def __init__(self, games: Games, notation: str | None = None) -> None:
        super().__init__(games)
        self.notation, self.key = games.game.notation(notation), notation or next(iter(games.game.notations))
        self.texts = [""] * len(games)

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        return self._write(next_tensordict, next_tensordict.get("moved").flatten().nonzero().flatten().tolist())

    def _reset(self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase) -> TensorDictBase:
        return self._write(tensordict_reset, reset_mask(self.games, tensordict).nonzero().flatten().tolist())

    def _write(self, td: TensorDictBase, rows: list[int]) -> TensorDictBase:
        for row, (_, line) in zip(rows, self.games.lines(rows), strict=True):
            self.texts[row] = " ".join(history.spell(line, self.notation))
        return td.set(self.key, NonTensorStack(*[NonTensorData(text, device=td.device) for text in self.texts]))

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        spec = NonTensor(shape=observation_spec.shape, device=observation_spec.device, example_data="e4")
        return observation_spec.set(self.key, spec)
