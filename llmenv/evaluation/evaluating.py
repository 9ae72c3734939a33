"""`evaluate`: check every input, then measure."""

import os
from contextlib import ExitStack, closing, suppress
from dataclasses import fields
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from llmenv.catalog import find_device, find_game
from llmenv.common.errors import InputError
from llmenv.common.files.skips import Skips
from llmenv.common.quoting import printable
from llmenv.common.sampling import reservoir
from llmenv.evaluation.inputs import find_openings, find_positions
from llmenv.evaluation.matches import play_match
from llmenv.evaluation.outputs import check_outputs
from llmenv.evaluation.puzzles import solve_puzzles
from llmenv.evaluation.result import Evaluation
from llmenv.evaluation.settings import Settings
from llmenv.evaluation.validity import measure_validity
from llmenv.games.player import Analyst, BasePlayer
from llmenv.players import PlayerLike, game_of, open_player

_PROMPT = ("format", "template", "answer", "reasoning", "list_moves")


def evaluate(player: PlayerLike, **options: Any) -> Evaluation:
    """Measure a player's move validity and, if asked, its games and puzzles.

    `player` is a name as in `find_player`, or a ready-made player. The options are the fields of `Settings`,
    which are those of `llmenv eval`: `evaluate("runs/a", samples=8, games=20, opponent="greedy")`.
    Bad input raises `InputError` before any move is asked for and before any file is written.
    """
    known = [each.name for each in fields(Settings) if each.init]
    if unknown := options.keys() - known:
        raise InputError(f"unknown option {min(unknown)!r}: there are {', '.join(known)}")
    settings = Settings(**options)
    skips = Skips(settings.strict)
    device = find_device(settings.device)
    sources = [player, settings.opponent, settings.positions, settings.openings, settings.puzzles]
    check_outputs([settings.save_answers, settings.save_games, settings.report], sources)
    # The rules stay on the CPU: only models go to the device.
    game = find_game(settings.game or getattr(player, "game", None) or game_of(player) or "chess")
    no_claims = game.without_claims()
    positions, over = find_positions(no_claims, settings, skips) if settings.samples != 0 else (None, 0)
    openings = find_openings(game, settings, skips) if settings.games else None
    puzzles = None
    if settings.puzzles:
        puzzles = reservoir(game.read_puzzles(Path(settings.puzzles), skips), settings.limit, settings.seed)

    with ExitStack() as stack:

        def seat(who: PlayerLike, **prompt: Any) -> BasePlayer:
            found = stack.enter_context(open_player(who, game, device=device, **prompt))
            changes = {"temperature": settings.temperature, "attempts": settings.attempts}
            stack.enter_context(found.configured(legal_only=settings.legal_only or None, **changes))
            return found

        engine = stack.enter_context(closing(game.open_engine(settings.engine))) if settings.engine else None
        prompt = {name: getattr(settings, name) for name in _PROMPT}
        if not isinstance(player, str | os.PathLike) and any(prompt.values()):
            raise InputError("a ready-made player keeps its own prompt: set the format where you make it")
        own = seat(player, legal_only=settings.legal_only, **prompt)
        pair = (own, seat(settings.opponent))
        batch = settings.batch or min(each.batch for each in pair)
        names = (_name(player, own), _name(settings.opponent, pair[1]))
        samples = settings.samples or own.samples
        result = Evaluation(
            player=names[0],
            game=no_claims,
            setup=_setup(own, engine, settings),
            validity=measure_validity(own, positions, samples, batch, engine, settings) if positions else None,
            games=play_match(pair, names, openings, batch, engine, settings) if openings else None,
            puzzles=solve_puzzles(own, no_claims, puzzles, batch, settings) if puzzles is not None else None,
            skipped=skips,
            finished_positions=over,
        )
    if settings.report is not None:
        result.save_report(settings.report)
    return result


def _name(given: PlayerLike, player: BasePlayer) -> str:
    return printable(os.fspath(given) if isinstance(given, str | os.PathLike) else player.name)


def _setup(player: BasePlayer, engine: Analyst | None, settings: Settings) -> dict[str, Any]:
    """What a reader needs to repeat the measurement."""
    setup = player.setup()
    if settings.samples != 0:
        source = settings.positions
        named = os.fspath(source) if isinstance(source, str | os.PathLike) else "given"
        setup["positions"] = "random play" if source is None else named
    files = {name: os.fspath(path) for name in ("openings", "puzzles") if (path := getattr(settings, name))}
    plies = {"plies": "{}–{}".format(*settings.plies)} if settings.plies else {}
    judge = {"engine": f"{engine.name} ({settings.engine})"} if engine else {}
    setup |= plies | files | judge | {"seed": settings.seed}
    with suppress(PackageNotFoundError):  # A checkout runs without being installed.
        setup["llmenv"] = version("llmenv")
    return setup
