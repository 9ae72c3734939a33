"""Nested dicts of tensors and plain data, as one safetensors file and one JSON file. Nothing is pickled."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from llmenv.common.errors import InputError

FORMAT_VERSION = 3
_TENSOR = "__tensor__"


def write_state(stem: Path, state: dict[str, Any]) -> None:
    tensors: dict[str, Tensor] = {}

    def set_aside(value: object) -> dict[str, str]:
        if not isinstance(value, Tensor):
            raise TypeError(f"a checkpoint cannot hold a {type(value).__name__}")
        name = str(len(tensors))
        tensors[name] = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return {_TENSOR: name}

    text = json.dumps({"format_version": FORMAT_VERSION, "state": state}, default=set_aside)
    save_file(tensors, stem.with_suffix(".safetensors"))
    stem.with_suffix(".json").write_text(text, encoding="utf-8")


def read_state(stem: Path, device: torch.device) -> tuple[int, dict[str, Any]]:
    """The format version, and the state as it was stored."""
    try:
        tensors = load_file(stem.with_suffix(".safetensors"))
        saved = json.loads(
            stem.with_suffix(".json").read_text(encoding="utf-8"),
            object_hook=lambda node: tensors[node[_TENSOR]].to(device, copy=True) if _TENSOR in node else node,
        )
        version, state = saved["format_version"], saved["state"]
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        raise InputError(f"the checkpoint {stem.parent} is damaged: {error}") from None
    if version > FORMAT_VERSION:
        raise InputError(f"the checkpoint {stem.parent} has format version {version}, which needs a newer llmenv")
    return version, state
