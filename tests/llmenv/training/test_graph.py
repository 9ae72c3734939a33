"""The whole token step, model included, as one graph."""

import shutil

import pytest
import torch

from llmenv.training.collection.graph import GraphRollout
from tests.support.reads import count_reads
from tests.support.runs import WINDOWS, build, collect

FORMATS = {
    "pgn": WINDOWS | {"model.format": "pgn", "env.legal_only": False, "env.on_illegal": "random", "ppo.envs": 4},
    "pieces": WINDOWS | {"model.format": "pieces", "env.opponent": "self", "reward.shaping": 0.1, "ppo.envs": 4},
}
FIELDS = ("action", "log_prob", "value", "reward", "done", "moved", "illegal", "episode_return", "choices", "move")


def compiled(settings, backend=None):
    """A trainer whose graphs go to `backend`, or with none run uncompiled."""
    torch.compiler.reset()
    trainer = build(**settings | {"compile": True})
    rollout = trainer.collector.rollout
    assert isinstance(rollout, GraphRollout)
    step = rollout._token_step
    rollout.token_step = torch.compile(step, backend=backend, fullgraph=True, dynamic=False) if backend else step
    return trainer


def by_row(trajectories, field):
    columns = [(getattr(each, field).cpu(), each.valid.cpu()) for each in trajectories]
    return [torch.cat([values[row][valid[row]] for values, valid in columns]) for row in range(len(columns[0][0]))]


def assert_same_games(found, expected, fields=FIELDS):
    for field in fields:
        for ours, theirs in zip(by_row(found, field), by_row(expected, field), strict=True):
            assert len(ours) > 0
            torch.testing.assert_close(ours, theirs[: len(ours)], atol=1e-4, rtol=0)


def with_values(trainer):
    torch.nn.init.normal_(trainer.learner.actor.value_head.weight, generator=torch.Generator().manual_seed(0))
    return trainer


def test_it_traces_once_over_200_steps_with_resets_and_plays_the_eager_games():
    settings, graphs = FORMATS["pieces"] | {"ppo.steps": 102}, []
    trainer = with_values(compiled(settings, lambda graph, _: graphs.append(graph) or graph.forward))
    found = [collect(trainer, iteration) for iteration in range(2)]
    assert len(graphs) == 2  # One that prefills, and one that decodes.
    eager = with_values(build(**settings))
    assert_same_games(found, [collect(eager, iteration) for iteration in range(2)], (*FIELDS, "next_value"))
    assert found[1].done.sum() > 8
    collect(trainer, 4)
    assert len(graphs) == 2  # Nor for a new pool of starts.


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_it_compiles_to_machine_code_once_and_plays_the_eager_games():
    settings = FORMATS["pgn"] | {"ppo.steps": 51}
    trainer, eager = with_values(compiled(settings, "inductor")), with_values(build(**settings))
    found = [collect(trainer)]
    with torch.compiler.set_stance("fail_on_recompile"):
        found += [collect(trainer, iteration) for iteration in range(1, 4)]
        collect(trainer, 4)  # With a new pool of starts.
    assert_same_games(found, [collect(eager, iteration) for iteration in range(4)])
    assert all(each.done.any() for each in found)


@pytest.mark.parametrize("changes", [{"ppo.steps": 48}, {"ppo.baseline": "group", "env.max_moves": 20}])
def test_the_host_reads_at_most_once_in_16_steps(changes, monkeypatch):
    trainer, steps = compiled(FORMATS["pieces"] | changes), []
    rollout = trainer.collector.rollout
    step = rollout.token_step
    rollout.token_step = lambda *arguments: steps.append(0) or step(*arguments)
    with count_reads(monkeypatch) as reads:
        rollout.run(changes.get("ppo.steps"))
    assert 0 < reads.count <= len(steps) / 16


@pytest.mark.parametrize(("format", "baseline"), [("pgn", "value"), ("pgn", "group"), ("pieces", "value")])
def test_replaying_from_fixed_buffers_gives_the_same_games_and_a_ratio_of_one(format, baseline):
    settings = FORMATS[format] | {"ppo.baseline": baseline, "ppo.steps": 30}
    trainer = compiled(settings)
    assert_same_games([collect(trainer)], [collect(build(**settings))])
    for trainer.progress.iterations in (1, 4):
        assert trainer.iterate(0)["first_ratio_error"] < 1e-4


def test_no_row_sits_out_where_moves_are_all_as_long():
    assert collect(compiled(FORMATS["pieces"] | {"ppo.steps": 12})).valid.sum() == 4 * 12


def test_a_capture_lasts_until_the_pool_or_the_opponents_change():
    settings = FORMATS["pgn"] | {"ppo.steps": 12, "env.opponents": ["random", "greedy"], "env.promote_at": 0.9}
    trainer, captures = compiled(settings), []
    trainer.collector.rollout.capture = lambda work: captures.append(iteration) or work
    for iteration in range(6):
        trainer.opponents.active = 1 + (iteration >= 2)
        collect(trainer, iteration)
    assert captures == [0, 2, 4] and trainer.config.positions.refresh == 4


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("format", FORMATS)
def test_a_cuda_graph_plays_the_games_of_the_cpu(format):
    settings = FORMATS[format] | {"ppo.steps": 30, "precision": "fp32"}
    from llmenv.training.world import World

    torch.compiler.reset()
    trainers = build(World("cuda"), **settings, compile=True), build(**settings)
    assert_same_games(*([collect(trainer, iteration) for iteration in range(3)] for trainer in trainers))
    for trainers[0].progress.iterations in (3, 4, 5):  # New weights, and at 4 a new pool.
        assert trainers[0].iterate(0)["first_ratio_error"] < 1e-3
