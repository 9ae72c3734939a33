import json
import subprocess
import sys
from argparse import Namespace

import pytest

from benchmarks import gpu_check

PART = """
import sys, time
name, figures = sys.argv[-3], open(sys.argv[-1], "a", buffering=1)
print("{not a figure")
figures.write('{"ready": 1}\\n')
input()
figures.write('{"speed": 2}\\n')
time.sleep(60 if name == "hangs" else 0)
sys.exit(name == "fails")
"""


def test_figures_are_on_disk_while_a_part_runs_and_outlast_a_failure_and_an_interrupt(tmp_path, monkeypatch):
    path, popen, sleep = tmp_path / "report.json", subprocess.Popen, gpu_check.time.sleep

    def parts():
        return json.loads(path.read_text())["parts"]

    def interrupt(_):
        if "speed" in parts()["hangs"]:
            raise KeyboardInterrupt
        sleep(0.01)

    monkeypatch.setattr(subprocess, "Popen", lambda words, **each: popen([sys.executable, "-c", PART, *words], **each))
    monkeypatch.setattr(gpu_check.time, "sleep", interrupt)
    with pytest.raises(KeyboardInterrupt):
        gpu_check._run_parts(Namespace(only=["fails", "passes", "hangs"], seconds=60, json=path), {})
    found = [(part["status"], part["speed"]) for part in parts().values()]
    assert found == [("failed", 2), ("ok", 2), ("interrupted", 2)]
