"""The step stays on the device. The meta device proves that without a GPU: it has no values to read."""

import shutil

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchrl.envs import DTypeCastTransform

import llmenv
from llmenv.games.chess.tables import tables
from llmenv.policies import ModelPolicy, RandomLegal
from llmenv.training.collection.rewards import tensor_terms
from llmenv.training.collection.rollout import Rollout
from llmenv.training.config.settings import RewardConfig
from llmenv.transforms import Conditional, Score
from tests.support import models

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
STACKS = [
    {"format": "pgn", "opponent": "random", "legal_only": True, "on_illegal": "retry"},
    {"format": "squares", "opponent": "greedy", "legal_only": False, "on_illegal": "random"},
]


def make(device, game="chess", **options):
    options = {"num_envs": 4, "color": "random", "max_moves": 3, "material": 0.1, "random_plies": 2, **options}
    return llmenv.make(game, models.tokenizer("bpe"), device=device, **options)


class NoHostTensors(TorchDispatchMode):
    """Meta alone lets a host table be indexed by a device tensor. Python numbers arrive as 0-d tensors."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        for each in tree_leaves((args, kwargs)):
            if isinstance(each, torch.Tensor) and each.device.type == "cpu" and each.ndim:
                raise RuntimeError(f"{func} got a host tensor")
        return func(*args, **kwargs or {})


def run_on_meta(env):
    policy = RandomLegal(env)
    td = env.reset()
    with NoHostTensors():
        for _ in range(2):
            td = env.restart(env.step_mdp(env.step(policy(td))))
    return td


SEARCHING = {
    "format": "pieces",
    "legal_only": True,
    "opponent": "search",
    "rewards": tensor_terms(RewardConfig(check=1, shaping=1, search=1)),
}


@pytest.mark.parametrize(
    "options", [*STACKS, SEARCHING, {"game": "connect4", "opponent": "greedy", "legal_only": True}]
)
def test_steps_and_masked_resets_read_nothing_back(options):
    env = make("meta", **options).append_transform(
        Conditional(DTypeCastTransform(torch.float32, torch.float64, ["material"]))
    )
    td = run_on_meta(env)
    assert td["tokens"].is_meta and td["tokens"].shape == env.observation_spec["tokens"].shape


@pytest.mark.parametrize(
    "plant",
    [lambda moved: moved.sum().item(), lambda moved: moved.nonzero(), lambda moved: torch.ones(2)[moved.long()]],
    ids=["item", "nonzero", "host table"],
)
def test_that_check_fails_on_a_planted_read(monkeypatch, plant):
    step = Score._step
    monkeypatch.setattr(Score, "_step", lambda self, td, after: (plant(after["moved"]), step(self, td, after))[1])
    with pytest.raises((RuntimeError, NotImplementedError), match=r"meta|host tensor|nonzero"):
        run_on_meta(make("meta", **STACKS[0]))


class Replay(TorchDispatchMode):
    """Answers each transfer from the meta device with what the same loop read on the CPU, and counts them."""

    def __init__(self, answers):
        super().__init__()
        self.answers, self.reads = answers, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._to_copy.default and args[0].is_meta and str(kwargs.get("device")) == "cpu":
            self.reads += 1
            return self.answers[self.reads - 1]
        return func(*args, **kwargs or {})


def test_the_rollout_loop_reads_once_a_token_step():
    lm, env = models.model(models.tokenizer("bpe"), "llama"), make("cpu", **STACKS[0])
    policy, seen = ModelPolicy(lm, env), []
    act = policy.act
    policy.act = lambda td, edits: seen.append(torch.cat([td["keep"], td["count"], td["tokens"]], 1)) or act(td, edits)
    Rollout(env, policy).run(12)

    env = make("meta", **STACKS[0])
    rollout = Rollout(env, ModelPolicy(lm.to("meta"), env))
    with Replay(seen) as replay:
        steps, _ = rollout.run(12)
    assert steps.action.is_meta and replay.reads == 12


def trajectory(env, steps=30):
    policy, td, frames = RandomLegal(env), env.reset(), []
    for step in range(steps):
        td = policy(td)
        if step % 7 == 3:
            td["action"] = torch.full_like(td["action"], 5)  # Spoils the attempt.
        td = env.step(td)
        frames.append(td["next"].clone().cpu())
        td = env.restart(env.step_mdp(td))
    return torch.stack(frames, 1)


@pytest.mark.parametrize(("options", "kernels"), [(STACKS[0], False), (STACKS[1], True)])
def test_the_step_traces_as_one_graph_and_plays_the_same_games(options, kernels, monkeypatch):
    if not kernels:
        monkeypatch.setattr(tables(torch.device("cpu")), "launch", None)
    graphs, env = [], make("cpu", compile=True, **options)
    torch.compiler.reset()
    env.compile_step(backend=lambda graph, _: graphs.append(graph) or graph.forward)
    found, expected = trajectory(env), trajectory(make("cpu", **options))
    assert (found == expected).all() and all(found[key].any() for key in ("done", "illegal", "moved"))
    assert 1 <= len(graphs) <= 3


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_the_step_compiled_to_machine_code_plays_the_same_games():
    torch.compiler.reset()
    found, expected = (trajectory(make("cpu", compile=each, **STACKS[0]), 120) for each in (True, False))
    torch.testing.assert_close(found.to_dict(), expected.to_dict())


@pytest.mark.parametrize(("options", "culprit"), [({"format": "fen"}, "Prompt"), ({"history": True}, "History")])
def test_a_stack_that_needs_the_host_says_so_when_asked_to_compile(options, culprit):
    with pytest.raises(llmenv.InputError, match=f"{culprit} must run on the host"):
        make("cpu", compile=True, **options)


@pytest.mark.cuda
@needs_cuda
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("options", STACKS)
def test_cuda_plays_the_same_games_as_the_cpu(options, compile):
    assert (trajectory(make("cuda", compile=compile, **options)) == trajectory(make("cpu", **options))).all()


@pytest.mark.cuda
@needs_cuda
def test_a_cuda_step_never_synchronises():
    env = make("cuda", **STACKS[0])
    policy, td = RandomLegal(env), env.reset()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(12):
            td = env.restart(env.step_mdp(env.step(policy(td))))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert env.games.episode.max() > 1 or env.games.played.min() > 0


@pytest.mark.cuda
@needs_cuda
def test_training_on_cuda_runs_in_bf16_with_a_ratio_near_one(tmp_path):
    from tests.support.runs import SMALL, WINDOWS

    metrics = llmenv.train(out=tmp_path, settings=SMALL | WINDOWS | {"device": "cuda"}).metrics
    assert max(line["first_ratio_error"] for line in metrics if line["phase"] == "ppo") < 0.05
