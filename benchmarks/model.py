"""A real model: 32 legal-only games of 40 moves, and the PPO update on them."""

from collections.abc import Iterator
from contextlib import ExitStack
from copy import deepcopy
from functools import partial

import torch

from benchmarks import baselines
from benchmarks.harness import Result, Setup, race
from llmenv.policies.lm.scoring import Scored
from llmenv.training.builder import Extensions, build_trainer
from llmenv.training.collection.trajectory import Trajectory
from llmenv.training.config.recipe import validate
from llmenv.training.learning import advantages
from llmenv.training.learning.ppo import ppo_loss
from llmenv.training.trainer import Trainer
from llmenv.training.world import World

GAMES, MOVES, TOKENS_PER_PASS = 32, 40, 2048
SAMPLED = 8
"""The slow baselines run one move in so many, spread evenly over the games' length."""


def run(setup: Setup) -> Iterator[Result]:
    values = {"iterations": 1, "model.name": setup.model, "prompt.format": "pgn", "device": str(setup.device)}
    values |= {"env.legal_only": True, "env.max_moves": MOVES, "ppo.envs": GAMES, "reward.material": 0.1}
    values |= {
        "optimizer.tokens_per_pass": TOKENS_PER_PASS,
        "precision": "bf16" if setup.device.type == "cuda" else "fp32",
    }
    trainer, _ = build_trainer(validate(values, {}, "benchmark"), World(str(setup.device)), Extensions(), ExitStack())
    collector = trainer.collector
    collector.group = 1  # Every game is another.
    model = trainer.learner.actor
    lm = model.lm
    tokens = collector.env.move_tokens
    tokenizer = deepcopy(trainer.validator.player.tokenizer)
    tokenizer.pad_token = tokenizer.eos_token
    key = collector.policy.key
    trajectory = collector.collect(0)
    moves = int(trajectory.moved.sum())
    useful = int(collector.policy.decoder.contexts.length.sum())

    def rollout() -> float:
        collector.policy.key = key
        return int(collector.collect(0).moved.sum())

    def generate() -> float:
        with model.autocast():
            return baselines.generate_games(lm, tokenizer, GAMES, MOVES, SAMPLED)

    def bare() -> float:
        steps = round(useful / GAMES)
        with model.autocast():
            baselines.bare_decoding(lm, lm.get_output_embeddings().weight[tokens], GAMES, steps)
        return moves * steps * GAMES / useful

    ours, generated, decoded = race(setup, rollout, generate, bare, repeats=min(2, setup.repeats))
    yield Result("Rollout", "moves/s", ours, "generate once a move", generated, 12)
    yield Result("Rollout", "moves/s", ours, "bare decoding", decoded, 0.75)
    yield from _update(setup, trainer, trajectory, moves)


def _update(setup: Setup, trainer: Trainer, trajectory: Trajectory, moves: int) -> Iterator[Result]:
    config = trainer.config.ppo
    model = trainer.learner.actor
    tokens = trainer.collector.env.move_tokens
    advantages.estimate(trajectory, config)
    sequences = _one_sequence_a_move(trajectory, tokens.tolist())
    objective = partial(ppo_loss, config, trajectory, None)

    def trees() -> float:
        steps = trajectory.steps()
        trainer.learner.accumulate(steps, trainer.ppo.sampling, steps.trees, objective)
        return moves

    def per_move() -> float:
        with model.autocast():
            baselines.update_per_move(model.lm, tokens, sequences, TOKENS_PER_PASS)
        return len(sequences)

    ours, theirs = race(setup, trees, per_move, repeats=1)
    yield Result("PPO update", "moves/s", ours, "one sequence a move", theirs, 15)

    values = config.model_copy(update={"baseline": "value"})
    count = trajectory.numel()
    trajectory.next_value = trajectory.value
    log_prob = trajectory.log_prob.flatten().clone().requires_grad_()
    scored = Scored(torch.arange(count, device=model.device), log_prob, None, None, *[trajectory.value.flatten()] * 2)

    def gae() -> float:
        advantages.estimate(trajectory, values)
        return count

    def loss() -> float:
        objective(scored)["loss"].backward()
        return count

    for name, speed in zip(("GAE", "PPO loss"), race(setup, gae, loss, repeats=50), strict=True):
        yield Result(name, "steps/s", speed)


def _one_sequence_a_move(trajectory: Trajectory, tokens: list[int]) -> list[tuple[list[int], list[int]]]:
    """For every sampled move: its context up to the last token of the move, and the columns chosen."""
    sequences = []
    for row, (actions, ends) in enumerate(zip(trajectory.action.tolist(), trajectory.moved, strict=True)):
        last = ends.flatten().nonzero().flatten().tolist()
        for number, (before, step) in enumerate(zip([-1, *last], last, strict=False)):
            if (number + row) % SAMPLED == 0:
                context = trajectory.trie.context(*trajectory.place[row, step].tolist())
                sequences.append((context, [tokens.index(token) for token in actions[before + 1 : step + 1]]))
    return sequences
