"""Why an answer in a format's notation fails, as `llmenv check` would judge it."""

import re
from collections.abc import Callable

import chess

from llmenv.games.chess.fen import parse_fen
from llmenv.games.chess.replies import judge, judge_move
from llmenv.games.chess.replies.judging import MISFRAMED
from llmenv.games.game import UNFRAMED, Review

_SQUARES = re.compile(r"[PNBRQK]?(?:[a-h][1-8]){2}[qrbn]?")
_KIND = re.compile(r"^([PNBRQK]):(?=\1)")
_FLIP = str.maketrans("12345678", "87654321")
_MIRRORED = ("mirrored", "pieces")


def review(fen: str, answer: str, notation: str | None, accepted: bool) -> Review:
    board = parse_fen(fen)
    if notation in _MIRRORED:
        answer = _on_real_board(board, answer, notation)
        # Anything but two squares would be misread as SAN.
        answer = answer if _SQUARES.fullmatch(answer) else ""
    verdict = judge(board, answer)
    if not accepted and (verdict.standard or verdict.move == verdict.text):
        answer = MISFRAMED + answer
        verdict = judge(board, answer)
    reason = str(verdict.reason or UNFRAMED)
    return Review(answer, reason, verdict.explanation, verdict.text, verdict.piece, bool(verdict.move), verdict.move)


def _on_real_board(board: chess.Board, answer: str, notation: str | None) -> str:
    """The answer in the real board's coordinates."""
    if notation in _MIRRORED and board.turn == chess.BLACK:
        answer = answer.translate(_FLIP)
    return _KIND.sub("", answer) if notation == "pieces" else answer


def explain(fen: str, answer: str, notation: str | None, spell: Callable[[str], str]) -> str:
    """One sentence on why the answer was rejected. `spell` gives the format's word for a move in UCI."""
    board = parse_fen(fen)
    verdict = judge_move(board, _on_real_board(board, answer, notation))
    if verdict.move is None:
        return verdict.explanation
    word = spell(verdict.move)
    if word == answer or (word == answer.rstrip("+#") and verdict.standard):
        return "The move is legal, but the answer did not end after it."
    return f"The move is legal, but this format writes it {word}."
