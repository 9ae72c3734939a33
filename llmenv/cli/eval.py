"""Measure a player: its legal moves, its games, the puzzles it solves and its answers to tasks."""

import argparse
import re

from llmenv.cli.options import PLAYERS, add_run_options, read_options, show
from llmenv.common.errors import RunError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = add_run_options(parser)
    add("--save-answers", metavar="FILE", help="each first try as JSON Lines, which llmenv check reads")
    parser.add_argument("player", nargs="?", metavar="PLAYER", help=PLAYERS)
    parser.add_argument(
        "--limit", type=int, metavar="N", help="most positions, puzzles or questions (all listed, else 200)"
    )
    parser.add_argument("--engine", metavar="COMMAND", help="judge the moves, as with stockfish,depth=10")
    parser.add_argument("--strict", action="store_true", help="stop at a bad record instead of skipping it")

    add = parser.add_argument_group("validity").add_argument
    add("--positions", metavar="FILE", help="PGN, FEN lines, EPD, a table, or endgames (default: random play)")
    add("--plies", type=_range, metavar="LOW-HIGH", help="how far into games positions lie (random play: 0-80)")
    add("--samples", type=int, metavar="K", help="first tries a position (8; engines and endpoints: 1); 0 skips them")

    add = parser.add_argument_group("tasks").add_argument
    add("--task", action="append", metavar="NAME_OR_FILE", help="board, moves, legal, next, or a file; may be repeated")
    add("--task-tokens", type=int, metavar="N", help="room for an answer, beside --reasoning (default: 512)")

    add = parser.add_argument_group("games and puzzles").add_argument
    add("--games", type=int, metavar="N", help="games to play, half with each colour")
    add("--opponent", metavar="PLAYER", help="default: random")
    add("--openings", metavar="FILE", help="where games start, or endgames (default: after four random plies)")
    add("--color", metavar="C", help="alternate (default), or mover: always the side to move, as in endgames")
    add("--max-moves", type=int, metavar="N", help="the player's moves before a game is cut (default: 200)")
    add("--puzzles", metavar="FILE", help="Lichess puzzles, EPD with bm or am, or endgames for mates in one")
    add("--puzzle-samples", type=int, metavar="K", help="tries of each puzzle, for pass@k (default: 1)")


def run(args: argparse.Namespace) -> None:
    from llmenv.evaluation import evaluate

    result = show(lambda: evaluate(progress=True, **read_options(args)), args)
    if result.games and not (result.games.played or result.stopped):
        raise RunError("no game was finished: each was stopped by a failed request")
    if result.puzzles and not (result.puzzles.total or result.stopped):
        raise RunError("no puzzle was finished: each was stopped by a failed request")
    for name, task in result.tasks.items():
        if not (task.graded or result.stopped):
            raise RunError(f"no question of the task {name} was answered: every request failed")


def _range(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,9})(?:[-–](\d{1,9}))?", text)):
        raise argparse.ArgumentTypeError(f"expected a number or a range such as 1-9, not {text!r}")
    return int(match[1]), int(match[2] or match[1])
