"""Chess positions as pictures."""

from base64 import b64encode
from html import escape

import chess
import chess.svg

from llmenv.games.chess.boards import Boards

_SIZE = 200
_COLORS = {"square light": "#ecdfc6", "square dark": "#b08c66"}


def draw_boards(boards: Boards) -> list[str]:
    """Each position as an HTML image, with White at the bottom and a check marked."""
    return [_draw(fen) for fen in boards.fens()]


def data_url(svg: str) -> str:
    return f"data:image/svg+xml;base64,{b64encode(svg.encode()).decode()}"


def _draw(fen: str) -> str:
    board = chess.Board(fen)
    check = board.king(board.turn) if board.is_check() else None
    svg = chess.svg.board(board, check=check, size=_SIZE, coordinates="inside", colors=_COLORS)
    # Jupyter strips inline SVG from notebooks that are not trusted, but keeps images.
    return f'<img src="{data_url(svg)}" alt="{escape(fen)}" width="{_SIZE}" style="max-width:none">'
