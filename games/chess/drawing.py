"""Chess positions as pictures."""

from html import escape
from typing import Any

import chess
import chess.svg

from llmenv.common.quoting import svg_url
from llmenv.games.chess.fen import parse_fen
from llmenv.games.chess.spelling import Spelled, parse_spelling

_COLORS = {"square light": "#ecdfc6", "square dark": "#b08c66"}
_MARGIN = {"margin": "#fff", "coord": "#626a73"}
_TARGET = "#d6333399"
_MOVER = "#e8b00099"


def draw_board(fen: str) -> str:
    """The position as an HTML image, with White at the bottom and a check marked."""
    return _image(chess.Board(fen), size=200, coordinates="inside", colors=_COLORS)


def draw_answer(fen: str, word: str) -> str:
    """The same, with the square that `word` names and the pieces that it could mean marked."""
    board = parse_fen(fen)
    fill = {}
    if isinstance(spelled := parse_spelling(word), Spelled):
        own = board.pieces_mask(spelled.piece, board.turn) if spelled.piece else chess.BB_ALL
        fill = dict.fromkeys(chess.SquareSet(own & spelled.origins), _MOVER) | {spelled.target: _TARGET}
    return _image(board, size=224, fill=fill, coordinates="outside", colors=_COLORS | _MARGIN)


def placement(fen: str) -> dict[str, Any]:
    """For the notebook board: the `pieces` by square, and the square of a king in `check`."""
    board = chess.Board(fen)
    king = _checked(board)
    pieces = {chess.square_name(square): piece.symbol() for square, piece in board.piece_map().items()}
    return {"pieces": pieces, "check": None if king is None else chess.square_name(king)}


def piece_images() -> dict[str, str]:
    """A data URL for each piece's letter."""
    return {symbol: svg_url(chess.svg.piece(chess.Piece.from_symbol(symbol)).encode()) for symbol in "PNBRQKpnbrqk"}


def _image(board: chess.Board, size: int, **options: Any) -> str:
    svg = chess.svg.board(board, check=_checked(board), size=size, **options)
    # Jupyter strips inline SVG from notebooks that are not trusted, but keeps images.
    return f'<img src="{svg_url(svg.encode())}" alt="{escape(board.fen())}" width="{size}" style="max-width:none">'


def _checked(board: chess.Board) -> chess.Square | None:
    return board.king(board.turn) if board.is_check() else None
