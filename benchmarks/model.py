"""A real model: 32 legal-only games of 40 moves, and the PPO update on them."""

from collections.abc import Iterator
from contextlib import ExitStack
from copy import deepcopy

import torch

from benchmarks import baselines
from benchmarks.harness import Result, Setup, race
from llmenv.policies.lm.scoring import Scored
from llmenv.training import advantages
from llmenv.training.cluster import Cluster
from llmenv.training.parts import Parts
from llmenv.training.recipe import validate
from llmenv.training.rollout import Batch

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
    parts = Parts(validate(values, {}, "benchmark"), Cluster(str(setup.device)), None, None, ExitStack())
    lm, tokenizer, tokens = parts.model.lm, deepcopy(parts.tokenizer), parts.env.move_tokens
    tokenizer.pad_token = tokenizer.eos_token

    def rollout() -> float:
        parts.env.set_seed(0)
        parts.policy.key = key
        parts.rollouts.restart()
        return int(parts.rollouts.play(None)[0]["next", "moved"].sum())

    key = parts.policy.key
    parts.env.set_seed(0)
    parts.rollouts.restart()
    batch = parts.rollouts.episodes()
    moves, useful = int(batch.data["next", "moved"].sum()), int(parts.policy.decoder.contexts.length.sum())

    def generate() -> float:
        with parts.model.autocast():
            return baselines.generate_games(lm, tokenizer, GAMES, MOVES, SAMPLED)

    def bare() -> float:
        steps = round(useful / GAMES)
        with parts.model.autocast():
            baselines.bare_decoding(lm, lm.get_output_embeddings().weight[tokens], GAMES, steps)
        return moves * steps * GAMES / useful

    ours, generated, decoded = race(setup, rollout, generate, bare, repeats=min(2, setup.repeats))
    yield Result("Rollout", "moves/s", ours, "generate once a move", generated, 12)
    yield Result("Rollout", "moves/s", ours, "bare decoding", decoded, 0.75)
    yield from _update(setup, parts, batch, moves)


def _update(setup: Setup, parts: Parts, batch: Batch, moves: int) -> Iterator[Result]:
    advantages.estimate(batch.data, parts.settings.ppo)
    data = batch.data.select("action", "action_log_prob", "advantage", "value_target").flatten()
    sequences = _one_sequence_a_move(batch, parts.env.move_tokens.tolist())

    def trees() -> float:
        every = range(len(batch.steps.forest.trees))
        parts.learner.accumulate(batch.steps, parts.update.sampling, every, lambda s: parts.update.loss(s, data))
        return moves

    def per_move() -> float:
        with parts.model.autocast():
            baselines.update_per_move(parts.model.lm, parts.env.move_tokens, sequences, TOKENS_PER_PASS)
        return len(sequences)

    ours, theirs = race(setup, trees, per_move, repeats=1)
    yield Result("PPO update", "moves/s", ours, "one sequence a move", theirs, 15)

    values, index = (
        parts.settings.ppo.model_copy(update={"baseline": "value"}),
        torch.arange(len(data), device=data.device),
    )
    batch.data["next", "state_value"] = batch.data["state_value"]
    scored = Scored(index, data["action_log_prob"].clone().requires_grad_(), *[data["advantage"].flatten()] * 2, None)

    def gae() -> float:
        advantages.estimate(batch.data, values)
        return len(data)

    def loss() -> float:
        parts.update.loss(scored, data)["loss"].backward()
        return len(data)

    for name, speed in zip(("GAE", "PPO loss"), race(setup, gae, loss, repeats=50), strict=True):
        yield Result(name, "steps/s", speed)


def _one_sequence_a_move(batch: Batch, tokens: list[int]) -> list[tuple[list[int], list[int]]]:
    """For every sampled move: its context up to the last token of the move, and the columns chosen."""
    steps, length, sequences = batch.steps, batch.data.shape[1], []
    for row, (actions, ends) in enumerate(zip(batch.data["action"].tolist(), batch.data["next", "moved"], strict=True)):
        last = ends.flatten().nonzero().flatten().tolist()
        for number, (before, step) in enumerate(zip([-1, *last], last, strict=False)):
            if (number + row) % SAMPLED == 0:
                context = steps.forest.trees[steps.tree[row * length + step]].context(steps.node[row * length + step])
                sequences.append((context, [tokens.index(token) for token in actions[before + 1 : step + 1]]))
    return sequences
