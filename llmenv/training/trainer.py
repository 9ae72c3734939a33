"""The training loop."""

import signal
import time
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from llmenv.games.noise import derive
from llmenv.games.starts import Starts
from llmenv.policies.server import ServerError
from llmenv.runs.folder import RunFolder
from llmenv.runs.signals import Interrupts
from llmenv.training.collection.collectors import Collector
from llmenv.training.collection.opponents import Opponents
from llmenv.training.collection.positions import Pools, Purpose
from llmenv.training.collection.trajectory import Trajectory, join
from llmenv.training.config.settings import TrainConfig
from llmenv.training.generator import Batch, Generator
from llmenv.training.learning import advantages
from llmenv.training.learning.custom import Advantage
from llmenv.training.learning.learner import Learner
from llmenv.training.learning.models import ModelWriter
from llmenv.training.learning.optimizers import learning_rate
from llmenv.training.learning.ppo import PPO
from llmenv.training.learning.warmup import Warmup
from llmenv.training.progress import Progress
from llmenv.training.reporting.card import model_card
from llmenv.training.reporting.completions import Completion, sample_completions
from llmenv.training.reporting.metrics import summarise
from llmenv.training.reporting.monitor import Monitor
from llmenv.training.reporting.result import TrainResult
from llmenv.training.reporting.validation import Validator
from llmenv.training.storage.rotation import write_checkpoint
from llmenv.training.storage.upgrade import upgrade
from llmenv.training.world import World

RESULTS, RESULTS_VERSION = "results.json", 1


