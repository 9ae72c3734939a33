import json
import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import llmenv
from llmenv import InputError, Template
from llmenv.games.chess import Chess
from llmenv.policies.lm.loading import CARD, Card, load_model, read_card, save_model
from llmenv.policies.lm.model import LanguageModel
from tests.support import models
from tests.support.runs import SMALL, build

CPU = torch.device("cpu")


def test_the_card_survives_saving(tmp_path):
    card = Card("chess", Template("{position}", answer="I choose {move}!"))
    save_model(tmp_path / "copy", load_model(models.save_model(tmp_path / "model"), CPU)._replace(card=card))
    assert read_card(tmp_path / "copy") == card


def test_pickled_weights_are_refused(tmp_path):
    folder = models.save_model(tmp_path)
    torch.save(models.model(models.tokenizer()).state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match="safetensors"):
        load_model(folder, CPU)


def test_remote_code_is_not_run(tmp_path):
    folder = models.save_model(tmp_path / "model")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": auto_map}))
    with pytest.raises(InputError, match="cannot load the model"):
        load_model(folder, CPU)
    assert not (tmp_path / "ran").exists()


def test_missing_weights_are_not_made_up(tmp_path):
    config = models.save_model(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"n_layer": 3}))
    with pytest.raises(InputError, match="weights lack"):
        load_model(tmp_path, CPU)


def test_a_card_from_a_newer_version_is_refused(tmp_path):
    (models.save_model(tmp_path) / CARD).write_text('{"format_version": 4, "game": "chess", "format": "pgn"}')
    with pytest.raises(InputError, match="newer llmenv"):
        read_card(tmp_path)


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """A bfloat16 base, a run that trained an adapter on it, and a second adapter on that one."""
    root = tmp_path_factory.mktemp("adapters")
    models.model(models.tokenizer(), "llama").bfloat16().save_pretrained(root / "base")
    models.tokenizer().save_pretrained(root / "base")
    settings = SMALL | {"model.name": root / "base", "model.lora": 2, "optimizer.name": "adamw", "iterations": 1}
    settings |= {"warmup.lr": 1e-3, "ppo.lr": 1e-9, "snapshot_every": 1, "ppo.envs": 4}
    llmenv.train("moves", out=root / "run", settings=settings)
    second = peft.get_peft_model(plain_peft(root).merge_and_unload(), peft.LoraConfig(r=2))
    second.peft_config["default"].base_model_name_or_path = str(root / "run/adapter")
    second.save_pretrained(root / "second", save_embedding_layers=False)
    return root


def plain_peft(root):
    base = AutoModelForCausalLM.from_pretrained(root / "base", dtype=torch.float32)
    return peft.PeftModel.from_pretrained(base, root / "run/adapter")


def assert_update_is_whole(model, root):
    """In the weights that the `LanguageModel` multiplies by."""
    name = "model.layers.0.mlp.up_proj"
    expected, layer = plain_peft(root).base_model.model.get_submodule(name), model.lm.get_submodule(name)
    update = expected.get_delta_weight("default")
    found = layer.weight.to(torch.bfloat16 if model.bf16 else layer.weight.dtype).float() - expected.weight
    if hasattr(layer, "get_delta_weight"):
        found = found + layer.get_delta_weight("default")
    assert 0 < update.norm() < 0.01 * expected.weight.norm()
    assert (found - update).norm() < 0.01 * update.norm()


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    for module in ("policies.lm.model", "training.learning.models"):
        monkeypatch.setattr(f"llmenv.{module}.has_bf16", lambda _: True)


SAVED = ["run", "run/adapter", "run/model", "run/warmup", "run/iteration-1", "second"]


@pytest.mark.parametrize("name", SAVED)
def test_no_adapter_is_rounded_away_in_play(name, adapters, as_on_a_gpu):
    model = llmenv.find_player(adapters / name, Chess()).model
    assert model.bf16 == (name in SAVED[:2])
    assert_update_is_whole(model, adapters)


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("name", ["run", "run/adapter", "run/warmup"])
def test_no_adapter_is_rounded_away_in_further_training(name, rank, adapters, as_on_a_gpu):
    assert_update_is_whole(build(**{"model.name": adapters / name, "model.lora": rank}).learner.actor, adapters)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_adapter_on_the_hub_loads_like_a_local_one(dtype, adapters, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--adapter", "0" * 40
    shutil.copytree(adapters / "second", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_update_is_whole(LanguageModel(load_model("someone/adapter", CPU, dtype).lm), adapters)
