"""Run under torchrun with two ranks. Saves the gradient that they find for an uneven split of one batch."""

import sys
from contextlib import ExitStack
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor

import llmenv
from llmenv.training import advantages
from llmenv.training.cluster import Cluster
from llmenv.training.parts import Parts
from llmenv.training.recipe import load_recipe
from tests.support.runs import SMALL, WINDOWS

SETTINGS = SMALL | WINDOWS | {"optimizer.name": "adamw", "optimizer.tokens_per_pass": 150, "model.layers": 2}


def gradient(cluster, share, fsdp=False):
    """`share` picks this rank's trees from a batch that is the same on every rank."""
    rank, cluster.rank = cluster.rank, 0
    parts = Parts(load_recipe("quickstart", SETTINGS | {"optimizer.fsdp": fsdp}), cluster, None, None, ExitStack())
    cluster.rank = rank
    batch = parts.rollouts.window(5, budget=512)
    advantages.estimate(batch.data, parts.settings.ppo)
    data = batch.data.select("action", "action_log_prob", "advantage", "value_target").flatten()
    trees = range(len(batch.steps.forest.trees))[share]
    parts.learner.accumulate(batch.steps, parts.update.sampling, trees, lambda scored: parts.update.loss(scored, data))
    grads = [weight.grad for weight in parts.learner.model.parameters()]
    assert all(isinstance(grad, DTensor) == fsdp for grad in grads)
    return torch.cat([(grad.full_tensor() if fsdp else grad).flatten() for grad in grads])


if __name__ == "__main__":
    folder, cluster = Path(sys.argv[1]), Cluster("cpu")
    splits = {"uneven": (slice(2), slice(2, None)), "idle": (slice(None), slice(0))}
    found = {
        f"{name} fsdp={fsdp}": gradient(cluster, shares[cluster.rank], fsdp)
        for name, shares in splits.items()
        for fsdp in (False, True)
    }
    if cluster.main:
        save_file(found, folder / "gradients.safetensors")
    for fsdp in (False, True):
        settings = SETTINGS | {"optimizer.fsdp": fsdp, "ppo.schedule": "constant", "ppo.kl": 0.1}
        llmenv.train(out=folder / f"whole-{fsdp}", settings=settings | {"iterations": 4})
        llmenv.train(out=folder / f"resumed-{fsdp}", settings=settings | {"iterations": 2})
        llmenv.train(resume=folder / f"resumed-{fsdp}", settings={"iterations": 4})
    cluster.close()
