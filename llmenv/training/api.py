"""`train`: from a recipe, or a run folder, to a finished run."""

import os
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llmenv.common.errors import InputError, RunError
from llmenv.common.limits import memory_advice
from llmenv.runs.folder import RunFolder
from llmenv.runs.signals import Interrupts, handling, terminate
from llmenv.training.config.recipe import flatten, load_recipe, validate
from llmenv.training.config.settings import TrainConfig

if TYPE_CHECKING:
    from torchrl.envs import Transform

    from llmenv.games.game import Game
    from llmenv.players import PlayerLike
    from llmenv.training.learning.custom import Advantage, PolicyLoss
    from llmenv.training.reporting.result import TrainResult
    from llmenv.training.world import World
    from llmenv.transforms.rewards import Rewards

_ADJUSTABLE = {"minutes", "iterations", "checkpoint_every", "logger", "device", "ppo.lr", "warmup.lr"}
_ADJUSTABLE |= {"optimizer.tokens_per_pass", "reward.engine_player", "reward.engines", "completions"}
_ADJUSTABLE |= {f"generator.{name}" for name in ("url", "max_gap", "wait", "folder", "server_folder")}
_MEMORY = "ppo.envs, optimizer.tokens_per_pass or positions.count"
_RECIPE, _GIVEN, _FINGERPRINTS = "recipe.json", "given_in_python", "fingerprints"


def train(
    recipe: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: str | os.PathLike[str] | None = None,
    game: "Game | None" = None,
    rewards: "Rewards | None" = None,
    transforms: "Sequence[Transform] | None" = None,
    opponent: "PlayerLike | None" = None,
    advantage: "Advantage | None" = None,
    loss: "PolicyLoss | None" = None,
    template: Callable[[Any], str] | None = None,
    callback: Callable[[dict[str, Any]], None] | None = None,
) -> "TrainResult":
    """Train a model, and return its before/after measures.

    Args:
        recipe: A built-in recipe's name or a TOML file. The default is `quickstart`, or `openings` if
            the settings name a model that is not of its kind.
        out: The run folder, which must be new. The default is the first free `runs/RECIPE`.
        settings: Changes to the recipe, such as `{"minutes": 2, "ppo.lr": 1e-4}`.
        resume: A run folder to continue from its last checkpoint, with the recipe that is stored there.
        game: A game of your own, in place of the recipe's.
        rewards: Functions `f(turn) -> float` by name, each added for a legal move and logged as `reward/NAME`.
            A turn has `position`, `move`, `next_position` and `history`: in chess, FENs and SAN.
            Under `every_reply`, a function is called for each attempt, and its turn has `reply` and `tokens` too.
        transforms: TorchRL transforms to append to the env. Training uses the reward that leaves the last.
        opponent: A player, such as a function `(games, mask) -> moves`, in place of the recipe's opponents.
        advantage: A function from returns [groups, samples] to advantages of that shape, in place of the group's
            baseline and of `ppo.normalise`.
        loss: A function `g(tokens)` that gives each token's loss, in place of the clipped one. `tokens` has
            `log_prob`, `old_log_prob`, `ratio`, `advantage` and `reference_log_prob`.
        template: A function `f(turn) -> str` that writes each prompt, in place of `prompt.text`.
        callback: Gets each line of `metrics.jsonl` as a dict, in place of the progress lines.
    """
    in_python: dict[str, object] = {"game": game, "rewards": rewards, "transforms": transforms, "opponent": opponent}
    in_python |= {"advantage": advantage, "loss": loss, "template": template}
    given = [name for name, value in in_python.items() if value is not None]
    name = _default_recipe(settings or {}) if recipe is None else os.fspath(recipe)
    folder = RunFolder(_RECIPE, out, resume)
    if resume is None:
        replaced = {} if opponent is None else {"env.opponent": "random"}
        replaced |= {} if template is None else {"prompt.text": ""}
        config = load_recipe(name, dict(settings or {}) | replaced)
    else:
        config = _resumed(folder, settings or {}, given)

    # Only now, so that a mistake in the settings is reported without the wait for these imports.
    from llmenv.runs.resuming import needing_consent, resume_hint
    from llmenv.training.builder import Extensions, build_trainer
    from llmenv.training.reporting.loggers import check_logger
    from llmenv.training.reporting.monitor import Monitor
    from llmenv.training.storage.rotation import last_checkpoint, read_checkpoint
    from llmenv.training.world import World
    from llmenv.transforms.rewards import as_terms

    terms = as_terms({} if rewards is None else rewards)
    extensions = Extensions(game, terms, transforms or (), opponent, advantage, loss, template)
    # SIGTERM must unwind even before the first step, as a server may hold an adapter by then.
    with memory_advice(_MEMORY), handling(terminate, signal.SIGTERM), folder as cleanup:
        world = cleanup.enter_context(closing(World(config.device)))
        check_logger(config.logger)
        fingerprints = _fingerprints(config, folder, world)
        trainer, remarks = build_trainer(config, world, extensions, cleanup)
        if prompts := trainer.collector.rollout.env.format.renderer.fingerprint():
            fingerprints["template"] = prompts
            if folder.stored.get(_FINGERPRINTS, {}).get("template", prompts) != prompts:
                raise InputError(f"template writes other prompts than when {folder.path} was started: give the same")
        world.barrier()  # Until every rank has seen that the folder is unused.
        if world.main:
            folder.take(Path(name).stem)
        folder.path = world.broadcast(folder.path)
        if (checkpoint := read_checkpoint(folder, world)) is not None:
            trainer.load_state_dict(*checkpoint)
            steps, iterations = trainer.progress.warmup_steps, trainer.progress.iterations
            remarks.append(f"Resuming after warm-up step {steps:,} and iteration {iterations:,}.")
        if world.main:
            folder.write({_RECIPE: config.model_dump() | {_GIVEN: given, _FINGERPRINTS: fingerprints}})
        folder.resume_hint = resume_hint("train", folder.path, needing_consent(_in_use(config)), in_python=bool(given))
        monitor = Monitor(folder, config.logger, trainer.progress.lines, callback, world.main)
        cleanup.callback(monitor.close)
        monitor.introduce(config, trainer.learner.actor, remarks)
        try:
            with handling(interrupts := Interrupts()):
                return trainer.run(folder, monitor, interrupts)
        except (RunError, OSError) as error:
            last = last_checkpoint(folder)
            kept = "no checkpoint was written yet" if last is None else f"the checkpoint {last} is intact"
            raise RunError(f"{error}; {kept}; {folder.resume_hint}") from error


