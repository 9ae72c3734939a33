"""Counting, on the CPU, what would make the host wait for a GPU."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_READS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default, torch.ops.aten.equal.default)


class Reads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func in _READS
        return func(*args, **kwargs or {})


@contextmanager
def count_reads(monkeypatch):
    """On the CPU a transfer is no operation, so `cpu` and `tolist` are counted too."""
    reads = Reads()

    def counted(method):
        return lambda tensor: setattr(reads, "count", reads.count + 1) or method(tensor)

    with monkeypatch.context() as patch, reads:
        for name in ("cpu", "tolist"):
            patch.setattr(torch.Tensor, name, counted(getattr(torch.Tensor, name)))
        yield reads
