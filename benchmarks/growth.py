"""How time and memory grow with games and steps. Each figure comes from a fresh process."""

import resource
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

import llmenv
from benchmarks.harness import Result, Setup
from llmenv.policies import RandomLegal


def _peak() -> float:
    """In MB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def _measure(model: str, threads: int, games: int, steps: int, keep: bool) -> tuple[float, float]:
    """The seconds that the steps take, and how far they raise the peak memory."""
    torch.set_num_threads(threads)
    env = llmenv.make("chess", model, num_envs=games, format="pgn")
    policy, td = RandomLegal(env), env.reset()
    for _ in range(3 if keep else 1000):
        _, td = env.step_and_maybe_reset(policy(td))
    before, start = _resident(), time.perf_counter()
    if keep:
        env.rollout(steps, policy, break_when_any_done=False)
        return time.perf_counter() - start, _peak() - before
    for _ in range(steps):
        _, td = env.step_and_maybe_reset(policy(td))
    return time.perf_counter() - start, _resident() - before


def _resident() -> float:
    """The memory in use now. On Linux this also restarts the peak from here."""
    if sys.platform != "linux":
        return _peak()
    with open("/proc/self/clear_refs", "w") as file:  # noqa: PTH123
        file.write("5")
    return _peak()


def run(setup: Setup) -> Iterator[Result]:
    def fresh(games: int, steps: int, keep: bool = True) -> tuple[float, float]:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(_measure, setup.model, torch.get_num_threads(), games, steps, keep).result()

    usual = fresh(1024, 512)
    yield Result("Rollout of 1,024 games × 512 steps", "MB", usual[1], lower_is_better=True)
    for name, larger in {"games": fresh(10_240, 512), "steps": fresh(1024, 5120)}.items():
        for unit, big, small in zip(("s", "MB"), larger, usual, strict=True):
            yield Result(f"Ten times the {name}", unit, big, "the usual size", small, lower_is_better=True)
    yield Result("Growth over 10,000 steps of 64 games", "MB", fresh(64, 10_000, keep=False)[1], lower_is_better=True)
