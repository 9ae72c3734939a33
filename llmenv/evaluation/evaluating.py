"""`evaluate`: check every input, then measure."""

import os
from contextlib import ExitStack, suppress
from dataclasses import asdict, fields
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from llmenv.catalog import find_device, find_game
from llmenv.evaluation.asking import adjusted, writes
from llmenv.evaluation.inputs import find_openings, find_positions, sample
from llmenv.evaluation.matches import play_match
from llmenv.evaluation.outputs import check_outputs
from llmenv.evaluation.puzzles import solve_puzzles
from llmenv.evaluation.referee import referee_for
from llmenv.evaluation.result import Evaluation
from llmenv.evaluation.settings import Settings
from llmenv.evaluation.validity import measure_validity
from llmenv.games.errors import InputError
from llmenv.games.files.skips import Skips
from llmenv.games.game import Game
from llmenv.games.games import Player
from llmenv.games.quoting import printable
from llmenv.games.styles import Template
from llmenv.players import PlayerLike, find_player, game_of
from llmenv.policies.endpoint import EndpointPlayer
from llmenv.policies.engine import Engine, EnginePlayer
from llmenv.policies.lm.player import ModelPlayer

_PROMPT = ("format", "template", "answer", "reasoning", "list_moves")


def evaluate(player: PlayerLike, **options: Any) -> Evaluation:
    """Measure a player's move validity and, if asked, its games and puzzles.

    `player` is a name as in `find_player`, or a ready-made player. The options are the fields of `Settings`,
    which are those of `llmenv eval`: `evaluate("runs/a", samples=8, games=20, opponent="greedy")`.
    Bad input raises `InputError` before any move is asked for and before any file is written.
    """
    if unknown := options.keys() - {each.name for each in fields(Settings)}:
        raise InputError(f"unknown option {min(unknown)!r}: there are {', '.join(f.name for f in fields(Settings))}")
    settings, skips = Settings(**options), Skips(bool(options.get("strict")))
    device = find_device(settings.device)
    sources = [player, settings.opponent, settings.positions, settings.openings, settings.puzzles]
    check_outputs([settings.save_answers, settings.save_games, settings.report], sources)
    # The rules stay on the CPU: only models go to the device.
    game = find_game(settings.game or getattr(player, "game", None) or game_of(player) or "chess")
    referee, no_claims = referee_for(game), game.without_claims()
    if settings.engine and not referee.has_engines:
        raise InputError(f"centipawn loss is for chess, not {game.name}")
    positions, over = find_positions(no_claims, settings, skips) if settings.samples != 0 else (None, 0)
    openings = find_openings(game, settings, skips) if settings.games else None
    puzzles = settings.puzzles and sample(referee.read_puzzles(settings.puzzles, skips), settings.limit, settings.seed)

    with ExitStack() as stack:

        def seat(who: PlayerLike, **prompt: Any) -> Player:
            found = find_player(who, game, device=device, **prompt)
            if writes(found) and found.game.name != game.name:
                raise InputError(f"{_name(who)} was made for {found.game.name}, not {game.name}")
            if found is not who and hasattr(found, "close"):
                stack.callback(found.close)
            changes = {"temperature": settings.temperature, "attempts": settings.attempts}
            stack.enter_context(adjusted(found, legal_only=settings.legal_only or None, **changes))
            return found

        prompt = {name: getattr(settings, name) for name in _PROMPT}
        if not isinstance(player, str | os.PathLike) and any(prompt.values()):
            raise InputError("a ready-made player keeps its own prompt: set the format where you make it")
        own = seat(player, legal_only=settings.legal_only, **prompt)
        pair = (own, seat(settings.opponent))
        engine = stack.enter_context(Engine.parse(settings.engine)) if settings.engine else None
        batch, names = settings.batch or min(map(_batch, pair)), (_name(player), _name(settings.opponent))
        samples = settings.samples or (1 if isinstance(own, EnginePlayer | EndpointPlayer) else 8)

        result = Evaluation(
            player=names[0],
            game=no_claims,
            setup=_setup(own, game, engine, settings),
            validity=measure_validity(own, positions, samples, batch, engine, settings) if positions else None,
            games=play_match(pair, names, openings, batch, engine, settings) if openings else None,
            puzzles=solve_puzzles(own, no_claims, puzzles, batch, settings) if isinstance(puzzles, list) else None,
            skipped=skips,
            finished_positions=over,
        )
    if settings.report is not None:
        result.save_report(settings.report)
    return result


def _batch(player: Player) -> int:
    """A large model's cache must fit in memory, and a slow player should show its progress."""
    large = isinstance(player, ModelPlayer) and player.model.width > 256 and player.model.device.type == "cpu"
    return 64 if large or isinstance(player, EnginePlayer) else 512


def _name(player: PlayerLike) -> str:
    if isinstance(player, str | os.PathLike):
        return printable(os.fspath(player))
    saved = player.model.lm.name_or_path if isinstance(player, ModelPlayer) else ""
    return printable(saved or getattr(player, "__name__", type(player).__name__))


def _setup(player: Player, game: Game, engine: Engine | None, settings: Settings) -> dict[str, Any]:
    """What a reader needs to repeat the measurement."""
    setup: dict[str, Any] = {}
    if writes(player):
        name = next((name for name, style in game.formats.items() if style == player.style), "custom")
        setup = {"format": name, "temperature": player.temperature, "legal_only": getattr(player, "legal_only", False)}
        if isinstance(player.style, Template):
            setup["template"] = asdict(player.style)
    if isinstance(player, EndpointPlayer):
        setup["model"] = player.endpoint.model
    if isinstance(player, EnginePlayer):
        setup["model"] = player.engine.name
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
