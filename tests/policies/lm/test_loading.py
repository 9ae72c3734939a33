import json

import pytest
import torch

from llmenv import InputError, Template
from llmenv.policies.lm.loading import CARD, Card, load_model, read_card, save_model
from tests.support import models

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
    (models.save_model(tmp_path) / CARD).write_text('{"format_version": 3, "game": "chess", "format": "pgn"}')
    with pytest.raises(InputError, match="newer llmenv"):
        read_card(tmp_path)
