"""A real model: 32 legal-only games of 40 moves, and the PPO update on them."""

from collections.abc import Iterator
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from typing import Any

from benchmarks import baselines
from benchmarks.harness import Result, Setup, race
from llmenv.policies.lm.model import has_bf16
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
"""The slowest baseline runs one move in so many, spread evenly over the games' length."""


def build(setup: Setup, **changes: Any) -> Trainer:
    values = {"iterations": 1, "model.name": setup.model, "prompt.format": "pgn", "device": str(setup.device)}
    values |= {"env.legal_only": True, "env.max_moves": MOVES, "ppo.envs": GAMES, "reward.material": 0.1}
    values |= {"optimizer.tokens_per_pass": TOKENS_PER_PASS, "evaluation.positions": 1}
    values |= {"precision": "bf16" if has_bf16(setup.device) else "fp32"}
    return build_trainer(validate(values, changes, "benchmark"), World(str(setup.device)), Extensions(), ExitStack())[0]


def run(setup: Setup) -> Iterator[Result]:
    trainer = build(setup)
    collector = trainer.collector
    collector.group = 1  # Every game is another.
    model = trainer.learner.actor
    lm = model.lm
    tokens = collector.env.move_tokens
    tokenizer = deepcopy(trainer.validator.player.tokenizer)
    tokenizer.pad_token = tokenizer.eos_token
    key = collector.policy.sampler.key
    trajectory = collector.collect(0)
    moves = int(trajectory.moved.sum())
    useful = int(collector.policy.decoder.contexts.length.sum())

    def rollout() -> float:
        collector.policy.sampler.key = key
        return int(collector.collect(0).moved.sum())

    def generate() -> float:
        with model.autocast():
            return baselines.generate_games(lm, tokenizer, GAMES, MOVES, SAMPLED)

    def cached() -> float:
        with model.autocast():
            return baselines.cached_games(lm, tokenizer, GAMES, MOVES, tokens)

    def bare() -> float:
        steps = round(useful / GAMES)
        with model.autocast():
            baselines.bare_decoding(lm, lm.get_output_embeddings().weight[tokens], GAMES, steps)
        return moves * steps * GAMES / useful

    ours, kept, generated, decoded = race(setup, rollout, cached, generate, bare, repeats=1)
    yield Result("Rollout", "moves/s", ours, "a loop that keeps its cache", kept, 2)
    yield Result("Rollout", "moves/s", ours, "generate once a move", generated)
    yield Result("Rollout", "moves/s", ours, "bare decoding", decoded, 0.9)
    yield _update(setup, "whole games", trainer, trajectory)
    groups = build(setup, **{"env.max_moves": 1, "ppo.envs": 64, "positions.plies": [10, 40]})
    yield _update(setup, "groups of 8 one-move samples", groups, groups.collect(0))
    yield from _without_model(setup, trainer, trajectory)


def _update(setup: Setup, name: str, trainer: Trainer, trajectory: Trajectory) -> Result:
    model = trainer.learner.actor
    tokens = trainer.collector.env.move_tokens
    moves = int(trajectory.moved.sum())
    advantages.estimate(trajectory, trainer.config.ppo)
    sequences = _one_sequence_a_game(trajectory, tokens.tolist())

    def trees() -> float:
        steps = trajectory.steps()
        objective = partial(ppo_loss, trainer.config.ppo, trajectory, None)
        trainer.learner.accumulate(steps, trainer.ppo.sampling, steps.trees, objective)
        return moves

    def plain() -> float:
        with model.autocast():
            baselines.update_sequences(model.lm, tokens, sequences, TOKENS_PER_PASS)
        return moves

    ours, theirs = race(setup, trees, plain, repeats=2)  # The first turn of all also pays for fresh memory.
    return Result(f"PPO update, {name}", "moves/s", ours, "one masked sequence a game", theirs)


def _without_model(setup: Setup, trainer: Trainer, trajectory: Trajectory) -> Iterator[Result]:
    config = trainer.config.ppo
    objective = partial(ppo_loss, config, trajectory, None)
    values = config.model_copy(update={"baseline": "value"})
    count = int(trajectory.valid.sum())
    trajectory.next_value = trajectory.value
    index = trajectory.valid.flatten().nonzero()[:, 0]
    log_prob = trajectory.log_prob.take(index).requires_grad_()
    scored = Scored(index, log_prob, None, None, *[trajectory.value.take(index)] * 2)

    def gae() -> float:
        advantages.estimate(trajectory, values)
        return count

    def loss() -> float:
        objective(scored)["loss"].backward()
        return count

    for name, speed in zip(("GAE", "PPO loss"), race(setup, gae, loss, repeats=50), strict=True):
        yield Result(name, "steps/s", speed)


def _one_sequence_a_game(trajectory: Trajectory, tokens: list[int]) -> list[baselines.Sequence]:
    sequences = []
    for places, actions, valid in zip(trajectory.place, trajectory.action.cpu(), trajectory.valid.cpu(), strict=True):
        contexts = [trajectory.trie.context(*place) for place in places[valid].tolist()]
        pairs = zip(contexts, actions[valid].tolist(), strict=True)
        sequences.append((contexts[-1], [(len(context) - 1, tokens.index(action)) for context, action in pairs]))
    return sequences
