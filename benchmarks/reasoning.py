"""Long replies in a chat format: the env's step, a training iteration, a real model's rollout, and the update."""

import random
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torchrl.envs import step_mdp
from transformers import AutoModelForCausalLM, AutoTokenizer

import llmenv
from benchmarks import baselines
from benchmarks.growth import memory
from benchmarks.harness import Result, Setup, now, race
from llmenv.games.chess import Chess
from llmenv.policies import ModelPolicy, RandomLegal
from llmenv.policies.lm.model import has_bf16
from llmenv.policies.lm.scoring import Steps
from llmenv.policies.lm.trie import PrefixTrie
from llmenv.training.collection.collectors import GroupCollector
from llmenv.training.collection.rollout import Rollout
from llmenv.training.config.settings import OptimizerConfig
from llmenv.training.learning.learner import Learner
from llmenv.training.world import World
from tests.support import models

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP = 8
ANSWER = "<answer>{move}</answer>"
QUESTION = (
    "You are playing chess as {side}.\nThe moves so far: {history}\nThe position: {position}\n"
    "Think step by step about the threats and about each candidate move, at length, before you choose one."
)
"""It does not name the markers, so a reply ends at a stop token or at the budget: a rule that every baseline has."""


def run(setup: Setup) -> Iterator[Result]:
    yield from env_steps(setup)
    yield from iterations(setup)
    yield from rollouts(setup)
    yield from updates(setup)


def tireless_model() -> tuple[Any, Any]:
    """A tiny random model that never ends its turn, and its tokenizer."""
    tokenizer = models.tokenizer("bpe")
    lm = models.model(tokenizer, "phi", max_position_embeddings=8192)  # Its output layer has a bias.
    lm.get_output_embeddings().bias.data[tokenizer.all_special_ids] = -1e4
    return lm, tokenizer


def collector(lm: Any, tokenizer: Any, replies: int, budget: int) -> GroupCollector:
    """Collects one reply a row, with a `budget` of reasoning tokens."""
    style = llmenv.Template(QUESTION, ANSWER, chat=True, reasoning=budget)
    options = {"opponent": None, "on_illegal": "forfeit", "max_moves": 1, "random_plies": (10, 20)}
    env = llmenv.make("chess", tokenizer, num_envs=replies, format=style, device=lm.device, **options)
    return GroupCollector(Rollout(env, ModelPolicy(lm, env)), GROUP)


def env_steps(setup: Setup, early: int = 100, late: int = 4000, steps: int = 20) -> Iterator[Result]:
    """Only `env.step` is timed, over a few turns of `steps` from the `early` and the `late` token on."""
    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    options = {"num_envs": 64, "device": setup.device}
    budget = late + steps * setup.repeats + 1
    style = replace(Chess().formats["dialogue"], answer=ANSWER, reasoning=budget)
    words = torch.tensor(tokenizer.encode(" The knight could take, but then the rook hangs."), device=setup.device)

    def stepper(env: Any, policy: Callable[[Any], Any], start: int) -> Callable[[], float]:
        td = env.reset()

        def seconds_a_step(steps: int = steps) -> float:
            nonlocal td
            total = 0.0
            for _ in range(steps):
                td = policy(td)
                before = now(setup.device)
                td = env.step(td)
                total += now(setup.device) - before
                td = env.maybe_reset(step_mdp(td))
            return total / steps

        seconds_a_step(start)
        return seconds_a_step

    def think(td: Any) -> Any:
        if td["illegal"].any() or td["moved"].any():
            raise RuntimeError("a reply ended before its budget")
        return td.set("action", words[torch.randint(len(words), td.shape)])

    works = [stepper(llmenv.make("chess", tokenizer, format=style, **options), think, at) for at in (early, late)]
    pgn = llmenv.make("chess", tokenizer, format="pgn", legal_only=True, **options)
    works.append(stepper(pgn, RandomLegal(pgn), early))
    first, last, masked = (1000 * np.min([[work() for work in works] for _ in range(setup.repeats)], 0)).tolist()
    name = f"Reasoning in dialogue, a step at token {late:,}"
    yield Result(name, "ms", last, f"at token {early:,}", first, lower_is_better=True)
    yield Result(name, "ms", last, "a step in pgn with its mask", masked, lower_is_better=True)


def iterations(setup: Setup, replies: int = 16, budget: int = 1000) -> Iterator[Result]:
    if sys.platform != "linux":
        print("Skipped: memory is read from Linux's /proc.", file=sys.stderr)
        return

    def fresh(*size: int) -> tuple[float, float]:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(_iteration, str(setup.device), torch.get_num_threads(), *size).result()

    usual = fresh(replies, budget)
    for unit, value in zip(("s", "MB"), usual, strict=True):
        yield Result(f"An iteration of {replies} replies of {budget:,} tokens", unit, value, lower_is_better=True)
    for size in ((4 * replies, budget), (replies, 4 * budget), (4 * replies, 4 * budget)):
        for unit, big, small in zip(("s", "MB"), fresh(*size), usual, strict=True):
            name = "An iteration of {} replies of {:,} tokens".format(*size)
            yield Result(name, unit, big, f"{replies} of {budget:,}", small, lower_is_better=True)


