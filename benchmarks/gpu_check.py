"""Everything that needs a GPU, in under ten minutes and with no network: tests, speeds and a short training.

Each part runs in a process of its own, so that one which fails or overruns costs the others nothing. First all parts
build and compile at once. Then they are timed, one at a time.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

import llmenv
from benchmarks.env import lean
from benchmarks.harness import Setup, Work, race
from llmenv.policies import RandomLegal
from llmenv.policies.lm.static import StaticDecoder
from llmenv.training.builder import Extensions, build_trainer
from llmenv.training.collection.replay import cuda_graph
from llmenv.training.config.recipe import load_recipe
from llmenv.training.progress import Interrupts
from llmenv.training.reporting.monitor import Monitor
from llmenv.training.storage.folder import RunFolder
from llmenv.training.trainer import Trainer
from llmenv.training.world import World
from tests.support import models

Figures = Iterator[dict[str, Any]]
"""A part yields `READY` when it has built and compiled, and then its figures."""
READY: dict[str, Any] = {}
CYCLES = 48
ROOT = Path(__file__).resolve().parents[1]
TINY = {"ppo.envs": 8, "model.layers": 1, "model.width": 32, "model.heads": 2, "positions.count": 64}


class _Unplotted(Monitor):
    def plot(self) -> None:
        """Matplotlib's wheels would not fit beside the others."""


def tests(setup: Setup, args: argparse.Namespace) -> Figures:
    files = ["games/chess/test_kernels.py", "transforms/test_device.py", "llmenv/training/test_graph.py"]
    options = ["-q", "--tb=short", "-m", "cuda", "--numprocesses", "5", "--maxschedchunk", "1"]
    command = [sys.executable, "-m", "pytest", *options, *(f"tests/{file}" for file in files)]
    done = subprocess.run(command, capture_output=True, text=True)
    yield READY
    yield {"output": done.stdout[-20_000 if done.returncode else -200 :]}
    sys.exit(done.returncode)


def env(games: int, setup: Setup, args: argparse.Namespace) -> Figures:
    options = {"num_envs": 8 if args.small else games, "legal_only": True, "device": setup.device}
    envs = [llmenv.make("chess", models.tokenizer("bpe"), compile=each, **options) for each in (False, setup.compile)]
    works = [lean(each, RandomLegal(each), 100) for each in envs]
    for work in works * 2:  # Until games end, so that resets are compiled too.
        work()
    yield READY
    eager, compiled = race(setup, *works, repeats=3)
    yield {"eager_moves_per_second": eager, "compiled_moves_per_second": compiled, "peak_megabytes": _peak(setup)}


def rollout(games: int, setup: Setup, args: argparse.Namespace) -> Figures:
    """The model of `games-gpu` in the env: planned on the host, as a graph, that graph's steps alone, and no env."""
    changes = {"ppo.envs": games, "ppo.steps": 48, "warmup.steps": 0, "evaluation.positions": 1}
    changes |= TINY if args.small else {}
    works = {}
    for name, compile in {"eager": False, "graph": setup.compile}.items():
        trainer = _build(setup, changes | {"compile": compile})
        trainer.collect(0)
        works[name] = lambda collector=trainer.collector: int(collector.collect(0).moved.sum())
    if setup.device.type == "cuda" and setup.compile:
        works["steps"] = partial(_replayed, trainer.collector.rollout)
        works["bare"] = _bare(trainer.collector.rollout)
    yield READY
    speeds = race(setup, *works.values())
    figures = {f"{name}_moves_per_second": speed for name, speed in zip(works, speeds, strict=True)}
    yield figures | {"peak_megabytes": _peak(setup)}


def training(setup: Setup, args: argparse.Namespace) -> Figures:
    small = TINY | {"iterations": 1, "warmup.steps": 2, "warmup.batch": 4, "evaluation.games": 2}
    budget = small | {"evaluation.positions": 8} if args.small else {"minutes": args.minutes}
    settings = {"compile": setup.compile, "logger": "none", **budget}
    trainer = _build(setup, settings)
    trainer.collect(0)
    yield READY
    with tempfile.TemporaryDirectory() as path:
        folder = RunFolder(Path(path), trainer.world, fresh=True)
        result = trainer.run(folder, _Unplotted(folder, "none", 0, None), Interrupts())
    last = {line["phase"]: line for line in result.metrics if line["phase"] != "evaluation"}
    yield {"minutes": args.minutes, "scores": result.scores, "last": last, "peak_megabytes": _peak(setup)}


PARTS: dict[str, Callable[[Setup, argparse.Namespace], Figures]] = {
    "tests": tests,
    **{f"env-{games}": partial(env, games) for games in (1024, 8192, 65_536)},
    **{f"rollout-{games}": partial(rollout, games) for games in (1024, 8192)},
    "training": training,
}


