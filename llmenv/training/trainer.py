"""The training loop."""

import signal
import time
from dataclasses import asdict
from pathlib import Path

from llmenv.games.errors import InputError
from llmenv.policies.lm.player import ModelPlayer
from llmenv.training import advantages, models, statistics
from llmenv.training.checkpoint import FORMAT_VERSION, read_state, write_state
from llmenv.training.folder import RESULTS, RunFolder
from llmenv.training.monitor import Monitor
from llmenv.training.optimizers import rate
from llmenv.training.parts import Parts
from llmenv.training.positions import derive
from llmenv.training.progress import Interrupts, Progress
from llmenv.training.result import TrainResult
from llmenv.training.rollout import Batch

_WARMUP, _POOL, _GAMES, _SHUFFLE = range(4)  # Purposes of seeds.


class Trainer:
    """Every random choice follows from the seed, the rank and the step, so a resumed run repeats none and
    misses none."""

    def __init__(self, parts: Parts, folder: RunFolder) -> None:
        self.parts, self.settings, self.folder, self.cluster = parts, parts.settings, folder, folder.cluster
        self.progress = Progress()
        if (checkpoint := folder.last_checkpoint()) is not None:
            self._load(checkpoint)

    def run(self, monitor: Monitor, interrupts: Interrupts) -> TrainResult:
        self.monitor, self.interrupts, progress = monitor, interrupts, self.progress
        if "before" not in progress.scores:
            progress.scores["before"] = self._evaluate("before")
        if progress.phase == "warmup":
            self._warm_up()
        while (share := progress.of_ppo(self.settings)) < 1:
            with progress.timed(self.cluster):
                metrics = self._iterate(share)
            progress.iterations += 1
            progress.scores.pop("ppo", None)
            self._log("ppo", progress.iterations, metrics, share)
            if self.settings.evaluation.every and progress.iterations % self.settings.evaluation.every == 0:
                with progress.timed(self.cluster):
                    self._evaluate("ppo")
            self._pause(progress.iterations)
        return self._finish()

    def _iterate(self, share: float) -> dict[str, float]:
        """One iteration of PPO: collect, estimate, update."""
        parts, ppo, number, start = self.parts, self.settings.ppo, self.progress.iterations, time.perf_counter()
        batch = self._collect(number)
        data = batch.data
        metrics = statistics.summarise(data, parts.env.format.reader.lexicon.word_of_move, self.cluster)

        advantages.add_variety_bonus(data, self.settings.reward.variety)
        advantages.estimate(data, ppo)
        advantages.normalise(data, self.cluster, centre=ppo.baseline == "value")
        metrics["explained_variance"] = statistics.explained_variance(data)

        lr = rate(ppo.lr, ppo.schedule, number, share)
        metrics |= parts.update(batch, lr, derive(parts.seed, _SHUFFLE, number))
        return metrics | {"lr": lr, "tokens_per_second": metrics["tokens"] / (time.perf_counter() - start)}

    def _collect(self, number: int) -> Batch:
        parts, ppo = self.parts, self.settings.ppo
        if isinstance(parts.opponent, ModelPlayer):
            parts.opponent.policy.decoder.forget()
            if number % self.settings.env.freeze_every == 0:
                parts.freeze("opponent")
        if fresh := number % self.settings.positions.refresh == 0:
            self._use_pool(number)
        seed = derive(parts.seed, _GAMES, number)
        if ppo.baseline == "group":  # Rows with one seed draw the same start, and the same random replies.
            parts.env.games.seed([seed + row // ppo.group for row in range(ppo.envs)])
            parts.rollouts.restart()
            return parts.rollouts.episodes()
        if fresh:
            parts.env.games.seed(seed)
            parts.rollouts.restart()
        return parts.rollouts.window(ppo.steps, self.settings.optimizer.tokens_per_pass)

    def _use_pool(self, iteration: int) -> None:
        seed = derive(self.parts.seed, _POOL, iteration // self.settings.positions.refresh)
        self.parts.env.use_starts(self.parts.pools.draw(seed))

    def _warm_up(self) -> None:
        parts, progress, wanted = self.parts, self.progress, self.settings.warmup
        while parts.teacher is not None and (share := progress.of_warmup(self.settings)) < 1:
            lr = rate(wanted.lr, wanted.schedule, progress.warmup_steps, share)
            with progress.timed(self.cluster):
                metrics = parts.teacher.teach(progress.warmup_steps, lr, derive(parts.seed, _WARMUP))
            progress.warmup_steps += 1
            self._log("warmup", progress.warmup_steps, metrics | {"lr": lr}, share)
            self._pause(progress.warmup_steps)
        parts.learner.publish()
        parts.learner.restart()
        parts.freeze("reference")
        progress.phase, progress.warmup_seconds = "ppo", progress.seconds
        if progress.warmup_steps:
            progress.scores["warmup"] = self._evaluate("warmup")

    def _evaluate(self, stage: str) -> dict[str, float]:
        """Measure on held-out positions. With periodic evaluation, also keep the best model so far."""
        parts, progress, wanted = self.parts, self.progress, self.settings.evaluation
        scores = parts.examiner(parts.model) if self.cluster.main else {}
        if self.cluster.main and parts.teacher and (loss := parts.teacher.held_out_loss()) is not None:
            scores["held_out_loss"] = loss
        if self.cluster.main and wanted.every and (progress.best is None or scores[wanted.best] > progress.best):
            progress.best = scores[wanted.best]
            self._save_model("best")
        self._log("evaluation", progress.iterations, {"stage": stage, **scores})
        self.monitor.log_game(parts.examiner.sample_game, progress.iterations)
        return scores

    def _finish(self) -> TrainResult:
        progress = self.progress
        if progress.iterations and "ppo" not in progress.scores:
            self._save()  # First, so that nothing is lost if the evaluation is cut short.
            progress.scores["ppo"] = self._evaluate("ppo")
        self._save()
        if self.cluster.main:
            self._save_model("model")
            self.folder.write_json(RESULTS, {"format_version": FORMAT_VERSION, "scores": progress.scores})
        self.monitor.plot()
        return TrainResult(self.folder.path, progress.scores, self.monitor.history, self.settings.evaluation)

    def _log(self, phase: str, step: int, metrics: dict, share: float = 0.0) -> None:
        line = {"phase": phase, "iteration": step, "seconds": round(self.progress.seconds, 3)}
        self.monitor.log(line | metrics, share)

    def _pause(self, step: int) -> None:
        """Between steps: save if it is time to, and stop if that was asked for."""
        every, (stop,) = self.settings.checkpoint_every, self.cluster.max([self.interrupts.received])
        if stop or (every and step % every == 0):
            with self.progress.timed(self.cluster):
                self._save()
        if stop:
            if self.cluster.main:
                self._save_model("model")
            self.monitor.plot()
            self.monitor.say(f"Stopped and saved; {self.folder.way_back()}")
            raise KeyboardInterrupt if stop == signal.SIGINT else SystemExit(128 + int(stop))

    def _save_model(self, name: str) -> None:
        parts = self.parts
        self.folder.write_folder(name, lambda path: models.save(path, parts.model, parts.tokenizer, parts.card))

    def _save(self) -> None:
        self.parts.learner.publish()
        self.progress.metric_lines = self.monitor.lines
        state = {"progress": asdict(self.progress), "parts": self.parts.snapshot()}
        self.folder.write_checkpoint(lambda path: write_state(path / f"rank-{self.cluster.rank}", state))

    def _load(self, checkpoint: Path) -> None:
        if (ranks := len(list(checkpoint.glob("rank-*.json")))) not in (0, self.cluster.size):
            raise InputError(f"{checkpoint} was written by {ranks} processes: resume it with as many")
        state = read_state(checkpoint / f"rank-{self.cluster.rank}", self.cluster.device)
        self.progress = Progress(**state["progress"])
        if self.progress.iterations:
            self._use_pool(self.progress.iterations - 1)
        self.parts.restore(state["parts"])
