"""Reading and writing models, as safetensors and JSON only."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from llmenv.common.errors import InputError
from llmenv.games.styles import Template

CARD, VALUE_HEAD = "llmenv.json", "value_head.safetensors"
FORMAT_VERSION = 1


class Card(NamedTuple):
    """What a model was trained to play, saved beside its weights."""

    game: str | None = None
    format: str | Template | None = None


class Loaded(NamedTuple):
    lm: Any
    tokenizer: Any
    card: Card
    value_head: dict[str, torch.Tensor] | None = None


def load_tokenizer(name: str | Path) -> Any:
    with _explained("tokenizer", name):
        return AutoTokenizer.from_pretrained(_locate(name), trust_remote_code=False)


def load_model(name: str | Path, device: torch.device, dtype: torch.dtype = torch.float32) -> Loaded:
    """A model by Hugging Face name, folder or run folder. Pickled weights and remote code are refused."""
    from safetensors.torch import load_file

    source = _locate(name)
    card, head = read_card(name), Path(source) / VALUE_HEAD
    with _explained("model", name):
        options = {"dtype": dtype, "use_safetensors": True, "trust_remote_code": False, "output_loading_info": True}
        lm, report = AutoModelForCausalLM.from_pretrained(source, **options)
        if report["missing_keys"]:
            raise ValueError(f"its weights lack {min(report['missing_keys'])}")
        value_head = load_file(head) if head.is_file() else None
    return Loaded(lm.to(device), load_tokenizer(name), card, value_head)


def read_card(name: str | Path) -> Card:
    path = Path(_locate(name)) / CARD
    if not path.is_file():
        return Card()
    try:
        saved = json.loads(path.read_text(encoding="utf-8-sig"))
        version, game, style = saved["format_version"], saved["game"], saved["format"]
        if version <= FORMAT_VERSION:
            return Card(game, Template(**style) if isinstance(style, dict) else style)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error!r}") from None
    raise InputError(f"{path} has format version {version}, which needs a newer llmenv")


def save_model(folder: Path, model: Loaded, weights: dict[str, torch.Tensor] | None = None) -> None:
    """Write a folder that plain transformers can load. `weights` stand in for the model's own."""
    from safetensors.torch import save_file

    with _quiet():
        model.lm.save_pretrained(folder, state_dict=weights)
    model.tokenizer.save_pretrained(folder)
    if model.value_head is not None:
        save_file(model.value_head, folder / VALUE_HEAD)
    game, style = model.card
    card = {
        "format_version": FORMAT_VERSION,
        "game": game,
        "format": asdict(style) if isinstance(style, Template) else style,
    }
    (folder / CARD).write_text(json.dumps(card, indent=2) + "\n", encoding="utf-8")


def _locate(name: str | Path) -> str:
    path = Path(name).expanduser()
    if (path / "model").is_dir() and not (path / "config.json").exists():
        return str(path / "model")
    if path.is_dir():
        if not any(path.glob("*config.json")):
            raise InputError(f"{name} is neither a model folder nor a run folder with a saved model")
        return str(path)
    if path.exists() or isinstance(name, Path) or name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise InputError(f"cannot load the model {name}: there is no such folder")
    return name


@contextmanager
def _explained(what: str, name: str | Path) -> Iterator[None]:
    try:
        with _quiet():
            yield
    except InputError:
        raise
    except Exception as error:  # Transformers, the hub and safetensors share no base class.
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise InputError(f"cannot load the {what} {name}: {cause[:300]}") from error


@contextmanager
def _quiet() -> Iterator[None]:
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