def _iteration(device: str, threads: int, replies: int, budget: int) -> tuple[float, float]:
    """The seconds of one training iteration, and the process's peak memory in MB, imports included."""
    torch.set_num_threads(threads)
    with TemporaryDirectory() as folder:
        for each in tireless_model():
            each.save_pretrained(Path(folder, "tiny"))
        settings = {"model.name": Path(folder, "tiny"), "model.lora": 0, "device": device, "precision": "fp32"}
        settings |= {"prompt.text": "{history}", "prompt.system": "", "positions.plies": [2, 4]}
        settings |= {"prompt.answer": ANSWER, "prompt.reasoning": budget, "env.on_illegal": "forfeit"}
        settings |= {"iterations": 1, "warmup.steps": 0, "ppo.envs": replies, "ppo.group": GROUP, "logger": "none"}
        settings |= {"evaluation.positions": 1, "evaluation.samples": 1, "evaluation.plies": [1, 4]}
        result = llmenv.train("chat", out=Path(folder, "run"), settings=settings)
    (line,) = (line for line in result.metrics if line["phase"] == "ppo")
    if line["tokens"] < replies * budget:
        raise RuntimeError(f"{replies} replies of {budget} tokens came to only {line['tokens']}")
    return line["tokens"] / line["tokens_per_second"], memory("VmHWM")


def rollouts(setup: Setup, replies: int = 32, budget: int = 128) -> Iterator[Result]:
    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    dtype = torch.bfloat16 if has_bf16(setup.device) else torch.float32
    lm = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=dtype).to(setup.device)
    groups = collector(lm, tokenizer, replies, budget)
    prompts: list[list[int]] = []

    def ours() -> float:
        nonlocal budget
        trajectory = groups.collect(0)
        prompts[:] = [trajectory.trie.context(*place) for place in trajectory.place[::GROUP, 0].tolist()]
        budget = max(budget, int(trajectory.valid.sum(1).max()))  # The env adds room for the answer.
        return int(trajectory.valid.sum())

    rivals = {
        "batched generate": baselines.generate_batched,
        "generate with shared prompts and a cache of our own": baselines.generate_replies,
        "continuous batching": baselines.batch_continuously,
    }
    works = [lambda work=work: work(lm, prompts, GROUP, budget) for work in rivals.values()]
    speed, *others = race(setup, ours, *works, repeats=1)
    for name, other in zip(rivals, others, strict=True):
        yield Result("Reasoning rollout, groups of 8", "tokens/s", speed, name, other)


def updates(setup: Setup, sizes: tuple[tuple[int, int], ...] = ((16, 1000), (64, 4000))) -> Iterator[Result]:
    lm, tokenizer = tireless_model()
    for replies, length in sizes:
        yield update(setup, lm.to(setup.device), tokenizer, replies, length)


def update(setup: Setup, lm: Any, tokenizer: Any, replies: int, length: int, prompt: int = 96) -> Result:
    """Forward and backward over random replies. Those of a group share a prompt, and one of them ends early."""
    sampling = ModelPolicy(lm, llmenv.make("chess", tokenizer, device=setup.device)).sampling
    learner = Learner(sampling.model, OptimizerConfig(), World(str(setup.device)))
    rng, trie, places, actions, sequences = random.Random(0), PrefixTrie(), [], [], []
    for row in range(replies):
        if row % GROUP == 0:
            question = rng.choices(range(len(tokenizer)), k=prompt)
        reply = rng.choices(range(len(tokenizer)), k=length if row % GROUP else length // 10)
        places += [trie.edit(0, question), *trie.branch(prompt, reply[:-1])]
        actions += reply
        sequences.append((question + reply[:-1], list(enumerate(reply, prompt - 1))))
    columns = np.array(places), torch.tensor(actions, device=setup.device)

    def trees() -> float:
        steps = Steps(trie, *columns)
        learner.accumulate(steps, sampling, steps.trees, lambda scored: {"loss": -scored.log_prob.sum()})
        learner.sync_weights()
        return len(actions)

    def plain() -> float:
        with sampling.model.autocast():
            baselines.update_sequences(lm, slice(None), sequences, learner.config.tokens_per_pass)
        return len(actions)

    ours, theirs = race(setup, trees, plain, repeats=2)
    return Result(f"Update, {replies} replies of {length:,} tokens", "tokens/s", ours, "one sequence a reply", theirs)
