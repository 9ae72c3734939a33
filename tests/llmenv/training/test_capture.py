"""A CUDA graph repeats the operations that it captured, on the addresses that they had."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from llmenv.games.chess.tables import tables
from llmenv.training.learning import models as training_models
from tests.support import models
from tests.support.runs import WINDOWS, build


class Recording(TorchDispatchMode):
    """Each operation's plain arguments, and the addresses of those of its tensors that the work did not make."""

    def __init__(self):
        super().__init__()
        self.calls, self.made, self.held = [], set(), []

    def read(self, name, arguments):
        self.held.append(arguments)  # So that no address is used twice.
        self.calls.append((str(name), [self.place(each) for each in tree_leaves(arguments)]))

    def place(self, value):
        if not isinstance(value, torch.Tensor):
            return value
        return value.shape, None if value.untyped_storage().data_ptr() in self.made else value.data_ptr()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        given = {each.untyped_storage().data_ptr() for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)}
        found = {each.untyped_storage().data_ptr() for each in tree_leaves(result) if torch.is_tensor(each)}
        self.made |= found - given
        self.held.append(result)
        self.read(func, (args, kwargs))
        return result


class CheckedCapture:
    """Runs the work afresh for each replay, which must do what the first did."""

    def __init__(self, monkeypatch):
        self.monkeypatch, self.captures, self.replays = monkeypatch, 0, 0

    def record(self, work):
        rules = tables(torch.device("cpu"))
        with self.monkeypatch.context() as patch, Recording() as recording:
            if launch := rules.launch:
                patch.setattr(rules, "launch", lambda *each: recording.read("kernel", each) or launch(*each))
            work()
        return recording

    def __call__(self, work):
        self.captures += 1
        first = []

        def replay():
            self.replays += 1
            recording = self.record(work)
            first[:] = first or [recording]
            for captured, now in zip(first[0].calls, recording.calls, strict=True):
                assert captured == now

        return replay


CASES = {
    "league": {"model.format": "pieces", "env.opponents": ["self", "greedy"], "env.league": 2, "env.freeze_every": 1},
    "transcript": {"model.format": "pgn", "env.legal_only": False, "env.on_illegal": "random", "reward.shaping": 0.1},
    "groups": {"model.format": "pieces", "ppo.baseline": "group", "ppo.group": 2, "env.max_moves": 2},
    "adapter": {"model.lora": 2, "precision": "bf16"},
    "autocast": {"precision": "bf16"},
}


@pytest.mark.parametrize("case", CASES)
def test_no_tensor_that_a_captured_step_reads_moves_before_a_replay(case, tmp_path, monkeypatch):
    settings = WINDOWS | {"compile": True, "ppo.envs": 2, "ppo.steps": 6, "positions.refresh": 2} | CASES[case]
    if case == "adapter":  # As on CUDA, where the frozen base is in bfloat16.
        models.model(models.tokenizer(), "llama").bfloat16().save_pretrained(tmp_path)
        models.tokenizer().save_pretrained(tmp_path)
        load = training_models.load_model
        monkeypatch.setattr(training_models, "load_model", lambda n, d, _, **o: load(n, d, torch.bfloat16, **o))
        settings["model.name"] = str(tmp_path)
    trainer = build(**settings)
    rollout = trainer.collector.rollout
    rollout.capture = capture = CheckedCapture(monkeypatch)
    with torch.compiler.set_stance("force_eager"):
        for trainer.progress.iterations in range(4):
            with torch.autocast("cpu") if case == "autocast" else nullcontext():
                trainer.iterate(0)
            trainer.validator()
            for part in (trainer.learner, trainer.opponents, rollout):
                part.load_state_dict(part.state_dict())
    assert capture.captures == 2 and capture.replays >= 4
