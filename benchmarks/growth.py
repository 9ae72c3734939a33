"""How time and memory grow with games and steps. Each figure comes from a fresh process."""

import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

import llmenv
from benchmarks.harness import Result, Setup
from llmenv.policies import RandomLegal

_PROCESS = Path("/proc/self")


def memory(field: str) -> float:
    """In MB: `VmRSS`, or its peak `VmHWM`. The peak that `getrusage` gives is inherited from the parent process."""
    fields = dict(line.split(":", 1) for line in (_PROCESS / "status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024 / 1e6


def restart_peak() -> float:
    """Returns the memory in use now."""
    (_PROCESS / "clear_refs").write_text("5")
    return memory("VmRSS")


def _measure(model: str, threads: int, games: int, steps: int, keep: bool) -> tuple[float, float]:
    """The seconds that the steps take, and how far they raise the peak memory."""
    torch.set_num_threads(threads)
    env = llmenv.make("chess", model, num_envs=games, format="pgn")
    policy, td = RandomLegal(env), env.reset()
    for _ in range(3 if keep else 1000):
        _, td = env.step_and_maybe_reset(policy(td))
    before, start = restart_peak(), time.perf_counter()
    if keep:
        env.rollout(steps, policy, break_when_any_done=False)
        return time.perf_counter() - start, memory("VmHWM") - before
    for _ in range(steps):
        _, td = env.step_and_maybe_reset(policy(td))
    return time.perf_counter() - start, memory("VmRSS") - before


def run(setup: Setup) -> Iterator[Result]:
    if sys.platform != "linux":
        print("Skipped: memory is read from Linux's /proc.", file=sys.stderr)
        return

    def fresh(games: int, steps: int, keep: bool = True) -> tuple[float, float]:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(_measure, setup.model, torch.get_num_threads(), games, steps, keep).result()

    usual = fresh(1024, 512)
    yield Result("Rollout of 1,024 games × 512 steps", "MB", usual[1], lower_is_better=True)
    for name, larger in {"games": fresh(10_240, 512), "steps": fresh(1024, 5120)}.items():
        for unit, big, small in zip(("s", "MB"), larger, usual, strict=True):
            yield Result(f"Ten times the {name}", unit, big, "the usual size", small, lower_is_better=True)
    yield Result("Growth over 10,000 steps of 64 games", "MB", fresh(64, 10_000, keep=False)[1], lower_is_better=True)
