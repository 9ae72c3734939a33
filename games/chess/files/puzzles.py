"""Puzzles, from a row of the Lichess database or a line of an EPD test suite."""

import re
from contextlib import suppress

import chess

from llmenv.common.errors import InputError
from llmenv.common.files.tables import Fields, TextTable, cell, column_key
from llmenv.common.quoting import quote
from llmenv.games.chess.fen import parse_fen
from llmenv.games.chess.files.epd import parse_epd
from llmenv.games.chess.files.movetext import parse_move, play
from llmenv.games.puzzle import Puzzle
from llmenv.games.record import Record


def parse_lichess_puzzle(line: int, row: Fields) -> Puzzle:
    """A puzzle whose first listed move is the opponent's."""
    board = parse_fen(cell(row, "fen"))
    start = board.fen()
    moves = [move.uci() for move in play(board, _words(cell(row, "moves")))]
    if len(moves) < 2:
        raise InputError("a puzzle needs the opponent's move and at least one move after it")
    return Puzzle(
        id=cell(row, "puzzleid") or cell(row, "id") or f"line {line}",
        position=Record(start, (moves[0],)),
        solution=tuple(moves[1:]),
        rating=_rating(cell(row, "rating")),
        themes=tuple(_words(cell(row, "themes"))),
    )


def holds_puzzles(table: TextTable) -> bool:
    """Whether the `Moves` beside each FEN open with the opponent's move, going by the first rows.

    Lichess's lines have an even length. Single moves, alone or among longer odd lines, are the solver's own.
    """
    keys = set(map(column_key, table.columns))
    if not keys >= {"fen", "moves"}:
        return False
    lengths = set()
    for row in table.first:
        with suppress(InputError):
            lengths.add(len(play(parse_fen(cell(row, "fen")), _words(cell(row, "moves")))))
    lengths.discard(0)
    return "puzzleid" in keys or any(length % 2 == 0 for length in lengths) or min(lengths, default=0) > 1


def parse_epd_puzzle(line: int, text: str) -> Puzzle:
    """A puzzle with best moves (`bm`), moves to avoid (`am`), or both."""
    board, operations = parse_epd(text)
    best, avoid = (_alternatives(board, operations.get(name, "")) for name in ("bm", "am"))
    if not best and not avoid:
        raise InputError("the position has no 'bm' or 'am' move")
    return Puzzle(operations.get("id") or f"line {line}", Record(board.fen()), best=best, avoid=avoid)


def _alternatives(board: chess.Board, text: str) -> frozenset[str]:
    return frozenset(move.uci() for word in _words(text) if (move := parse_move(board, word)))


def _words(text: str) -> list[str]:
    """The items of a list, whether spaced or written as `['a', 'b']`."""
    return re.findall(r"""[^\s,\[\]'"]+""", text)


def _rating(text: str) -> int | None:
    if text.lower() in ("", "-", "na", "n/a", "nan", "null", "none"):
        return None
    # No rating is below ten, so `1.830` and `1,830` can only be thousands.
    number = re.sub(r"^(\d)[\s,.'’](?=\d{3}(?![\deE]))", r"\1", text).replace(",", ".")
    if not re.fullmatch(r"\+?\d{1,4}(\.\d+)?([eE]\+?0?\d)?", number):
        raise InputError(f"the rating {quote(text)} is not a number")
    return round(float(number))
