"""File readers. Each detects the format from the content, and streams the records."""

import dataclasses
import re
from collections.abc import Callable, Iterator

from llmenv.common.errors import InputError
from llmenv.common.files.records import Records, Scan
from llmenv.common.files.skips import Skips
from llmenv.common.files.tables import Fields, TextTable, cell, column_key, open_table
from llmenv.common.files.text import HEAD_LINES, FilePath, Text, open_text
from llmenv.common.quoting import quote
from llmenv.games.chess.fen import resembles_fen
from llmenv.games.chess.files.epd import parse_epd, position_lines, unquote
from llmenv.games.chess.files.pgn import PgnGame, parse_game, parse_movetext, resembles_pgn, scan_games
from llmenv.games.chess.files.puzzles import holds_puzzles, parse_epd_puzzle, parse_lichess_puzzle
from llmenv.games.puzzle import Puzzle
from llmenv.games.record import Record

_LICHESS_COLUMNS = ["PuzzleId", "FEN", "Moves", "Rating", "RatingDeviation", "Popularity", "NbPlays", "Themes"]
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
        skips = Skips(strict=True) if strict else skips
        yield from Scan(scan_games(text.lines(start)), parse_game, "game").parse_all(text.name, skips)


def read_records(path: FilePath, *, skips: Skips | None = None) -> Records[tuple[Record, bool]]:
    """Stream the records of any supported file, each with whether it is a whole game.

    Every position of a whole game is of interest. Of any other record, only the last is: a FEN or EPD
    position, the end of an opening line, or a puzzle after the opponent's first move.
    """
    return Records(path, _scan_records, skips)


def read_puzzles(path: FilePath, *, skips: Skips | None = None) -> Records[Puzzle]:
    """Stream the puzzles of a Lichess table, or of an EPD file with `bm` or `am` operations."""
    return Records(path, _scan_puzzles, skips)


def _scan_records(text: Text) -> Scan:
    start = _first_line(text)
    if table := _table(text, start):
        parse = _row_parser(text, table)
        return _scan_table(table, lambda line, row: (parse(line, row), False), "position")
    if start is None:
        raise _unknown(text, "a PGN game, a FEN, or a header with a 'fen' or 'pgn' column")
    if resembles_pgn(text.head[start]):
        return Scan(scan_games(text.lines(start)), lambda line, game: (parse_game(line, game).record(), True), "game")
    return Scan(position_lines(text.lines(start)), lambda _, line: (_position(line), False), "position")


def _scan_puzzles(text: Text) -> Scan:
    start = _first_line(text)
    if table := _table(text, start):
        if not {"fen", "moves"} <= set(map(column_key, table.columns)):
            raise InputError(f"{text.name}: a table of puzzles needs the columns 'FEN' and 'Moves'")
        return _scan_table(table, parse_lichess_puzzle, "puzzle")
    if start is None or resembles_pgn(text.head[start]):
        raise _unknown(text, "a Lichess puzzle or an EPD position")
    return Scan(position_lines(text.lines(start)), parse_epd_puzzle, "puzzle")


def _scan_table(table: TextTable, parse_row: Callable[[int, Fields], object], noun: str) -> Scan:
    def parse(line: int, record: object) -> object:
        if isinstance(row := table.to_row(record), InputError):
            raise row
        return parse_row(line, row)

    return Scan(table.records, parse, noun)


def _position(text: str) -> Record:
    return Record(parse_epd(text)[0].fen())


def _first_line(text: Text) -> int | None:
    """The index of the first line that starts a game or a position. The lines above it are titles."""
    starts = (i for i, line in enumerate(text.head) if resembles_pgn(line) or resembles_fen(unquote(line)))
    return next(starts, None)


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


def _row_parser(text: Text, table: TextTable) -> Callable[[int, Fields], Record]:
    """Choose the column that gives the position: by its name, or else the only one that holds FENs."""
    keys = set(map(column_key, table.columns))
    # An opening table may also list the FEN that its moves lead to.
    names = ("pgn", "moves", "fen", "epd") if "eco" in keys else ("fen", "epd", "pgn")
    found = [key for key in names if key in keys][:1] or table.columns_with(resembles_fen) or list(keys & {"moves"})
    if not found:
        raise InputError(f"{text.name}: the records have no 'fen' or 'pgn' field")
    if len(found) > 1:
        raise InputError(f"{text.name}: {' and '.join(map(quote, found))} hold FENs; name the one to use 'fen'")
    key = column_key(found[0])
    if key in ("pgn", "moves"):
        return lambda _, row: parse_movetext(cell(row, key)).record()
    if holds_puzzles(table):
        return lambda line, row: parse_lichess_puzzle(line, row).position
    return lambda _, row: _position(cell(row, key))


def _unknown(text: Text, expected: str) -> InputError:
    return InputError(f"{text.name}: expected {expected} in the first {HEAD_LINES} lines")
