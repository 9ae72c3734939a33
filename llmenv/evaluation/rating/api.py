"""`rate`: check every input, play, and fit."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from llmenv.catalog import find_game
from llmenv.common.errors import InputError
from llmenv.common.files.skips import Skips
from llmenv.common.files.text import FilePath
from llmenv.common.files.writing import LineWriter
from llmenv.evaluation.evaluating import check_prices, name_of, seat
from llmenv.evaluation.inputs import find_openings
from llmenv.evaluation.outputs import check_outputs
from llmenv.evaluation.rating.ladder import LADDER, is_standard
from llmenv.evaluation.rating.result import Anchor, Ratings
from llmenv.evaluation.rating.tournament import Tournament
from llmenv.evaluation.records import RecordWriter
from llmenv.evaluation.run import Run
from llmenv.evaluation.settings import Settings
from llmenv.games.game import Game
from llmenv.games.held_out import names_endgames
from llmenv.games.player import BasePlayer
from llmenv.players import PlayerLike, PlayerOptions, game_of
from llmenv.runs.folder import RunFolder
from llmenv.runs.journal import Account
from llmenv.runs.options import OPTIONS_FILE, RunOptions

OPTIONS = (
    *("games", "engine", "checkpoints", "openings", "max_moves", "game", "save_games", "report", "plot", "max_cost"),
    *("device", "batch", "seed", "progress", *PlayerOptions.model_fields),
)


def rate(*players: PlayerLike, out: FilePath | None = None, resume: FilePath | None = None, **options: Any) -> Ratings:
    """Rate each player by its games against a ladder of opponents with fixed ratings, on which `random` is 0.

    Args:
        players: Names as in `find_player`, or ready-made players.
        games: For each pairing. The default is 100.
        engine: Stockfish's command. Its levels extend the ladder, and from version 16 on give a second scale.
        checkpoints: Rate each model that a run folder holds, from the warm-up's to the last.
        plot: A PNG or SVG file for the ratings.

    The other options are those of `evaluate` that concern games, and errors carry a `result` as they do there.
    """
    if unknown := options.keys() - OPTIONS:
        raise InputError(f"unknown option {min(unknown)!r}: there are {', '.join(OPTIONS)}")
    with RunFolder(OPTIONS_FILE, out, resume) as folder:
        result, run = _play(RunOptions("rate", folder, options | ({"players": players} if players else {})))
        for path in filter(None, [options.get("plot"), folder.file("ratings.png")]):
            with run.optional():
                result.save_plot(path)
        run.conclude(result)
        return result


def _play(stored: RunOptions) -> tuple[Ratings, Run]:
    folder = stored.folder
    options: dict[str, Any] = {"games": 100} | stored.values
    if not (given := options.pop("players", ())):
        raise InputError("name at least one player, or a folder to resume")
    if options.pop("checkpoints", False):
        given = [model for each in given for model in _checkpoints(each)]
    plot = options.pop("plot", None)
    if plot and Path(plot).suffix not in (".png", ".svg"):
        raise InputError(f"a plot is a .png or an .svg file, not {plot}")
    settings = Settings.of(options) if options["games"] else None
    if settings is None or settings.games % 2:
        raise InputError(f"games must be an even number from 2 up, as each opening is played twice: {options['games']}")
    if names_endgames(settings.openings):
        raise InputError("a rating needs even openings, not won endings: play those with llmenv eval")
    check_outputs([settings.save_games, settings.report, plot], [*given, settings.openings], folder.file(""))
    game = find_game(settings.game or next(filter(None, map(game_of, given)), "chess"))
    find_openings(game, settings, Skips())

    with ExitStack() as stack:
        levels, anchor = _engine_levels(game, settings.engine)
        ladder = [*LADDER, *levels]
        seats: dict[str, BasePlayer] = {}
        for each in given:
            player = seat(each, game, settings, stack, own=True)
            name = "search,depth=1" if each == "search" else name_of(each, player)
            if name in seats and isinstance(each, str | os.PathLike):
                raise InputError(f"{name} is named twice")
            taken = name in seats or (name in ladder and not isinstance(each, str))
            seats[f"{name} ({len(seats) + 1})" if taken else name] = player
        names = list(seats)
        check_prices(seats.values(), settings)

        labels = {name: f"player {number}" for number, name in enumerate(names, 1)}
        entrants = {labels[name]: (each, seats[name]) for name, each in zip(names, given, strict=True)}
        journal = stored.start(entrants, settings.max_cost)
        shared = bool(levels) or sum(not player.seeded for player in seats.values()) > 1
        accounts: dict[str, Account] = {}

        def seated(name: str, other: str) -> BasePlayer:
            if shared and journal.departed:  # The pairings from here on may not be those of the stored replies.
                journal.forget_unowned()
            if name not in seats:
                seats[name] = seat(name, game, settings, stack, own=False)
            if name not in accounts:
                accounts[name] = Account(journal, labels.get(name, name))
                stack.enter_context(seats[name].configured(journal=accounts[name]))
            # A rung meets every player in the same openings, and an engine's replies to them vary.
            if name in ladder and stored.first_version >= 3:
                accounts[name].player = f"{labels.get(name, name)} against {labels.get(other, other)}"
            return seats[name]

        run = Run(settings, folder, settings.batch or 0)
        file = LineWriter(settings.save_games, folder.file("games.pgn"))
        records = RecordWriter(folder.file("games.jsonl"))
        tournament = Tournament(game, ladder, seated, settings, file, records, stored.first_version)
        with run.guarded(), closing(file), closing(records):
            tournament.play(names, reach=len(LADDER) if anchor else 0)
        setups = {name: seats[name].setup() for name in names}

    setup = {"game": game.name, "games": settings.games, "max_moves": settings.max_moves, "seed": settings.seed}
    setup |= {"openings": os.fspath(settings.openings or "four random plies"), "players": setups}
    setup["standard_scale"] = is_standard(game, settings)
    usage = {name: account.usage for name, account in accounts.items() if name in names}
    return Ratings(names, tournament.matches(), ladder, tournament.fixed_steps, anchor, setup, usage, run.stopped), run


def _engine_levels(game: Game, command: str | None) -> tuple[list[str], Anchor | None]:
    if not command:
        return [], None
    with closing(game.open_engine(command)) as engine:
        levels = [f"uci:{command.removeprefix('uci:')},{level}" for level in engine.levels()]
        elo = engine.lowest_elo()
        return levels, None if elo is None else Anchor(levels[0], engine.name, elo)


def _checkpoints(player: PlayerLike) -> Sequence[PlayerLike]:
    """The models of a run folder, in the order of training. Any other player stands for itself."""
    if not (isinstance(player, str | os.PathLike) and (Path(player) / "recipe.json").is_file()):
        return [player]
    run = Path(player)
    numbered = {int(number): each for each in run.glob("iteration-*") if (number := each.name[10:]).isdecimal()}
    models = [run / "warmup", *(numbered[number] for number in sorted(numbered)), run / "model"]
    return [model for model in models if model.is_dir()] or [player]