def _default_recipe(settings: Mapping[str, Any]) -> str:
    """The learning rates of `quickstart` would wreck a pretrained model."""
    model = flatten(settings).get("model.name")
    if not model or not isinstance(model, str | Path):
        return "quickstart"
    from llmenv.games.styles import Template
    from llmenv.policies.lm.loading import load_tokenizer, read_card
    from llmenv.policies.lm.tiny import is_tiny

    format = read_card(model).format
    if format in ("pieces", "squares") and is_tiny(load_tokenizer(model)):
        return "quickstart" if format == "pieces" else "moves"
    if isinstance(format, Template) and "pieces" in format.fields:
        return "puzzles"
    return "pretrained" if format == "pieces" else "openings"


def _resumed(folder: RunFolder, overrides: Mapping[str, Any], given: list[str]) -> TrainConfig:
    """A run's stored settings. Repeating the command that started it is fine; changing its task is not."""
    from llmenv.runs.resuming import check_consent, redacted, same_setting

    path = folder.path
    stored = redacted(flatten({key: value for key, value in folder.stored.items() if key != _FINGERPRINTS}))
    overrides = redacted(flatten(overrides))
    stored |= {
        key: value for key, value in overrides.items() if key in stored and same_setting(key, value, stored[key])
    }
    # Earlier releases also took `reward`, which is the entry `function` of `rewards`.
    needed = list(dict.fromkeys("rewards" if name == "reward" else name for name in stored.pop(_GIVEN, [])))
    if needed != given:
        raise InputError(f"{path} was started with {' and '.join(needed) or 'nothing'} given in Python: give the same")
    old, new = (validate(stored, each, str(path / _RECIPE)) for each in ({}, overrides))
    before = flatten(old.model_dump())
    for key, value in flatten(new.model_dump()).items():
        if value != before.get(key) and key not in _ADJUSTABLE:
            raise InputError(f"{key} is {before.get(key)!r} in {path}, and cannot change on resuming")
    check_consent("train", path, _in_use(new), overrides)
    return new


def _fingerprints(config: TrainConfig, folder: RunFolder, world: "World") -> dict[str, str]:
    """Those of the inputs that a checkpoint does not hold. Refuses any that differs from a stored one."""
    from llmenv.runs.fingerprints import model_files, of_files
    from llmenv.runs.inputs import check_unchanged, file_digests

    warmup_file = config.warmup.file if config.warmup.steps or config.ppo.shortlist else ""
    files = {"positions.file": config.positions.file, "warmup.file": warmup_file}
    files["evaluation.puzzles"] = config.evaluation.puzzle_file
    found = file_digests(files) if world.main else {}
    frozen = config.model.lora or not config.model.train_embeddings
    if world.main and frozen and (base := model_files(config.model.name or None)):
        found["model.name"] = of_files(base)
    found = world.broadcast(found)
    if not isinstance(stored := folder.stored.get(_FINGERPRINTS, {}), dict):  # Version 1 stored none.
        raise InputError(f"{folder.path / _RECIPE} is damaged: {_FINGERPRINTS} is not an object")
    before = {key: stored.get(key, digest) for key, digest in found.items()}
    check_unchanged(found, before, folder.path, lambda key: f"{key} ({files.get(key, config.model.name)})")
    return found


def _in_use(config: TrainConfig) -> dict[str, Any]:
    """The settings by their dotted names, without the players that are never opened."""
    unused = {"reward.engine_player": not config.reward.engine, "env.opponent": bool(config.env.opponents)}
    return {key: value for key, value in flatten(config.model_dump()).items() if not unused.get(key)}
