"""Steps that replace their state with new tensors, recorded once and replayed on fixed buffers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Work = Callable[[], None]
Capture = Callable[[Work], Work]
"""Records some work, and gives the function that replays it."""


def no_capture(work: Work) -> Work:
    return work


def cuda_graph(device: torch.device, work: Work) -> Work:
    """Torch's default stream for captures lies on whichever device was current at the process's first one."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
        work()
    return graph.replay


class Replay:
    """Call it to do `work`, between `resume` and `release`.

    `save` gives all the state that the work changes, as nested dicts of tensors, and `load` takes it. Whatever else
    the work reads must keep its place in memory.
    """

    def __init__(
        self, capture: Capture, work: Callable[[], Any], save: Callable[[], Any], load: Callable[[Any], None]
    ) -> None:
        self._capture = capture
        self._work = work
        self._save = save
        self._load = load
        self._buffers = _clone(save())
        self._result: Any = None
        self._replay: Work | None = None

    def __call__(self) -> Any:
        if self._replay is not None:
            self._replay()
            return _clone(self._result)
        self._run()  # Compiles, which a capture must not meet. It has the same inputs, so the same guards hold.
        result = self._result
        self._replay = self._capture(self._run)
        return result

    def _run(self) -> None:
        self._result = _clone(self._work())  # Parts of it may be buffers, which are about to change.
        self.resume()
        torch.clear_autocast_cache()  # Inside a caller's autocast, a capture would read casts that are later freed.

    def resume(self) -> None:
        """Move the current state into the buffers."""
        _copy(_clone(self._save()), self._buffers)  # One buffer's new value may be another's old one.
        self._load(self._buffers)

    def release(self) -> None:
        """Leave the state in tensors that no replay will overwrite."""
        self._load(_clone(self._buffers))


def _clone(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _clone(value) for name, value in state.items()}
    if isinstance(state, list):
        return list(map(_clone, state))
    return state.clone() if isinstance(state, Tensor) else state


def _copy(source: Any, target: Any) -> None:
    if isinstance(target, dict):
        for name, value in target.items():
            _copy(source[name], value)
    elif isinstance(target, Tensor):
        target.copy_(source)
