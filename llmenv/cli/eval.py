"""Measure a player: its legal moves, its games and the puzzles it solves."""

import argparse
import json
import re
from pathlib import Path

from llmenv.common.errors import InputError

_PLAYERS = "a Hugging Face name or folder, a run folder, random, greedy, search, uci:COMMAND or an endpoint URL"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.argument_default = argparse.SUPPRESS  # The defaults are those of `evaluate`.
    parser.add_argument("player", metavar="PLAYER", help=_PLAYERS)
    parser.add_argument("--game", metavar="NAME", help="default: the one the model was trained on, else chess")
    parser.add_argument("--limit", type=int, metavar="N", help="most positions and puzzles (all listed, else 200)")
    parser.add_argument("--engine", metavar="COMMAND", help="measure centipawn loss, as with stockfish,depth=10")
    parser.add_argument("--strict", action="store_true", help="stop at a bad record instead of skipping it")
    parser.add_argument("--device", metavar="D", help="where local models run (default: cpu)")
    parser.add_argument("--batch", type=int, metavar="N", help="rows played at once; lower it to save memory")
    parser.add_argument("--seed", type=int, metavar="N", help="default: 0")

    add = parser.add_argument_group("language models").add_argument
    add("--format", metavar="F", help="pgn, fen, chat, squares, chessgpt or uci (default: to suit the model)")
    add("--template", metavar="TEXT", help="your own prompt with {position}, {board} or {history}, or a file with it")
    add("--answer", metavar="TEXT", help="how the move is marked, as 'I choose {move}!'")
    add("--reasoning", type=int, metavar="N", help="tokens that the model may write before its answer")
    add("--list-moves", action="store_true", help="list the legal moves in the prompt")
    add("--temperature", type=float, metavar="T", help="default: 1")
    add("--attempts", type=int, metavar="N", help="tries at a move before a forfeit (default: 5)")
    add("--legal-only", action="store_true", help="hold local models to legal moves in games and puzzles")

    add = parser.add_argument_group("validity").add_argument
    add("--positions", metavar="FILE", help="PGN, FEN lines, EPD or a table (default: random play)")
    add("--plies", type=_range, metavar="LOW-HIGH", help="how far into games positions lie (random play: 0-80)")
    add("--samples", type=int, metavar="K", help="first tries a position (8; engines and endpoints: 1); 0 skips them")

    add = parser.add_argument_group("games and puzzles").add_argument
    add("--games", type=int, metavar="N", help="games to play, half with each colour")
    add("--opponent", metavar="PLAYER", help="default: random")
    add("--openings", metavar="FILE", help="where games start (default: after four random plies)")
    add("--color", metavar="C", help="alternate (default), or mover: always the side to move in an opening")
    add("--max-moves", type=int, metavar="N", help="the player's moves before a game is cut (default: 200)")
    add("--puzzles", metavar="FILE", help="Lichess puzzles, or EPD with bm or am")

    add = parser.add_argument_group("output").add_argument
    add("--save-answers", metavar="FILE", help="each first try as JSON Lines, which llmenv check reads")
    add("--save-games", metavar="FILE", help="the games as PGN")
    add("--report", metavar="FILE.html", help="one page with plots and failed positions")
    add("--json", action="store_true", help="print one JSON object instead of the table")


def run(args: argparse.Namespace) -> None:
    from rich.console import Console

    from llmenv.evaluation import evaluate
    from llmenv.evaluation.outputs import check_outputs
    from llmenv.evaluation.terminal import summary_table

    options = {name: value for name, value in vars(args).items() if name not in ("command", "player", "json", "run")}
    if "{" not in options.get("template", "{"):
        check_outputs([options.get(name) for name in ("save_answers", "save_games", "report")], [args.template])
        options["template"] = _read_template(Path(args.template))
    result = evaluate(args.player, progress=True, **options)
    if "json" in args:
        print(json.dumps(result.to_dict(), allow_nan=False))
    else:
        Console().print(summary_table(result.summary()))


def _range(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,9})(?:[-–](\d{1,9}))?", text)):
        raise argparse.ArgumentTypeError(f"expected a number or a range such as 1-9, not {text!r}")
    return int(match[1]), int(match[2] or match[1])


def _read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig").removesuffix("\n")  # Editors add the last line end.
    except (OSError, UnicodeError):
        raise InputError(f"--template must hold a field such as {{position}}, or name a UTF-8 file: {path}") from None
