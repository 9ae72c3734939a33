"""The readers: each tells a file's kind from its content, and streams its records."""

import dataclasses
import re
from collections.abc import Iterator

from llmenv.common.errors import InputError
from llmenv.common.files.skips import Skips, parse_each
from llmenv.common.files.tables import Row, TextTable, cell, column_key, open_table
from llmenv.common.files.text import HEAD_LINES, FilePath, Text, open_text
from llmenv.games.chess.fen import resembles_fen
from llmenv.games.chess.files.epd import parse_epd, position_lines, unquote
from llmenv.games.chess.files.pgn import PgnGame, parse_game, parse_movetext, resembles_pgn, scan_games
from llmenv.games.chess.files.puzzles import parse_epd_puzzle, parse_lichess_puzzle
from llmenv.games.puzzle import Puzzle
from llmenv.games.record import Record

_LICHESS_COLUMNS = [
    "PuzzleId",
    "FEN",
    "Moves",
    "Rating",
    "RatingDeviation",
    "Popularity",
    "NbPlays",
    "Themes",
]
_POSITION_COLUMNS = ("fen", "epd", "pgn", "moves")
_UCI_LINE = re.compile(r"[a-h][1-8][a-h][1-8][qrbn]?\s+[a-h][1-8]")


def read_games(path: FilePath, *, strict: bool = False, skips: Skips | None = None) -> Iterator[PgnGame]:
    """Stream the games of a PGN file.

    A bad game or a chess variant is counted in `skips`, or else told of in one warning; with `strict` it
    raises `InputError`. So does a file that cannot be read or holds no usable game.
    """
    with open_text(path) as text:
        start = _first_line(text)
        if start is None or not resembles_pgn(text.head[start]):
            raise InputError(f"{text.name}: not PGN: it starts with neither a tag nor a first move")
        yield from _games(text, start, Skips(strict=True) if strict else skips)


def read_records(path: FilePath, *, skips: Skips | None = None) -> Iterator[tuple[Record, bool]]:
    """Stream the records of any supported file, each with whether it is a whole game.

    Every position of a whole game is of interest. Of any other record, only the last is: a FEN or EPD
    position, the end of an opening line, or a puzzle after the opponent's first move.
    """
    with open_text(path) as text:
        start = _first_line(text)
        if table := _table(text, start):
            yield from ((record, False) for record in _table_records(text, table, skips))
        elif start is None:
            raise _unknown(text, "a PGN game, a FEN, or a header with a 'fen' or 'pgn' column")
        elif resembles_pgn(text.head[start]):
            yield from ((game.record(), True) for game in _games(text, start, skips))
        else:
            lines = position_lines(text.lines(start))
            boards = parse_each(text.name, lines, lambda _, line: parse_epd(line)[0], skips, "position")
            yield from ((Record(board.fen()), False) for board in boards)


def read_puzzles(path: FilePath, *, skips: Skips | None = None) -> Iterator[Puzzle]:
    """Stream the puzzles of a Lichess table, or of an EPD file with `bm` or `am` operations."""
    with open_text(path) as text:
        start = _first_line(text)
        if table := _table(text, start):
            if not {"fen", "moves"} <= set(map(column_key, table.columns)):
                raise InputError(f"{text.name}: a table of puzzles needs the columns 'FEN' and 'Moves'")
            yield from parse_each(text.name, table.rows, parse_lichess_puzzle, skips, "puzzle")
        elif start is None or resembles_pgn(text.head[start]):
            raise _unknown(text, "a Lichess puzzle or an EPD position")
        else:
            lines = position_lines(text.lines(start))
            yield from parse_each(text.name, lines, parse_epd_puzzle, skips, "puzzle")


def _first_line(text: Text) -> int | None:
    """The index of the first line that starts a game or a position. The lines above it are titles."""
    starts = (i for i, line in enumerate(text.head) if resembles_pgn(line) or resembles_fen(unquote(line)))
    return next(starts, None)


def _games(text: Text, start: int, skips: Skips | None) -> Iterator[PgnGame]:
    return parse_each(text.name, scan_games(text.lines(start)), parse_game, skips, "game")


def _table(text: Text, start: int | None) -> TextTable | None:
    if start is not None:
        # A table cannot start below the first record: a comment further down may resemble a header.
        end = start if resembles_pgn(text.head[start]) else start + 1
        if not open_table(dataclasses.replace(text, head=text.head[:end]), _POSITION_COLUMNS, _name_columns):
            return None
    return open_table(text, _POSITION_COLUMNS, _name_columns)


def _name_columns(cells: list[str]) -> list[str] | None:
    """Names for the cells of a row with no header, if it is a puzzle, an opening or a labelled FEN."""
    for index, value in enumerate(cells):
        before = [""] * index
        if resembles_fen(value) and index == 1 and len(cells) >= len(_LICHESS_COLUMNS):
            return _LICHESS_COLUMNS
        if resembles_fen(value) and _UCI_LINE.match("".join(cells[index + 1 : index + 2])):
            return _LICHESS_COLUMNS if index == 1 else before + _LICHESS_COLUMNS[1:]
        if resembles_fen(value):
            return [*before, "fen"] if index else None
        if index and resembles_pgn(value):
            return [*before, "pgn"]
    return None


def _table_records(text: Text, table: TextTable, skips: Skips | None) -> Iterator[Record]:
    keys = set(map(column_key, table.columns))
    # An opening table may also list the FEN that its moves lead to.
    opening = "eco" in keys
    order = ("pgn", "moves", "fen", "epd") if opening else _POSITION_COLUMNS
    key = next((key for key in order if key in keys), None)
    if key is None:
        raise InputError(f"{text.name}: the records have no 'fen' or 'pgn' field")

    def parse(line: int, row: Row) -> Record:
        if key in ("pgn", "moves"):
            return parse_movetext(cell(row, key)).record()
        if key == "fen" and "moves" in keys:
            return parse_lichess_puzzle(line, row).position
        return Record(parse_epd(cell(row, key))[0].fen())

    return parse_each(text.name, table.rows, parse, skips, "position")


def _unknown(text: Text, expected: str) -> InputError:
    return InputError(f"{text.name}: expected {expected} in the first {HEAD_LINES} lines")
