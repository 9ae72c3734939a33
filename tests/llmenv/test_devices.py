import json
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

import llmenv
from llmenv.catalog import find_device
from llmenv.policies.lm.model import has_bf16
from llmenv.training.collection.replay import cuda_graph
from tests.support.runs import SMALL


def test_mps_is_neither_chosen_nor_accepted(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert find_device("auto") == torch.device("cpu")
    with pytest.raises(llmenv.InputError, match="unknown device 'mps': use cpu, cuda, cuda:N or auto"):
        find_device("mps")


def test_a_run_that_was_stored_with_mps_resumes_on_the_cpu(tmp_path):
    llmenv.train("moves", out=tmp_path, settings=SMALL | {"iterations": 1, "warmup.steps": 0})
    recipe = tmp_path / "recipe.json"
    recipe.write_text(json.dumps(json.loads(recipe.read_text())).replace('"device": "cpu"', '"device": "mps"'))
    with pytest.raises(llmenv.InputError, match="mps"):
        llmenv.train(resume=tmp_path, settings={"iterations": 2})
    assert llmenv.train(resume=tmp_path, settings={"iterations": 2, "device": "cpu"}).metrics[-1]["iteration"] == 2


@pytest.mark.parametrize(("major", "expected"), [(7, False), (8, True)])
def test_bfloat16_is_not_chosen_where_it_is_emulated(major, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(major=major))
    monkeypatch.setattr(torch.cuda, "_check_bf16_tensor_supported", lambda _: True)
    assert has_bf16(torch.device("cuda:0")) is expected


def test_a_capture_uses_a_stream_of_the_given_device(monkeypatch):
    monkeypatch.setattr(torch, "cuda", cuda := MagicMock())
    cuda_graph(torch.device("cuda:1"), lambda: None)
    cuda.Stream.assert_called_once_with(torch.device("cuda:1"))
    assert cuda.graph.call_args.kwargs["stream"] is cuda.Stream.return_value
