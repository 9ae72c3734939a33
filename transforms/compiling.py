"""`torch.compile` without a shared limit on recompiles."""

from collections.abc import Callable, Hashable
from functools import cache
from types import FunctionType, MethodType
from typing import Any

import torch


def compile_method(method: Any, variant: Callable[[], Hashable], **options: Any) -> Callable[..., Any]:
    """Compile a bound `method` as one graph with fixed shapes, separately for each result of `variant`.

    Dynamo allows a code object only a few graphs, and then fails. Each object and variant therefore gets its own copy
    of the code. `isolate_recompiles` needs torch 2.13, and still has a cap for the whole process.
    """
    options = {"fullgraph": True, "dynamic": False, **options}

    @cache
    def compiled(_: Hashable) -> Callable[..., Any]:
        code = method.__code__.replace()
        function = FunctionType(code, method.__globals__, None, method.__defaults__, method.__closure__)
        return torch.compile(MethodType(function, method.__self__), **options)

    return lambda *arguments: compiled(variant())(*arguments)
