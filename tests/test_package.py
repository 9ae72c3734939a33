"""The installed package works away from the checkout."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.support.runs import ROOT, SMALL, flags


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_installed_from_a_git_url_it_trains_and_takes_no_bare_names(tmp_path):
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, f"git+{ROOT.as_uri()}")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl"))
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {"bin", "llmenv"}

    tracked = run("git", "ls-tree", "-r", "--name-only", "HEAD", "llmenv", "games", "policies", "transforms", cwd=ROOT)
    wanted = {Path("llmenv", name.removeprefix("llmenv/")) for name in tracked.splitlines() if Path(name).suffix}
    assert {path for path in wanted if not (site / path).is_file()} == set()

    (tmp_path / "transforms.py").write_text("raise SystemExit('a module of the user was imported')")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import llmenv.games as g; print(g.__file__)", **options).startswith(str(site))
    assert "after PPO" in run(sys.executable, "-m", "llmenv", "train", *flags(SMALL), **options)
    assert (tmp_path / "runs" / "quickstart" / "model" / "model.safetensors").is_file()


def test_help_imports_nothing_heavy():
    code = "import sys; from llmenv.cli import make_parser; make_parser(); print(*sys.modules)"
    assert not {"torch", "transformers", "torchrl", "numpy"} & set(run(sys.executable, "-c", code, cwd=ROOT).split())


def test_a_recipe_is_read_without_torch():
    code = "import sys; from llmenv.training.api import load_recipe; load_recipe('puzzles', {}); print(*sys.modules)"
    assert "torch" not in run(sys.executable, "-c", code, cwd=ROOT).split()


def test_no_class_name_is_defined_twice():
    paths = [path for folder in ("llmenv", "games", "policies", "transforms") for path in (ROOT / folder).rglob("*.py")]
    texts = (path.read_text() for path in {path.resolve() for path in paths})
    names = Counter(name for text in texts for name in re.findall(r"^class (\w+)", text, re.MULTILINE))
    assert len(names) > 100 and [name for name, count in names.items() if count > 1] == []
