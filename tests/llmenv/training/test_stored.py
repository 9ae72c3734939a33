"""What earlier releases stored must open. Add a folder for each new format version, and never edit an old one."""

import json
import shutil
from pathlib import Path

import pytest

import llmenv

STORED = sorted(Path(__file__).with_name("stored").iterdir())


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_stored_run_plays_and_resumes_in_the_middle_of_its_games(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The LoRA run's base model is `run/base`.
    folder = shutil.copytree(stored, tmp_path / "run")
    played = llmenv.evaluate(folder, samples=0, games=2, max_moves=2, legal_only=True).to_dict()["games"]
    assert played["truncated"] == 2
    expected = json.loads((stored / "next-iteration.json").read_text())
    metrics = llmenv.train(resume=folder, settings={"iterations": expected["iteration"]}).metrics
    (found,) = (line for line in metrics if (line["phase"], line["iteration"]) == ("ppo", expected["iteration"]))
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