def _build(setup: Setup, changes: dict[str, Any]) -> Trainer:
    config = load_recipe("games-gpu", changes | {"device": str(setup.device)})
    return build_trainer(config, World(str(setup.device)), Extensions(), ExitStack())[0]


def _replayed(rollout: Any) -> float:
    rollout.replay.resume()
    moves = sum(step["moved"] for _ in range(CYCLES) for step in rollout.replay())
    rollout.replay.release()
    rollout.reset()  # The host's contexts have missed those steps.
    return int(moves.sum())


@torch.no_grad()
def _bare(rollout: Any) -> Work:
    """The decoder's passes for a move in each row, compiled and replayed without the env or sampling."""
    decoder = StaticDecoder(rollout.policy.model, len(rollout.env.games), rollout.decoder.capacity)
    advance = torch.compile(decoder.advance, fullgraph=True, dynamic=False)
    decoder.tokens.random_(rollout.policy.model.vocabulary_size)
    decoder.length = decoder.length + sum(rollout.cycle)
    empty = decoder.cached

    def cycle() -> None:
        decoder.cached = empty
        for width in rollout.cycle:
            advance(width)

    cycle()
    replay = cuda_graph(cycle)

    def work(cycle: Any = cycle) -> float:  # The graph reads the tensors that `cycle` holds.
        for _ in range(CYCLES):
            replay()
        return CYCLES * len(decoder.length)

    return work


def _peak(setup: Setup) -> float | None:
    return torch.cuda.max_memory_allocated() / 1e6 if setup.device.type == "cuda" else None


class _Process:
    """A part, which waits for a line of input once it is ready."""

    def __init__(self, name: str, folder: Path) -> None:
        self.out, self.errors = folder / f"{name}.out", folder / f"{name}.errors"
        command = [sys.executable, "-m", "benchmarks.gpu_check", *sys.argv[1:], "--part", name]
        variables = {"OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "4", **os.environ}
        with self.out.open("w") as out, self.errors.open("w") as errors:
            files: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": out, "stderr": errors}
            self.process = subprocess.Popen(command, cwd=ROOT, env=variables, start_new_session=True, **files)

    def lines(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.out.read_text().split("\n")[:-1] if line.startswith("{")]

    def preparing(self) -> bool:
        return self.process.poll() is None and not self.lines()

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def finish(self, limit: float) -> dict[str, Any]:
        with suppress(subprocess.TimeoutExpired):
            self.process.communicate(b"\n", timeout=max(1, limit))
        self.kill()
        status = {0: "ok", -signal.SIGKILL: "out of time"}.get(self.process.returncode, "failed")
        found = {"status": status} | {name: value for line in self.lines() for name, value in line.items()}
        return found | ({} if status == "ok" else {"errors": self.errors.read_text()[-6000:]})


def _run_part(name: str, setup: Setup, args: argparse.Namespace) -> None:
    start = time.monotonic()
    figures = PARTS[name](setup, args)
    next(figures)
    print(json.dumps({"seconds_to_prepare": round(time.monotonic() - start)}), flush=True)
    sys.stdin.readline()
    for each in figures:
        print(json.dumps(each), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seconds", type=float, default=540, help="for all parts together (default: 540)")
    parser.add_argument("--minutes", type=float, default=2, help="of training (default: 2)")
    parser.add_argument("--small", action="store_true", help="tiny and uncompiled, to try the check itself")
    parser.add_argument("--json", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--part", choices=PARTS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    try:
        setup = Setup(World(args.device).device, 2, "", not args.small)
    except llmenv.InputError as error:
        parser.error(str(error))
    if args.part:
        _run_part(args.part, setup, args)
        return
    hardware = torch.cuda.get_device_name() if setup.device.type == "cuda" else "cpu"
    report: dict[str, Any] = {"format_version": 1, "hardware": hardware, "torch": torch.__version__, "parts": {}}
    deadline = time.monotonic() + args.seconds
    training_seconds = 60 * args.minutes * ("training" in args.only and not args.small)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
        processes = {name: _Process(name, Path(folder)) for name in args.only}
        for process in processes.values():
            cleanup.callback(process.kill)
        ready_by = time.monotonic() + 0.7 * (args.seconds - training_seconds)
        while (late := [each for each in processes.values() if each.preparing()]) and time.monotonic() < ready_by:
            time.sleep(0.5)
        for process in late:
            process.kill()
        for name, process in processes.items():
            report["parts"][name] = part = process.finish(deadline - time.monotonic())
            print(f"{name}: {part['status']}", file=sys.stderr)
            args.json.write_text(json.dumps(report, indent=2) + "\n")
    sys.exit(any(part["status"] != "ok" for part in report["parts"].values()))


if __name__ == "__main__":
    main()
