"""The PPO update."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from statistics import fmean

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.objectives import ClipPPOLoss

from llmenv.policies.lm.model import LanguageModel
from llmenv.policies.lm.sampling import Sampling
from llmenv.policies.lm.scoring import Scored
from llmenv.training.learner import Learner
from llmenv.training.rollout import Batch
from llmenv.training.settings import PPO
from llmenv.transforms.lexicon import Lexicon

Reference = Callable[[], AbstractContextManager[LanguageModel]]

_PROBE = 1e-3  # Adam ignores the scale of the read-out's loss, but gradient clipping would not.


class _Scores(nn.Module):
    """Actor and critic for `ClipPPOLoss`, answering from what one pass over the trees has scored."""

    def __init__(self) -> None:
        super().__init__()
        self.in_keys, self.out_keys = ["new_log_prob"], ["state_value"]

    def get_dist(self, td: TensorDictBase) -> "_Taken":
        return _Taken(td["new_log_prob"])

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        return td


class _Taken:
    def __init__(self, log_prob: Tensor) -> None:
        self._log_prob = log_prob

    def log_prob(self, _action: Tensor) -> Tensor:
        return self._log_prob


class Update:
    def __init__(
        self, settings: PPO, learner: Learner, lexicon: Lexicon, legal_only: bool, reference: Reference | None = None
    ) -> None:
        self.settings, self.learner, self.reference = settings, learner, reference
        self._sampling = lambda model: Sampling(model, lexicon, settings.temperature, legal_only)
        self.sampling = self._sampling(learner.model)
        # Only valid steps reach the loss, so its metrics need no mask.
        self.objective = ClipPPOLoss(
            _Scores(),
            _Scores(),
            clip_epsilon=settings.clip,
            critic_coeff=settings.value if settings.baseline == "value" else _PROBE,
            entropy_bonus=False,
            log_explained_variance=False,
            functional=False,
            reduction="sum",
            device=learner.actor.device,
        )
        self.objective.set_keys(sample_log_prob="action_log_prob")

    def __call__(self, batch: Batch, lr: float, seed: int) -> dict[str, float]:
        """Take the gradient steps for one batch with advantages. Returns their mean metrics."""
        settings, steps, rng = self.settings, batch.steps, np.random.default_rng(seed)
        data = batch.data.select("action", "action_log_prob", "advantage", "value_target").flatten()
        if self.reference is not None:
            data["reference"] = self._score_reference(batch, self.reference)
        (most,) = self.learner.cluster.max([len(steps.forest.trees)])
        orders = (rng.permutation(len(steps.forest.trees)) for _ in range(settings.epochs))
        minibatches = [part for order in orders for part in np.array_split(order, min(settings.minibatches, int(most)))]
        log: list[dict[str, float]] = []
        for trees in minibatches:
            means = self.learner.accumulate(
                steps, self.sampling, trees.tolist(), lambda s: self.loss(s, data), legality=settings.legality > 0
            )
            if log and 0 < settings.target_kl < means["kl"]:
                break
            log.append(means | {"grad_norm": self.learner.step(lr, means["loss"])})
        self.learner.publish()
        metrics = {name: fmean(each[name] for each in log) for name in log[0] if name != "ratio_error"}
        return metrics | {"first_ratio_error": log[0]["ratio_error"], "updates": len(log)}

    def loss(self, scored: Scored, data: TensorDictBase) -> dict[str, Tensor]:
        """Sums over the scored steps."""
        settings, td = self.settings, data[scored.index]
        # With a group baseline the value head is only a read-out, trained without touching the model.
        value = scored.value if settings.baseline == "value" else scored.probe
        out = self.objective(td.update({"new_log_prob": scored.log_prob, "state_value": value[:, None]}))
        parts = {"loss": out["loss_objective"] + out.get("loss_critic", 0.0)}
        if scored.log_legal is not None:
            parts["legality_loss"] = -scored.log_legal.sum()
            parts["loss"] = parts["loss"] + settings.legality * parts["legality_loss"]
        if self.reference is not None:
            parts["reference_kl"] = _kl(td["reference"] - scored.log_prob)
            parts["loss"] = parts["loss"] + settings.kl * parts["reference_kl"]
        drift = scored.log_prob.detach() - td["action_log_prob"]
        clipped = out["clip_fraction"] * len(drift)
        return parts | {"kl": _kl(drift), "clip_fraction": clipped, "ratio_error": drift.expm1().abs().sum()}

    @torch.no_grad()
    def _score_reference(self, batch: Batch, reference: Reference) -> Tensor:
        steps, log_probs = batch.steps, torch.zeros_like(batch.data["action_log_prob"]).flatten()
        with reference() as model:
            sampling = self._sampling(model)
            for trees in steps.forest.batches(range(len(steps.forest.trees)), self.learner.settings.tokens_per_pass):
                scored = steps.score(model, sampling, trees)
                log_probs[scored.index] = scored.log_prob
        return log_probs


def _kl(log_ratio: Tensor) -> Tensor:
    """An estimate of the KL divergence from the sampling policy that is never negative, summed."""
    log_ratio = log_ratio.clamp(max=20)
    return (log_ratio.expm1() - log_ratio).sum()
