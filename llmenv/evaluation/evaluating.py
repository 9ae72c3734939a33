"""`evaluate`: check every input, then measure."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from llmenv.catalog import find_device, find_game
from llmenv.common.errors import InputError
from llmenv.common.files.skips import Skips
from llmenv.common.files.text import FilePath
from llmenv.common.limits import MAX_ANSWERS, memory_advice
from llmenv.common.quoting import printable
from llmenv.evaluation.inputs import find_openings, find_positions, find_puzzles
from llmenv.evaluation.matches import play_match
from llmenv.evaluation.outputs import check_outputs
from llmenv.evaluation.puzzles import solve_puzzles
from llmenv.evaluation.result import Evaluation
from llmenv.evaluation.run import Run
from llmenv.evaluation.settings import Settings
from llmenv.evaluation.tasks import Questions, ask_tasks
from llmenv.evaluation.validity import measure_validity
from llmenv.games.game import Game
from llmenv.games.player import Analyst, BasePlayer
from llmenv.games.task import Task
from llmenv.games.task_files import find_task
from llmenv.players import PlayerLike, game_of, open_player
from llmenv.runs.folder import RunFolder
from llmenv.runs.journal import Account
from llmenv.runs.options import OPTIONS_FILE, RunOptions


def evaluate(
    player: PlayerLike | None = None, *, out: FilePath | None = None, resume: FilePath | None = None, **options: Any
) -> Evaluation:
    """Measure a player's move validity and, if asked, its games, puzzles and tasks.

    `player` is a name as in `find_player`, or a ready-made player. The options are the fields of `Settings`,
    which are those of `llmenv eval`: `evaluate("runs/a", samples=8, games=20, opponent="greedy")`.
    `out` is a new folder that keeps every reply, and `resume` is one to go on with, without asking for those again.
    Without either, an endpoint's replies are kept in a new folder under `runs/`.

    Bad input raises `InputError` before any move is asked for and before any file is written. A later `RunError` or
    `KeyboardInterrupt` has all that was measured until then as its `result`.
    """
    options |= {} if player is None else {"player": player}
    if (task := options.pop("task", None)) is not None:
        options["task"] = list(task) if isinstance(task, list | tuple) else [task]
    with memory_advice("--limit, --samples or --batch"), RunFolder(OPTIONS_FILE, out, resume) as folder:
        result, run = _measure(RunOptions("eval", folder, options))
        run.conclude(result)
        return result


def _measure(stored: RunOptions) -> tuple[Evaluation, Run]:
    folder, options = stored.folder, dict(stored.values)
    if (player := options.pop("player", None)) is None:
        raise InputError("name a player, or a folder to resume")
    settings = Settings.of(options)
    skips = Skips(settings.strict, check_all=stored.first_version == 1)
    sources = [player, settings.opponent, settings.positions, settings.openings, settings.puzzles]
    sources += stored.located(settings.task)
    check_outputs([settings.save_answers, settings.save_games, settings.report], sources, folder.file(""))
    # The rules stay on the CPU: only models go to the device.
    game = find_game(settings.game or getattr(player, "game", None) or game_of(player) or "chess")
    no_claims = game.without_claims()
    tasks = _find_tasks(no_claims, settings, stored, skips)
    uses_positions = settings.samples != 0 or any(task.uses_positions for task in tasks)
    if settings.positions is not None and not uses_positions:
        raise InputError("positions need at least 1 sample, or a task that is asked in them")
    positions = find_positions(no_claims, settings, skips) if uses_positions else None
    questions = [Questions.of(task, positions.starts if positions else None, settings) for task in tasks]
    openings = find_openings(game, settings, skips) if settings.games else None
    puzzles = find_puzzles(game, settings.puzzles, settings, skips) if settings.puzzles else None

    with ExitStack() as stack:
        engine = stack.enter_context(closing(game.open_engine(settings.engine))) if settings.engine else None
        own = seat(player, game, settings, stack, own=True)
        pair = (own, seat(settings.opponent, game, settings, stack, own=False))
        names = (name_of(player, own), name_of(settings.opponent, pair[1]))
        samples = own.samples if settings.samples is None else settings.samples
        for each in questions:
            each.check(own)
        _check_size("positions", len(positions.starts) if positions else 0, samples)
        _check_size("puzzles", len(puzzles or ()), settings.puzzle_samples)
        check_prices(pair, settings)

        seats = {"player": (player, own), "opponent": (settings.opponent, pair[1])}
        journal = stored.start(seats, settings.max_cost, {each.task.name: each.digest() for each in questions})
        accounts = [Account(journal, name) for name in seats]
        stack.enter_context(pair[1].configured(journal=accounts[1]))
        stack.enter_context(own.configured(journal=accounts[0]))
        run = Run(settings, folder, settings.batch or min(each.batch for each in pair), engine)
        validity = measure_validity(own, positions, samples, run) if positions and samples else None
        with accounts[0].untimed():
            answered = ask_tasks(own, questions, validity.answers if validity else [], run)
        result = Evaluation(
            player=names[0],
            game=no_claims,
            validity=validity,
            tasks=answered,
            games=play_match(pair, names, openings, run) if openings and not run.failure else None,
            puzzles=solve_puzzles(own, no_claims, puzzles, run) if puzzles is not None and not run.failure else None,
            setup=_setup(pair, engine, settings, uses_positions),  # After the measures, which may lower a token limit.
            skipped=skips,
            finished_positions=positions.over if positions else 0,
            usage=accounts[0].usage,
            opponent_usage=accounts[1].usage,
            stopped=run.stopped,
        )
    return result, run


def _find_tasks(game: Game, settings: Settings, stored: RunOptions, skips: Skips) -> list[Task]:
    tasks: dict[str, Task] = {}
    for given in settings.task:
        task = find_task(given if given in list(game.tasks) else stored.located(given), game, skips)
        if task.name in tasks:
            raise InputError(f"two tasks are named {task.name}: give each once, and files different names")
        tasks[task.name] = task
    return list(tasks.values())


def seat(who: PlayerLike, game: Game, settings: Settings, stack: ExitStack, *, own: bool) -> BasePlayer:
    """A player that samples as the `settings` say until the `stack` closes. The prompt options are for `own` ones."""
    prompt = settings.given() | {"legal_only": settings.legal_only} if own else {}
    if own and not isinstance(who, str | os.PathLike) and settings.given():
        raise InputError("a ready-made player keeps its own prompt: set the format where you make it")
    found = stack.enter_context(open_player(who, game, device=find_device(settings.device), **prompt))
    stack.enter_context(found.configured(legal_only=settings.legal_only or None, **settings.sampling()))
    return found


def _check_size(what: str, count: int, samples: int) -> None:
    if count * samples > MAX_ANSWERS:
        raise InputError(f"{count:,} {what} × {samples:,} samples is over the limit of {MAX_ANSWERS:,}")


def check_prices(players: Iterable[BasePlayer], settings: Settings) -> None:
    if settings.max_cost is not None and not any(player.priced for player in players):
        raise InputError("max_cost needs an endpoint with prices, as in URL,input_price=0.15,output_price=0.6")


def name_of(given: PlayerLike, player: BasePlayer) -> str:
    return printable(os.fspath(given) if isinstance(given, str | os.PathLike) else player.name)


def _setup(
    pair: tuple[BasePlayer, BasePlayer], engine: Analyst | None, settings: Settings, uses_positions: bool
) -> dict[str, Any]:
    """What a reader needs to repeat the measurement."""
    setup = pair[0].setup()
    if settings.games and (opponent := pair[1].setup()):
        setup["opponent"] = opponent
    if uses_positions:
        source = settings.positions
        named = os.fspath(source) if isinstance(source, str | os.PathLike) else "given"
        setup["positions"] = "random play" if source is None else named
    files = {name: os.fspath(path) for name in ("openings", "puzzles") if (path := getattr(settings, name))}
    if settings.task:
        setup["tasks"] = ", ".join(each.name if isinstance(each, Task) else os.fspath(each) for each in settings.task)
        setup["task_tokens"] = settings.task_tokens
    plies = {"plies": "{}–{}".format(*settings.plies)} if settings.plies else {}
    judge = {"engine": f"{engine.name} ({settings.engine})"} if engine else {}
    setup |= plies | files | judge | {"seed": settings.seed}
    with suppress(PackageNotFoundError):  # A checkout runs without being installed.
        setup["llmenv"] = version("llmenv")
    return setup
