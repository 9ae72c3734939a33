"""Builds a run's model, with LoRA and gradient checkpointing, and saves it for plain transformers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from llmenv.common.errors import InputError
from llmenv.games.game import Game
from llmenv.games.styles import Style
from llmenv.policies.lm.heads import clip_attention
from llmenv.policies.lm.loading import (
    Card,
    Loaded,
    import_peft,
    keep_embeddings,
    load_model,
    needs_float32,
    save_adapter,
    save_model,
)
from llmenv.policies.lm.model import LanguageModel, has_bf16, multiplies_bf16
from llmenv.policies.lm.probe import sample_tokens
from llmenv.policies.lm.tiny import tiny_model, tiny_tokenizer
from llmenv.policies.lm.tokens import add_features, add_tokens, game_tokens, token_features
from llmenv.prompting.renderer import Renderer
from llmenv.training.config.settings import TrainConfig

_MAX_ROUNDING = 0.02  # Nats. Most models show about 0.001, and pythia-14m 0.09.


def build_model(config: TrainConfig, game: Game, style: Style) -> tuple[LanguageModel, Any]:
    """The model to train, and its tokenizer. New weights follow from the seed alone, on every rank."""
    options = config.model
    value_head = None
    # Multiplying in bfloat16 rounds the weights too, in whatever type they are kept.
    auto = config.precision == "auto" and not (options.name and needs_float32(options.name, merge=not options.lora))
    bf16 = config.precision == "bf16" or (auto and has_bf16(game.device))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed % 2**63)
        if options.name:
            # Weights that are never updated need no float32 copy.
            frozen = options.lora and not options.add_tokens
            dtype = torch.bfloat16 if bf16 and frozen and has_bf16(game.device) else torch.float32
            lm, tokenizer, card, value_head = load_model(
                options.name, torch.device("cpu"), dtype, merge=not options.lora
            )
            if options.clip_attention and card.game is None:  # It would undo some of what a model has learnt.
                clip_attention(lm)
            if options.add_tokens:
                _add_tokens(lm, tokenizer, options.add_tokens, game, style)
        else:
            tokenizer = tiny_tokenizer(game, style)
            sizes = options.model_dump(include={"layers", "width", "heads", "expansion", "context"})
            lm = tiny_model(tokenizer, style, **sizes)
        if options.lora:
            _add_lora(lm, options.lora)
        model = LanguageModel(lm.to(game.device), max_context=Renderer(game, style).context)
    # On a CPU, the casts of a narrow model cost what its products save.
    model.bf16 = bf16 or (auto and model.width >= (128 if options.name else 512) and multiplies_bf16(game.device))
    if auto and model.bf16 and options.name and lm.dtype == torch.float32:
        model.bf16 = _rounding_divergence(model) <= _MAX_ROUNDING
    if value_head is not None:
        model.value_head.load_state_dict(value_head)
    if options.add_tokens or not options.train_embeddings:
        lm.get_input_embeddings().requires_grad_(options.train_embeddings)
        lm.get_output_embeddings().requires_grad_(options.train_embeddings)
    if options.gradient_checkpointing:
        # Transformers' own switch works only in training mode, which would turn dropout on.
        for block in blocks(model):
            block.forward = partial(_recomputed, model.autocast, block.forward)
    return model, tokenizer


def _add_tokens(lm: Any, tokenizer: Any, wanted: bool | Sequence[str], game: Game, style: Style) -> None:
    words = game_tokens(game, style) if isinstance(wanted, bool) else wanted
    if not words:
        raise InputError(f"{game.name} has no tokens to add in this format: give model.add_tokens a list")
    new = add_tokens(lm, tokenizer, words, by_letter=wanted is True)
    if new and (features := token_features(tokenizer, game, style)) is not None:
        add_features(lm, new, features)
    keep_embeddings(lm)


@torch.no_grad()
def _rounding_divergence(model: LanguageModel) -> float:
    """The mean KL divergence between the model's predictions in float32 and in bfloat16, which it is left in."""
    (tokens,), found = sample_tokens(model.lm).tolist(), []
    for model.bf16 in (False, True):
        features = model.features([tokens[: end + 1] for end in range(len(tokens))], len(tokens) ** 2)
        found.append(model.logits(features, slice(model.vocabulary_size)).log_softmax(1))
    exact, rounded = found
    return float((exact.exp() * (exact - rounded)).sum(1).mean())


def blocks(model: LanguageModel) -> list[nn.Module]:
    """The transformer's layers."""
    lists = (module for module in model.lm.get_decoder().modules() if isinstance(module, nn.ModuleList))
    return list(max(lists, key=lambda each: sum(weight.numel() for weight in each.parameters())))


@dataclass(frozen=True)
class ModelWriter:
    """Writes the model's folders. Its methods take the trained `weights` by name, in their full precision."""

    model: LanguageModel
    tokenizer: Any
    card: Card

    @property
    def has_adapter(self) -> bool:
        return _adapter_config(self.model.lm) is not None

    def write_model(self, weights: dict[str, Tensor], folder: Path) -> None:
        """Save the model. An adapter is merged into a fresh float32 copy of its base, to avoid rounding it away."""
        if not self.has_adapter:
            save_model(folder, *self._parts(weights))
            return
        with TemporaryDirectory() as adapter:
            self.write_adapter(weights, Path(adapter))
            merged = load_model(adapter, torch.device("cpu")).lm
        save_model(folder, self._parts(weights)[0]._replace(lm=merged))

    def write_adapter(self, weights: dict[str, Tensor], folder: Path) -> None:
        save_adapter(folder, *self._parts(weights))

    def _parts(self, weights: dict[str, Tensor]) -> tuple[Loaded, dict[str, Tensor]]:
        # By identity, since tied weights have several names.
        trained = {id(self.model.get_parameter(name)): weight.detach() for name, weight in weights.items()}
        lm, head = (
            {name: trained.get(id(value), value.detach()) for name, value in part.state_dict(keep_vars=True).items()}
            for part in (self.model.lm, self.model.value_head)
        )
        return Loaded(self.model.lm, self.tokenizer, self.card, head), lm


def _adapter_config(lm: Any) -> Any:
    return getattr(lm, "peft_config", {}).get("default")


def _add_lora(lm: Any, rank: int) -> None:
    """Add a LoRA adapter in place, unless the model already has one."""
    from transformers.pytorch_utils import Conv1D

    if (config := _adapter_config(lm)) is not None:
        if getattr(config, "r", None) != rank:
            raise InputError(f"model.lora must be the rank of the model's adapter, {getattr(config, 'r', 0)}, or 0")
        return
    peft = import_peft()
    transposed = any(isinstance(module, Conv1D) for module in lm.modules())
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear", fan_in_fan_out=transposed
    )
    peft.get_peft_model(lm, config)  # It changes the layers in place.


def _recomputed(autocast: Callable[[int], Any], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Both passes run in the model's `autocast`, as they must take the same attention kernel."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(autocast(args[0].shape[1])(partial(forward, **kwargs)), *args, use_reentrant=False)
