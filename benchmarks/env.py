"""The token env without a model, and the ways in which TorchRL can step it."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, StepCounter

import llmenv
from benchmarks import stock
from benchmarks.harness import Result, Setup, Work, race
from llmenv.catalog import find_game
from llmenv.games import GameEnv, Games
from llmenv.policies import RandomLegal
from llmenv.policies.lm.loading import load_tokenizer
from llmenv.transforms import Conditional, TokenEnv

STEPS = 300
TARGETS = {1: None, 64: 5, 4096: 40}


def kept(env: TokenEnv) -> Work:
    policy = RandomLegal(env)
    return lambda: int(env.rollout(STEPS, policy, break_when_any_done=False)["next", "moved"].sum())


def lean(env: EnvBase, policy: Callable[[TensorDictBase], TensorDictBase], steps: int = STEPS) -> Work:
    """TorchRL's leanest loop, which keeps no step. Each turn goes on from the last, so games end and restart."""
    state = [env.reset()]

    def work(steps: int = steps) -> float:
        moves = 0
        for _ in range(steps):
            out, state[0] = env.step_and_maybe_reset(policy(state[0]))
            moves += out["next", "moved"].sum()
        return int(moves)

    work(3)  # Compiles, if asked to.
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
    envs = [make(num_envs=size, legal_only=True, compile=compiled) for size, compiled in cases]
    names = [f"Token env, batch of {size:,}" + ", compiled" * compiled for size, compiled in cases]
    works = [*(lean(env, RandomLegal(env)) for env in envs), kept(make(num_envs=4096, legal_only=True))]
    *speeds, with_steps, baseline = race(setup, *works, lean(*stock.make(64)))
    for name, (size, _), speed in zip(names, cases, speeds, strict=True):
        yield Result(name, "moves/s", speed, "stock TorchRL, 64 games", baseline, TARGETS[size])
    yield Result("Token env, batch of 4,096, steps kept", "moves/s", with_steps, "stock TorchRL, 64 games", baseline)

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
