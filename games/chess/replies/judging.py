"""Find the move that a reply commits to, then judge that move."""

from dataclasses import replace

import chess

from llmenv.common.reasoning import outside_reasoning
from llmenv.games.chess.fen import parse_fen
from llmenv.games.chess.replies.commitment import committed_word
from llmenv.games.chess.replies.doubt import named_piece
from llmenv.games.chess.replies.verdicts import Verdict, judge_move, malformed

MISFRAMED = "␣"
"""Starts a saved answer that broke its format's spacing or markers, which a bare move could not show."""


def judge(board_or_fen: chess.Board | str, reply: str, *, markers: tuple[str, str] | None = None) -> Verdict:
    """Judge the move that a reply commits to. A move that it only mentions never counts.

    `markers` are the texts before and after the move, as `("I choose ", "!")`. They outrank every other
    sign of commitment. A bad FEN raises `InputError`; no reply does.
    """
    board = parse_fen(board_or_fen) if isinstance(board_or_fen, str) else board_or_fen
    if reply.startswith(MISFRAMED):
        verdict = judge(board, reply.lstrip(MISFRAMED), markers=markers)
        explanation = f"{verdict.text} is legal, but not set out as the format asks."
        return replace(verdict, standard=False, explanation=explanation) if verdict.move else verdict
    word = committed_word(board, reply, markers)
    if not word and reply.strip():
        return malformed("", "The reply does not commit to one move.")
    return judge_move(board, word, named_piece("\n".join(outside_reasoning(reply)), word))
