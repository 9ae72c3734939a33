"""`train`: from a recipe, or a run folder, to a finished run."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llmenv.games.errors import InputError, RunError
from llmenv.training.recipe import flatten, load_recipe, validate
from llmenv.training.settings import Settings

if TYPE_CHECKING:
    from llmenv.games.game import Game
    from llmenv.training.result import TrainResult

_ADJUSTABLE = {"minutes", "iterations", "checkpoint_every", "logger", "device", "ppo.lr", "warmup.lr"}
_ADJUSTABLE |= {"optimizer.tokens_per_pass", "reward.engine_player", "reward.engines"}
_GIVEN = "given_in_python"


def train(
    recipe: str | os.PathLike[str] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: str | os.PathLike[str] | None = None,
    game: "Game | None" = None,
    reward: Callable[[str, str], float] | None = None,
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
        reward: `reward(position, move)` is added for each legal move. In chess it gets a FEN and SAN.
        callback: Gets each line of `metrics.jsonl` as a dict, in place of the progress lines.
    """
    given = [name for name, value in {"game": game, "reward": reward}.items() if value is not None]
    name = _default_recipe(settings or {}) if recipe is None else os.fspath(recipe)
    if resume is None:
        wanted = load_recipe(name, settings or {})
    elif out is not None and Path(out).resolve() != Path(resume).resolve():
        raise InputError("a resumed run stays in its folder: leave out the output folder")
    else:
        wanted = _resumed(Path(resume), settings or {}, given)

    # Only now, so that a mistake in the settings is reported without the wait for these imports.
    from llmenv.training.cluster import Cluster
    from llmenv.training.folder import RECIPE, RunFolder, check_unused, unused_path
    from llmenv.training.monitor import Monitor, check_logger
    from llmenv.training.parts import Parts
    from llmenv.training.progress import Interrupts
    from llmenv.training.trainer import Trainer

    with ExitStack() as cleanup:
        cluster = cleanup.enter_context(closing(Cluster(wanted.device)))
        path = Path(resume or out or cluster.share(str(unused_path(Path(name).stem)))).expanduser()
        if resume is None:
            check_unused(path)
        check_logger(wanted.logger)
        parts = Parts(wanted, cluster, game, reward, cleanup)
        cluster.wait()  # Until every rank has seen that the folder is unused.
        folder = cleanup.enter_context(closing(RunFolder(path, cluster, fresh=resume is None)))
        trainer = Trainer(parts, folder)
        if cluster.main:
            folder.write_json(RECIPE, wanted.model_dump() | {_GIVEN: given})
        monitor = Monitor(folder, wanted.logger, trainer.progress.metric_lines, callback)
        cleanup.callback(monitor.close)
        monitor.introduce(parts)
        try:
            return trainer.run(monitor, cleanup.enter_context(Interrupts()))
        except (RunError, OSError) as error:
            raise RunError(f"{error}; {folder.way_back()}") from error


def _default_recipe(settings: Mapping[str, Any]) -> str:
    """The learning rates of `quickstart` would wreck a pretrained model."""
    model = flatten(settings).get("model.name")
    if not model or not isinstance(model, str | Path):
        return "quickstart"
    from llmenv.policies.lm.loading import read_card

    return "quickstart" if read_card(model).format == "squares" else "openings"


def _resumed(path: Path, overrides: Mapping[str, Any], given: list[str]) -> Settings:
    """A run's stored settings. Repeating the command that started it is fine; changing its task is not."""
    from llmenv.training.folder import RECIPE, read_recipe

    stored = flatten(read_recipe(path))
    if (needed := stored.pop(_GIVEN, [])) != given:
        raise InputError(f"{path} was started with {' and '.join(needed) or 'nothing'} given in Python: give the same")
    old, new = (validate(stored, each, str(path / RECIPE)) for each in ({}, overrides))
    before = flatten(old.model_dump())
    for key, value in flatten(new.model_dump()).items():
        if value != before[key] and key not in _ADJUSTABLE:
            raise InputError(f"{key} is {before[key]!r} in {path}, and cannot change on resuming")
    return new
