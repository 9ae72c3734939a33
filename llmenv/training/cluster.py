"""The processes of a run: one, or one a device under `torchrun` or `accelerate launch`."""

import os
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from llmenv.catalog import find_device


class Cluster:
    def __init__(self, device: str) -> None:
        self.size, self.rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
        self.device = find_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if device == "cuda" else device)
        self._owns_group = self.size > 1 and not dist.is_initialized()
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if self._owns_group:
            # The other ranks wait while the first evaluates and saves.
            dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo", timeout=timedelta(hours=2))

    @property
    def main(self) -> bool:
        """Whether this process writes the run folder and the terminal."""
        return self.rank == 0

    def sum(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, dist.ReduceOp.MAX)

    def wait(self) -> None:
        self.sum([0.0])

    def share(self, text: str) -> str:
        """The main process's text."""
        data = text.encode() if self.main else b""
        (size,) = self.max([len(data)])
        return bytes(map(int, self.max(list(data.ljust(int(size), b"\0"))))).decode() if size else ""

    def close(self) -> None:
        if self._owns_group:
            dist.destroy_process_group()

    def _reduce(self, values: Sequence[float], operation: dist.ReduceOp.RedOpType) -> list[float]:
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor, operation)
        return tensor.tolist()
