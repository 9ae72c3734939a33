"""Parsing and playing the moves that a file lists."""

import re
from collections.abc import Iterable

import chess

from llmenv.common.errors import InputError
from llmenv.common.quoting import quote
from llmenv.games.chess.spelling import plain

_NUMBER = re.compile(r"^\d*\.+|^\d+$")
_ANNOTATION = re.compile(r"(?:e\.?p\.?)?[-+#=/!?±∓⩲⩱∞□,]*$")


def play(board: chess.Board, words: Iterable[str]) -> list[chess.Move]:
    """Push moves in SAN or UCI, passing over move numbers and annotation signs, and return them."""
    moves = []
    for word in words:
        if move := parse_move(board, word):
            board.push(move)
            moves.append(move)
    return moves


def parse_move(board: chess.Board, word: str) -> chess.Move | None:
    """The legal move that a word spells, or None for a move number or an annotation."""
    try:
        move = board.parse_san(word)
    except chess.InvalidMoveError:
        bare = _bare(word)
        if bare != word:
            return parse_move(board, bare) if bare else None
        raise _error(board, "unreadable", word) from None
    except chess.AmbiguousMoveError:
        raise _error(board, "ambiguous", word) from None
    except chess.IllegalMoveError:
        raise _error(board, "illegal", word) from None
    if not move:
        raise _error(board, "null", word)
    return move


def _bare(word: str) -> str:
    if len(word) > 20:
        return word
    word = _ANNOTATION.sub("", _NUMBER.sub("", plain(word)), count=1)
    return word.upper() if word in ("o-o", "o-o-o") else word


def _error(board: chess.Board, kind: str, word: str) -> InputError:
    side = chess.COLOR_NAMES[board.turn].title()
    return InputError(f"{kind} move {quote(word)} at {side}'s move {board.fullmove_number}")
