"""Everything that needs a GPU, in under ten minutes and with no network: tests, speeds and a short training.

Each part runs in a process of its own, so that one which fails or overruns costs the others nothing.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

import llmenv
from benchmarks.env import lean
from benchmarks.harness import Setup, race
from llmenv.policies import RandomLegal
from llmenv.training.builder import Extensions, build_trainer
from llmenv.training.config.recipe import load_recipe
from llmenv.training.progress import Interrupts
from llmenv.training.reporting.monitor import Monitor
from llmenv.training.storage.folder import RunFolder
from llmenv.training.world import World
from tests.support import models

Figures = Iterator[dict[str, Any]]
ROOT = Path(__file__).resolve().parents[1]
TINY = {"ppo.envs": 8, "model.layers": 1, "model.width": 32, "model.heads": 2, "positions.count": 64}


class _Unplotted(Monitor):
    def plot(self) -> None:
        """Matplotlib's wheels would not fit beside the others."""


def tests(setup: Setup, small: bool) -> Figures:
    files = ["tests/transforms/test_device.py", "tests/llmenv/training/test_graph.py"]
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "cuda", *files], capture_output=True, text=True)
    yield {"output": done.stdout[-6000:]}
    sys.exit(done.returncode)


def env(setup: Setup, small: bool) -> Figures:
    for size in (8,) if small else (1024, 8192, 65_536):
        options = {"num_envs": size, "legal_only": True, "device": setup.device, "compile": setup.compile}
        made = llmenv.make("chess", models.tokenizer("bpe"), **options)
        (speed,) = race(setup, lean(made, RandomLegal(made), 100))
        yield {"games": size, "moves_per_second": speed, "peak_megabytes": _peak(setup)}


def rollout(setup: Setup, small: bool) -> Figures:
    """The model of `games-gpu` in the env, beside the same model decoding alone, and planned on the host."""
    for size in (8,) if small else (1024, 8192):
        figures = {"games": size}
        for name, compile in {"eager": False, "graph": setup.compile}.items():
            changes = {"ppo.envs": size, "ppo.steps": 96, "compile": compile, "warmup.steps": 0} | (
                TINY if small else {}
            )
            config = load_recipe("games-gpu", changes | {"evaluation.positions": 1})
            trainer, _ = build_trainer(config, World(str(setup.device)), Extensions(), ExitStack())
            trainer.collect(0)
            (speed,) = race(setup, lambda trainer=trainer: int(trainer.collector.collect(0).moved.sum()), repeats=1)
            figures[f"{name}_moves_per_second"] = speed
        if setup.compile:
            (figures["bare_moves_per_second"],) = race(setup, _bare(trainer.collector.rollout, size))
        yield figures | {"peak_megabytes": _peak(setup)}


def training(setup: Setup, small: bool) -> Figures:
    budget = TINY | {"iterations": 1, "warmup.steps": 2, "warmup.batch": 4} if small else {"minutes": 2}
    settings = {"device": str(setup.device), "compile": setup.compile, "logger": "none", **budget}
    settings |= {"evaluation.games": 2 if small else 200, "evaluation.positions": 8 if small else 256}
    world = World(str(setup.device))
    trainer, _ = build_trainer(load_recipe("games-gpu", settings), world, Extensions(), ExitStack())
    with tempfile.TemporaryDirectory() as path:
        folder = RunFolder(Path(path), world, fresh=True)
        result = trainer.run(folder, _Unplotted(folder, "none", 0, None), Interrupts())
    yield {"scores": result.scores, "last_iteration": [line for line in result.metrics if line["phase"] == "ppo"][-1:]}


PARTS = {"tests": tests, "env": env, "rollout": rollout, "training": training}


@torch.no_grad()
def _bare(rollout: Any, rows: int) -> Any:
    """The decoder's passes for a move in each row, replayed without the env or sampling."""
    advance = torch.compile(rollout.decoder.advance, fullgraph=True, dynamic=False)

    def cycle() -> None:
        for width in rollout.cycle:
            advance(width)

    cycle()
    replay = rollout.capture(cycle) if rollout.capture else torch.no_grad()(cycle)
    return lambda: len([replay() for _ in range(32)]) * rows


def _peak(setup: Setup) -> float | None:
    return torch.cuda.max_memory_allocated() / 1e6 if setup.device.type == "cuda" else None


def _run(name: str, arguments: list[str], limit: float) -> dict[str, Any]:
    start = time.monotonic()
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--part", name, *arguments]
    options: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": ROOT}
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            out, errors = process.communicate(timeout=max(1, limit))
            status = "failed" if process.returncode else "ok"
        except subprocess.TimeoutExpired:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            out, errors = process.communicate()
            status = "out of time"
    figures = [json.loads(line) for line in out.splitlines() if line.startswith("{")]
    found = {"status": status, "seconds": round(time.monotonic() - start), "figures": figures}
    return found | ({} if status == "ok" else {"errors": errors[-6000:]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seconds", type=float, default=540, help="for all parts together (default: 540)")
    parser.add_argument("--small", action="store_true", help="tiny and uncompiled, to try the check itself")
    parser.add_argument("--json", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--part", choices=PARTS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    try:
        setup = Setup(World(args.device).device, 2, "", not args.small)
    except llmenv.InputError as error:
        parser.error(str(error))
    if args.part:
        for figures in PARTS[args.part](setup, args.small):
            print(json.dumps(figures), flush=True)
        return
    hardware = torch.cuda.get_device_name() if setup.device.type == "cuda" else "cpu"
    report: dict[str, Any] = {"format_version": 1, "hardware": hardware, "torch": torch.__version__, "parts": {}}
    run = partial(_run, arguments=["--device", args.device, *["--small"] * args.small])
    deadline = time.monotonic() + args.seconds
    for number, name in enumerate(args.only):
        # A part may take half as long again as its even share of the time that is left.
        share = min(1, 1.5 / (len(args.only) - number))
        report["parts"][name] = part = run(name, limit=share * (deadline - time.monotonic()))
        print(f"{name}: {part['status']} after {part['seconds']} s", file=sys.stderr)
        args.json.write_text(json.dumps(report, indent=2) + "\n")
    sys.exit(any(part["status"] != "ok" for part in report["parts"].values()))


if __name__ == "__main__":
    main()
