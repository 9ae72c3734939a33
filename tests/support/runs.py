"""Training runs that take a second or two."""

import json
import os
import subprocess
import sys
from pathlib import Path

from safetensors.torch import load_file

ROOT = Path(__file__).resolve().parents[2]
SMALL = {
    "iterations": 3,
    "logger": "none",
    "model.layers": 1,
    "model.width": 24,
    "model.heads": 2,
    "warmup.steps": 3,
    "warmup.batch": 4,
    "positions.plies": [0, 6],
    "positions.count": 32,
    "positions.refresh": 4,
    "env.legal_only": True,
    "ppo.envs": 8,
    "ppo.group": 4,
    "evaluation.positions": 4,
    "evaluation.plies": [1, 6],
    "evaluation.samples": 2,
    "evaluation.games": 0,
}
WINDOWS = {"ppo.baseline": "value", "ppo.steps": 5, "env.opponent": "random", "env.max_moves": 3}
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}


def flags(settings):
    return [part for key, value in settings.items() for part in ("--set", f"{key}={json.dumps(value)}")]


def start(*arguments, launcher=()):
    command = [sys.executable, *launcher, "-m", "llmenv", "train", *map(str, arguments)]
    return subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def outcome(folder):
    """The saved weights, and the metric lines without their timings."""
    weights = {k: v.tolist() for path in (folder / "model").glob("*.safetensors") for k, v in load_file(path).items()}
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return weights, [{k: v for k, v in line.items() if "second" not in k} for line in lines]