@dataclass
class Trainer:
    """Runs the warm-up and PPO. All randomness follows from `seed` and the step, so a run resumes exactly."""

    config: TrainConfig
    world: World
    seed: int
    pools: Pools
    opponents: Opponents
    collector: Collector
    learner: Learner
    warmup: Warmup | None
    ppo: PPO
    validator: Validator
    writer: ModelWriter
    advantage: Advantage | None = None
    """The user's own, whose results are not normalised."""
    generator: Generator | None = None
    """Where servers sample."""
    progress: Progress = field(default_factory=Progress)
    completions: list[Completion] = field(default_factory=list)
    """A sample of the last iteration's replies, on the main rank."""

    def run(self, folder: RunFolder, monitor: Monitor, interrupts: Interrupts) -> TrainResult:
        self.folder = folder
        self.monitor = monitor
        self.interrupts = interrupts
        if self.generator is None:
            return self._train()
        if self.world.main:
            self.generator.replace_earlier(folder)
        for server in self.generator.servers:
            server.interrupted = lambda: bool(interrupts.received)
        try:
            return self._train()
        except ServerError:
            # The generator raises it on every rank, and has kept the games as they were before the batch.
            self._save()
            if stop := self._signal():
                self._stop(stop)
            self._save_unfinished()
            raise

    def _train(self) -> TrainResult:
        config, progress = self.config, self.progress
        if "before" not in progress.scores:
            self._evaluate("before")
        if progress.phase == "warmup":
            self._warm_up()
        if progress.warmup_steps and not progress.iterations and "warmup" not in progress.scores:
            self._evaluate("warmup")
        if progress.iterations and "ppo" not in progress.scores:  # A server may have failed during it.
            self._evaluate_if_due()
        while (share := progress.of_ppo(config)) < 1:
            with progress.timed(self.world):
                metrics = self.iterate(share)
            progress.iterations += 1
            progress.scores.pop("ppo", None)
            self.monitor.log_completions(self.completions, progress.iterations)
            self._log("ppo", progress.iterations, metrics, progress.of_ppo(config))
            if config.snapshot_every and progress.iterations % config.snapshot_every == 0:
                self._save_model(f"iteration-{progress.iterations}")
            self._evaluate_if_due()
            self._pause(progress.iterations)
        return self._finish()

    def iterate(self, share: float) -> dict[str, float]:
        """One iteration of PPO, when a `share` of it is done: collect, estimate, update. Returns the metrics."""
        config = self.config.ppo
        iteration = self.progress.iterations
        start = time.perf_counter()

        trajectory, sampling = self._next_batch(iteration)

        advantages.estimate(trajectory, config, self.advantage)
        keep = self._to_learn_from(trajectory)
        if config.normalise == "batch" and self.advantage is None:
            advantages.normalise(trajectory, keep, self.world, centre=not config.in_groups)

        lr = learning_rate(config.lr, config.schedule, iteration, share)
        losses = self.ppo.update(trajectory.only(keep), lr, derive(self.seed, Purpose.SHUFFLE, iteration))

        reader = self.collector.env.format.reader
        if self.world.main and self.config.completions:
            seed = derive(self.seed, Purpose.COMPLETIONS, iteration)
            self.completions = sample_completions(trajectory, reader, self.config.completions, seed)
        metrics = summarise(trajectory, reader.lexicon.word_of_move, self.world) | sampling | losses
        return metrics | {"lr": lr, "tokens_per_second": metrics["tokens"] / (time.perf_counter() - start)}

    def collect(self, iteration: int) -> Trajectory:
        env = self.collector.env
        seed = derive(self.seed, Purpose.GAMES, iteration)
        self.opponents.begin(iteration)
        progress, positions = self.progress, self.config.positions
        stage = max(progress.starts_stage, positions.stage_at(self._share_at(iteration)))  # Even if the budget grew.
        if iteration % positions.refresh == 0 or stage != progress.starts_stage:
            progress.starts_stage = stage
            env.use_starts(self._pool_at(iteration), keep_games=iteration > 0)
        if not iteration:
            env.games.seed(seed)
            self.collector.rollout.reset()
        return self.collector.collect(seed)

    def state_dict(self) -> dict[str, Any]:
        begun = dict(self.generator.games or {}) if self.generator else {}
        stage = begun.pop("starts_stage", self.progress.starts_stage)
        state = {name: begun.get(name) or component.state_dict() for name, component in self._components().items()}
        state["progress"]["starts_stage"] = stage
        return state

    def load_state_dict(self, version: int, state: dict[str, Any]) -> None:
        state = upgrade(version, state, self._pool_at, self.collector.env.format.reader)
        for name, component in self._components().items():
            component.load_state_dict(state[name])

    def _components(self) -> dict[str, Any]:
        """The objects that a checkpoint saves. Their names are part of its format."""
        optional = {"warmup": self.warmup, "generator": self.generator if self.config.generator.lag else None}
        return {
            "progress": self.progress,
            "learner": self.learner,
            "env": self.collector.env,
            "collector": self.collector.rollout,
            "opponents": self.opponents,
            "ppo": self.ppo,
        } | {name: part for name, part in optional.items() if part}

    def _copy_games(self) -> dict[str, Any]:
        """The part of the state that sampling a batch changes."""
        parts = {"collector": self.collector.rollout.state_dict(), "opponents": self.opponents.state_dict()}
        return deepcopy(parts) | {"env": self.collector.env.state_dict(), "starts_stage": self.progress.starts_stage}

    def _next_batch(self, iteration: int) -> Batch:
        generator, sample = self.generator, partial(self._sample, iteration)
        trajectory, metrics = generator.take(sample, self._copy_games) if generator else sample()
        metrics |= {"opponents": self.opponents.active}
        metrics |= {"starts_stage": self.progress.starts_stage} if self.config.positions.stages else {}
        # Before the next batch begins, as this may bring in an opponent.
        ended = trajectory.done & trajectory.valid
        counts = (ended, ended & (trajectory.result > 0), ended & (trajectory.result < 0))
        games, wins, losses = self.world.sum([float(each.sum()) for each in counts])
        self.opponents.record(games, wins / max(1, games), losses / max(1, games))
        if generator:
            ahead = partial(self._sample, iteration + 1) if self._share_at(iteration + 1) < 1 else None
            metrics |= generator.accept(trajectory, ahead, self._copy_games)
        return trajectory, metrics

    def _share_at(self, iteration: int) -> float:
        return replace(self.progress, iterations=iteration).of_ppo(self.config)

    def _sample(self, iteration: int) -> Batch:
        """All that an iteration samples, with its rewards, and the metrics of dynamic sampling.

        That takes further rounds until the ranks together have as many informative groups as one round has groups.
        With servers each rank finds its own share, as it may be sampling while the others train.
        """
        config = self.config.ppo
        rounds = [self.collect(iteration)]
        total, ranks = (list, 1) if self.generator else (self.world.sum, self.world.size)
        found, wanted = 0.0, config.envs * ranks
        while True:
            advantages.add_variety_bonus(rounds[-1], self.config.reward.variety)
            if not config.dynamic_sampling:
                return rounds[0], {}
            found += total([float(advantages.informative(rounds[-1], config).sum())])[0]
            if found >= wanted or len(rounds) == config.max_rounds:
                return join(rounds), {"rounds": len(rounds), "informative": found / wanted / len(rounds)}
            rounds.append(self.collector.collect(derive(self.seed, Purpose.GAMES, iteration, len(rounds))))

    def _to_learn_from(self, trajectory: Trajectory) -> Tensor:
        """[B, T] The valid steps, except in dropped groups and in positions that the run is measured on."""
        keep = trajectory.valid
        if self.config.ppo.dynamic_sampling:
            keep = keep & advantages.informative(trajectory, self.config.ppo)[:, None]
        if trajectory.position is not None:
            keep = keep & ~torch.isin(trajectory.position, self.pools.measured.to(keep.device))
        return keep

    def _pool_at(self, iteration: int) -> Starts:
        seed = derive(self.seed, Purpose.POOL, iteration // self.config.positions.refresh)
        return self.pools.in_stage(self.progress.starts_stage).draw(seed)

    def _warm_up(self) -> None:
        config, progress = self.config.warmup, self.progress
        if self.warmup is not None:
            while (share := progress.of_warmup(self.config)) < 1:
                lr = learning_rate(config.lr, config.schedule, progress.warmup_steps, share)
                with progress.timed(self.world):
                    metrics = self.warmup.update(progress.warmup_steps, lr)
                progress.warmup_steps += 1
                self._log("warmup", progress.warmup_steps, metrics | {"lr": lr}, progress.of_warmup(self.config))
                self._pause(progress.warmup_steps)
            self.warmup.finish()
        self.learner.sync_weights()
        self.learner.reset_optimizers()
        self.ppo.anchor()
        progress.phase = "ppo"
        progress.warmup_seconds = progress.seconds
        if progress.warmup_steps:
            self._save_model("warmup")

    def _evaluate_if_due(self) -> None:
        if (every := self.config.evaluation.every) and self.progress.iterations % every == 0:
            with self.progress.timed(self.world):
                self._evaluate("ppo")

    def _evaluate(self, stage: str) -> None:
        """Measure on held-out positions. With periodic evaluation, also keep the best model so far."""
        config, progress = self.config.evaluation, self.progress
        scores = progress.scores[stage] = self._measure()
        if config.every:
            # Without games, the legal rate is the only measure.
            found = self.world.broadcast(scores.get(config.best, scores.get("legal_rate", 0.0)))
            if progress.best is None or found > progress.best:
                progress.best = found
                self._save_model("best")
        self._log("evaluation", progress.iterations, {"stage": stage, **scores})
        self.monitor.log_game(self.validator.sample_game, progress.iterations)

    def _measure(self) -> dict[str, float]:
        measure = partial(self.validator, self.folder.path / "games.jsonl")
        if self.generator is None:
            return measure() | self.validator.extras() if self.world.main else {}
        scores = self.generator.evaluate(measure) | self.validator.extras()  # A sharded model needs every rank.
        self.learner.reshard()
        return scores if self.world.main else {}

    def _finish(self) -> TrainResult:
        progress = self.progress
        if progress.iterations and "ppo" not in progress.scores:
            self._save()  # First, so that nothing is lost if the evaluation is cut short.
            self._evaluate("ppo")
        self._save()
        history, position = self.monitor.history, self.validator.example()
        result = TrainResult(self.folder.path, progress.scores, history, self.config.evaluation, position)
        self._save_model("model", result)
        self.monitor.plot()
        for shortfall in progress.shortfalls(self.config):
            self.monitor.say(
                f"Warning: {shortfall} The machine is slow or busy, or the work larger: give it more minutes."
            )
        return result

    def _log(self, phase: str, step: int, metrics: dict[str, Any], share: float = 0.0) -> None:
        line = {"phase": phase, "iteration": step, "seconds": round(self.progress.seconds, 3)}
        self.monitor.log(line | metrics, share)

    def _pause(self, step: int) -> None:
        """Between steps: save if it is time to, and stop if that was asked for."""
        every = self.config.checkpoint_every
        stop = self._signal()
        if stop or (every and step % every == 0):
            with self.progress.timed(self.world):
                self._save()
        if stop:
            self._stop(stop)

    def _signal(self) -> int:
        """The one that any rank has received, or 0."""
        return int(self.world.max([self.interrupts.received])[0])

    def _stop(self, number: int) -> NoReturn:
        self._save_unfinished()
        self.monitor.say("Stopped and saved.")
        raise (KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)) from None

    def _save_unfinished(self) -> None:
        if not (self.folder.path / RESULTS).exists():  # A finished run keeps the model that its results describe.
            self._save_model("model")
            self.monitor.plot()

    def _save_model(self, name: str, result: TrainResult | None = None) -> None:
        """Save the model as `name`. A `result` is saved atomically with it, so that the two always match."""
        weights = self.learner.whole_weights()
        if not self.world.main:
            return

        def write_model(folder: Path) -> None:
            self.writer.write_model(weights, folder)
            if result is not None:
                card = model_card(self.config, self.validator.player, result)
                (folder / "README.md").write_text(card, encoding="utf-8", errors="backslashreplace")

        parts: dict[str, Any] = {name: write_model}
        if name == "model" and self.writer.has_adapter:
            parts["adapter"] = partial(self.writer.write_adapter, weights)
        if result is not None:
            parts[RESULTS] = {"format_version": RESULTS_VERSION, "scores": result.scores}
        self.folder.write(parts)

    def _save(self) -> None:
        self.learner.sync_weights()
        self.progress.metric_lines, self.progress.completion_lines = self.monitor.lines.values()
        write_checkpoint(self.folder, self.world, self.state_dict())
