"""The model of a run: building it, making it cheap to train, and saving it for plain transformers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from llmenv.common.errors import InputError
from llmenv.games.game import Game
from llmenv.games.styles import Style
from llmenv.policies.lm.loading import Card, Loaded, load_model, save_model
from llmenv.policies.lm.model import LanguageModel
from llmenv.policies.lm.tiny import tiny_model, tiny_tokenizer
from llmenv.training.config.settings import TrainConfig


def build_model(config: TrainConfig, game: Game, style: Style) -> tuple[LanguageModel, Any]:
    """The model to train, and its tokenizer. New weights follow from the seed alone, on every rank."""
    options = config.model
    value_head = None
    cuda = game.device.type == "cuda"
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed % 2**63)
        if options.name:
            # Weights that are never updated need no float32 copy.
            dtype = torch.bfloat16 if cuda and options.lora and config.precision != "fp32" else torch.float32
            lm, tokenizer, _, value_head = load_model(options.name, torch.device("cpu"), dtype)
        else:
            tokenizer = tiny_tokenizer(game, style)
            sizes = options.model_dump(include={"layers", "width", "heads", "expansion", "context"})
            lm = tiny_model(tokenizer, style, **sizes)
        if options.lora:
            _add_lora(lm, options.lora)
        model = LanguageModel(lm.to(game.device))
    model.bf16 = config.precision == "bf16" or (config.precision == "auto" and (cuda or _cpu_gains(model)))
    if value_head is not None:
        model.value_head.load_state_dict(value_head)
    if not options.train_embeddings:
        lm.get_input_embeddings().requires_grad_(False)
        lm.get_output_embeddings().requires_grad_(False)
    if options.gradient_checkpointing:
        # Transformers' own switch works only in training mode, which would turn dropout on.
        for block in blocks(model):
            block.forward = partial(_recomputed, block.forward)
    return model, tokenizer


def _cpu_gains(model: LanguageModel) -> bool:
    """Whether bfloat16 is faster here. It is many times slower on a CPU that lacks it, and casts cost time."""
    features = torch.cpu.get_capabilities()
    return model.width >= 512 and bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def blocks(model: LanguageModel) -> list[nn.Module]:
    """The transformer's layers."""
    lists = (module for module in model.lm.modules() if isinstance(module, nn.ModuleList))
    return list(max(lists, key=lambda each: sum(weight.numel() for weight in each.parameters())))


@contextmanager
def without_lora(model: LanguageModel) -> Iterator[LanguageModel]:
    layers = _lora_layers(model.lm).values()
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield model
    finally:
        for layer in layers:
            layer.enable_adapters(True)


@torch.no_grad()
def save(folder: Path, model: LanguageModel, tokenizer: Any, card: Card) -> None:
    """Write the model with any LoRA weights merged in."""
    weights = None
    if layers := _lora_layers(model.lm):
        weights = {k.replace(".base_layer", ""): v for k, v in model.lm.state_dict().items() if ".lora_" not in k}
        for name, layer in layers.items():
            base = weights[f"{name}.weight"]
            weights[f"{name}.weight"] = (base + layer.get_delta_weight("default")).to("cpu", base.dtype)
    save_model(folder, Loaded(model.lm, tokenizer, card, model.value_head.state_dict()), weights)


def has_lora(model: LanguageModel) -> bool:
    return bool(_lora_layers(model.lm))


def _add_lora(lm: Any, rank: int) -> None:
    try:
        from peft import LoraConfig, get_peft_model
    except ImportError:
        raise InputError("model.lora needs peft: install llmenv with its `lora` extra") from None
    from transformers.pytorch_utils import Conv1D

    transposed = any(isinstance(module, Conv1D) for module in lm.modules())
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=transposed)
    get_peft_model(lm, config)  # It changes the layers in place.


def _lora_layers(lm: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in lm.named_modules() if hasattr(module, "get_delta_weight")}


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
