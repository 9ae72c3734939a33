"""The env in which one step is one token."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torchrl.envs import Compose, Transform, TransformedEnv

from llmenv.games.env import GameEnv
from llmenv.games.errors import InputError
from llmenv.games.games import Games
from llmenv.games.starts import Starts
from llmenv.games.stateful import Stateful
from llmenv.transforms.append import AppendToken
from llmenv.transforms.formats import Format
from llmenv.transforms.mask import LegalMask
from llmenv.transforms.prompt import Prompt
from llmenv.transforms.select import leaves, select


class TokenEnv(TransformedEnv):
    """A `GameEnv` under a stack of transforms that holds an `AppendToken` and a `Prompt`."""

    def __init__(self, games: Games, transforms: Sequence[Transform]) -> None:
        super().__init__(GameEnv(games), Compose(*transforms))
        self.games = games
        self._compiled: Any = None

    @property
    def format(self) -> Format:
        return self._find(Prompt).format

    @property
    def max_context(self) -> int | None:
        return self._find(Prompt).max_context

    @property
    def move_tokens(self) -> Tensor:
        """[K] The token id of each column of `mask`."""
        return torch.tensor(self.format.reader.lexicon.tokens).to(self.device)

    @property
    def legal_only(self) -> bool:
        """Whether observations hold a `mask`."""
        return any(isinstance(each, LegalMask) for each in self.transform)

    @property
    def append(self) -> AppendToken:
        return self._find(AppendToken)

    def fens(self) -> list[str]:
        """Each row's position as text: a FEN in chess."""
        return self.games.game.describe(self.games.state)

    def pgns(self) -> list[str]:
        """Each row's game as people save it: PGN in chess."""
        return self.games.export()

    def _repr_html_(self) -> str:
        return self.games._repr_html_()

    def use_starts(self, starts: Starts) -> None:
        """Draw games from another pool. Reset the env next; `tokens` may have a new width."""
        self.games.use(starts)
        self.format.use_starts()
        self._find(Prompt).check_starts()
        self.empty_cache()

    def restart(self, td: TensorDictBase) -> TensorDictBase:
        """An observation with the rows that are done in `td` reset. Off the CPU, it reads nothing back."""
        done = td.get("done")
        if self.games.compact and not done.any():
            return td
        fresh = self._reset(TensorDict({"_reset": done}, self.batch_size, device=self.device))
        return self._merge(done.squeeze(1), fresh, td)

    def compile_step(self, **options: Any) -> None:
        """Run `step` as one graph of `torch.compile`, with CUDA graphs on a GPU."""
        hosts = [type(each).__name__ for each in self.transform if getattr(each, "on_host", False)]
        if hosts or self.games.game.on_host:
            culprits = " and ".join(hosts or [f"the game {self.games.game.name}"])
            raise InputError(f"this env cannot be compiled, because {culprits} must run on the host here")
        if self.games.compact:
            raise InputError("a compiled step needs fixed shapes: build its Games with compact=False")
        mode = {"mode": "reduce-overhead"} if self.device.type == "cuda" else {}
        self._compiled = torch.compile(self._step_rows, **{"fullgraph": True, "dynamic": False, **mode, **options})

    def snapshot(self) -> dict[str, Any]:
        """What the games and the transforms carry from step to step."""
        return {str(number): part.snapshot() for number, part in enumerate(self._stateful())}

    def restore(self, snapshot: dict[str, Any]) -> None:
        for number, part in enumerate(self._stateful()):
            part.restore(snapshot.get(str(number), {}))

    def _stateful(self) -> list[Stateful]:
        return [self.games, *(each for each in self.transform if isinstance(each, Stateful))]

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        stepping = tensordict.get("_step", None)
        if stepping is not None:
            out = self._step_rows(tensordict)
            observed = out.select(*self.observation_keys).exclude("moved", "illegal")
            before = tensordict.select(*leaves(observed), strict=False)
            return out.update(self._merge(stepping.reshape(-1), observed, before))
        if self._compiled is None:
            return self._step_rows(tensordict)
        out = self._compiled(tensordict.select("action", *self.observation_keys, strict=False))
        if self.device.type == "cuda":  # The next replay of a CUDA graph overwrites its outputs.
            self.restore(tree_map_only(Tensor, Tensor.clone, self.snapshot()))
            return out.clone()
        return out

    def _step_rows(self, tensordict: TensorDictBase) -> TensorDictBase:
        return super()._step(tensordict)

    def _skip_tensordict(self, tensordict: TensorDictBase) -> TensorDictBase:
        """A step that leaves out every row. TorchRL's own would repeat the last flags and drop the token."""
        if "ready" in tensordict:  # The tokens have been read.
            return self.transform._step(tensordict, self.base_env._skip_tensordict(tensordict))
        return self._step(tensordict.copy().set("_step", torch.zeros_like(self.games.cut)))

    @staticmethod
    def _merge(mask: Tensor, new: TensorDictBase, old: TensorDictBase) -> TensorDictBase:
        kept = leaves(old)
        return old.copy().update({k: select(mask, v, kept[k]) if k in kept else v for k, v in leaves(new).items()})

    def _find(self, kind: type[Any]) -> Any:
        return next(each for each in self.transform if isinstance(each, kind))
