"""One position a line: FEN, or EPD with its operations."""

import re
from collections.abc import Iterable, Iterator

import chess

from llmenv.common.errors import InputError
from llmenv.common.files.text import MAX_RECORD, TOO_LONG
from llmenv.games.chess.fen import parse_fen

_POSITION = re.compile(r"[^\s;,]+(?:\s+[^\s;,]+){0,3}(?:\s+-?\d+(?![^\s;,])){0,2}")
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')
_OPERATION = re.compile(r'([A-Za-z]\w*+)((?:"[^"]*+"|[^;])*+)')


def position_lines(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str | InputError]]:
    """The lines that are neither blank nor comments."""
    for number, line in lines:
        if len(line) > MAX_RECORD:
            yield number, InputError(TOO_LONG)
        elif (line := unquote(line)) and not line.startswith(("#", "%", ";", "//", "```")):
            yield number, line


def unquote(line: str) -> str:
    """The line, or its first cell if a spreadsheet has put that in quotes."""
    quoted = _QUOTED.match(line := line.strip())
    return quoted[1].replace('""', '"') if quoted else line


def parse_epd(line: str) -> tuple[chess.Board, dict[str, str]]:
    """The position on a line, and the operands of each operation after it."""
    position = _POSITION.match(line)
    fen = position[0] if position else line
    rest = line[len(fen) :]
    operations = {name: operands.strip().strip('"') for name, operands in _OPERATION.findall(rest)}
    if len(fen.split()) == 4 and operations.keys() & {"hmvc", "fmvn"}:
        fen += f" {operations.get('hmvc', 0)} {operations.get('fmvn', 1)}"
    return parse_fen(fen), operations
