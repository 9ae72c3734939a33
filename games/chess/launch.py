"""Running the functions of `kernels.c` on tensors."""

import ctypes
from collections.abc import Callable
from importlib.resources import files
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from llmenv.common.errors import RunError

Launch = Callable[[str, int, list[Tensor | int]], bool]
"""Takes a kernel's name, the number of rows, and its other arguments. Tensors must be contiguous.

Returns whether the kernel refused a value. On CUDA that fails the stream instead, as a bad index does in torch.
"""

_KERNELS = ("play", "list")
_BLOCK = 64  # Threads. Small blocks spread a modest batch over the whole GPU.


def load_kernels(device: torch.device) -> Launch | None:
    """None where the rules must run as tensor operations: installed without a C compiler, or on another device."""
    if device.type == "cpu" and (built := find_spec("llmenv.games.chess._kernels")):
        return _on_cpu(ctypes.CDLL(built.origin))
    if device.type == "cuda" and torch.version.cuda and find_spec("cuda") and find_spec("cuda.bindings"):
        return _on_cuda(device)
    return None


def compile_for_cuda(major: int, minor: int) -> bytes:
    """Machine code for GPUs of this compute capability."""
    from cuda.bindings import nvrtc

    source = files(__package__).joinpath("kernels.c").read_bytes()
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source, b"kernels.c", 0, [], []))
    _checked(nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture=sm_{major}{minor}".encode()]))
    code = bytearray(*_checked(nvrtc.nvrtcGetCUBINSize(program)))
    _checked(nvrtc.nvrtcGetCUBIN(program, code))
    _checked(nvrtc.nvrtcDestroyProgram(program))
    return bytes(code)


def _on_cpu(library: ctypes.CDLL) -> Launch:
    def launch(name: str, rows: int, arguments: list[Tensor | int]) -> bool:
        kernel = getattr(library, name)
        if kernel.argtypes is None:
            kernel.argtypes = [ctypes.c_int64] * (1 + len(arguments))
        return bool(kernel(rows, *_words(arguments)))

    return launch


def _on_cuda(device: torch.device) -> Launch:
    from cuda.bindings import driver

    # A library belongs to no context: the stream of each launch says where it runs.
    code = compile_for_cuda(*torch.cuda.get_device_capability(device))
    (library,) = _checked(driver.cuLibraryLoadData(code, [], [], 0, [], [], 0))
    kernels = {name: int(*_checked(driver.cuLibraryGetKernel(library, name.encode()))) for name in _KERNELS}

    def launch(name: str, rows: int, arguments: list[Tensor | int]) -> bool:
        words = (rows, *_words(arguments))
        types = (ctypes.c_int64,) * len(words)
        shape = (rows // _BLOCK + 1, 1, 1, _BLOCK, 1, 1)
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream().cuda_stream
            _checked(driver.cuLaunchKernel(kernels[name], *shape, 0, stream, (words, types), 0))
        return False

    return launch


def _words(arguments: list[Tensor | int]) -> list[int]:
    return [each if isinstance(each, int) else each.data_ptr() for each in arguments]


def _checked(result: tuple[Any, ...]) -> list[Any]:
    status, *values = result
    if status:
        raise RunError(f"CUDA could not build or run the rules of chess: {status.name}")
    return values
