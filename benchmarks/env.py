"""The token env without a model, and the ways in which TorchRL can step it."""

import runpy
from collections.abc import Iterator
from functools import partial

import torch
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, StepCounter

import llmenv
from benchmarks.harness import Result, Setup, Work, race
from llmenv.catalog import find_game
from llmenv.games import GameEnv, Games
from llmenv.policies import RandomLegal
from llmenv.policies.lm.loading import load_tokenizer
from llmenv.transforms import Conditional, TokenEnv

STEPS = 300
TARGETS = {1: None, 64: 4, 4096: 40}


def random_legal(env: TokenEnv) -> Work:
    policy = RandomLegal(env)
    env.rollout(3, policy, break_when_any_done=False)  # Compiles, if asked to.
    return lambda: int(env.rollout(STEPS, policy, break_when_any_done=False)["next", "moved"].sum())


def stock(path: str) -> Work:
    """The same task on TorchRL's `ChessEnv`, at its best size and with its leanest loop."""
    env, policy = runpy.run_path(path)["make"](64)
    state = [env.reset()]

    def work() -> float:
        moves = 0
        for _ in range(STEPS // 2):
            out, state[0] = env.step_and_maybe_reset(policy(state[0]))
            moves += int(out["next", "moved"].sum())
        return moves

    return work


def plain(games: Games) -> Work:
    env = GameEnv(games)

    def choose(td):
        return td.update({"move": games.random_moves(games.live), "ready": games.live})

    return lambda: env.rollout(100, choose, break_when_any_done=False).numel()


def random_tokens(env: EnvBase) -> Work:
    env.rollout(2, break_when_any_done=False)  # Starts any workers.
    return lambda: env.rollout(100, break_when_any_done=False).numel()


def run(setup: Setup) -> Iterator[Result]:
    tokenizer = load_tokenizer(setup.model)
    make = partial(llmenv.make, "chess", tokenizer, format="pgn", device=setup.device)
    cases = [(size, False) for size in TARGETS] + [(64, True), (4096, True)] * setup.compile
    works = [random_legal(make(num_envs=size, legal_only=True, compile=compiled)) for size, compiled in cases]
    speeds = race(setup, *works, *([stock(setup.stock)] if setup.stock else []))
    for (size, compiled), speed in zip(cases, speeds, strict=False):
        beside = ("stock TorchRL, 64 games", speeds[-1], TARGETS[size]) if setup.stock else ()
        yield Result(f"Token env, batch of {size:,}" + ", compiled" * compiled, "moves/s", speed, *beside)

    workers = partial(make, num_envs=128)
    ways = {
        "plain game env": plain(Games(find_game("chess", setup.device), 256)),
        "token env": random_tokens(make(num_envs=256)),
        "with Conditional(StepCounter())": random_tokens(
            make(num_envs=256).append_transform(Conditional(StepCounter()))
        ),
        "SerialEnv of 2": random_tokens(SerialEnv(2, workers)),
        "ParallelEnv of 2": random_tokens(parallel := ParallelEnv(2, workers, mp_start_method="spawn")),
    }
    threads = torch.get_num_threads()
    for name, speed in zip(ways, race(setup, *ways.values()), strict=True):
        yield Result(f"Stepping 256 games, {name}", "steps/s", speed)
    parallel.close()
    torch.set_num_threads(threads)
