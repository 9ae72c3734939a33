"""Judging one written move: whether it is legal, and if not, why."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

import chess

from llmenv.common.quoting import quote
from llmenv.games.chess.spelling import Castling, Spelled, parse_spelling


class Reason(StrEnum):
    """Why an answer is not a legal move."""

    NO_SUCH_PIECE = "no such piece"
    UNREACHABLE = "blocked or unreachable"
    KING_IN_CHECK = "leaves the king in check"
    CASTLING = "castling not allowed"
    MISSING_PROMOTION = "missing promotion piece"
    AMBIGUOUS = "ambiguous"
    MALFORMED = "malformed"


@dataclass(frozen=True)
class Verdict:
    """Whether an answer is a legal move in a position, and if not, why."""

    verdict: Literal["legal", "illegal", "ambiguous", "malformed"]
    move: str | None
    """The move in UCI, if it is legal."""
    text: str
    """The word taken as the move; empty if the answer commits to none."""
    standard: bool
    """Whether the move is legal and in standard SAN, with the check suffix either true or left off."""
    reason: Reason | None
    piece: str | None
    """The kind of piece that the answer tried to move, such as `knight`, if it can be told."""
    explanation: str


def judge_move(board: chess.Board, word: str, named: chess.PieceType | None = None) -> Verdict:
    """Judge a bare move, in SAN, UCI or one of the lenient spellings. `named` is the piece that is said to move."""
    word = word.strip()
    spelled = parse_spelling(word)
    if spelled is None:
        return malformed(word, f"{quote(word)} is not a move." if word else "The answer is empty.")
    if isinstance(spelled, Castling):
        return _judge_castling(board, word, spelled.kingside)
    if named := named or (chess.PAWN if word.startswith(("♙", "♟")) else None):
        if spelled.piece not in (None, named):
            return malformed(word, f"{quote(word)} is not a move of a {chess.piece_name(named)}.")
        spelled = spelled._replace(piece=named)
    if (kingside := _castling_side(board, spelled)) is not None:
        return _judge_castling(board, word, kingside)
    return _judge_piece_move(board, word, spelled)


def malformed(text: str, explanation: str) -> Verdict:
    return Verdict("malformed", None, text, False, Reason.MALFORMED, None, explanation)


def _judge_piece_move(board: chess.Board, word: str, spelled: Spelled) -> Verdict:
    movers = board.occupied_co[board.turn] & spelled.origins
    piece = spelled.piece
    if piece:
        movers &= board.pieces_mask(piece, board.turn)
    elif movers:
        piece = board.piece_type_at(chess.lsb(movers))
    name = chess.piece_name(piece) if piece else "piece"
    side = chess.COLOR_NAMES[board.turn].title()
    target = chess.square_name(spelled.target)

    def illegal(reason: Reason, explanation: str) -> Verdict:
        return Verdict("illegal", None, word, False, reason, name if piece else None, explanation)

    where = _describe(spelled.origins)
    if not movers:
        return illegal(Reason.NO_SUCH_PIECE, f"{side} has no {name}{where}.")
    reaching = board.generate_pseudo_legal_moves(movers, chess.BB_SQUARES[spelled.target])
    moves = [move for move in reaching if not board.is_castling(move)]
    if not moves:
        return illegal(Reason.UNREACHABLE, f"No {side.lower()} {name}{where} can reach {target}.")
    moves = [move for move in moves if not board.is_into_check(move)]
    if not moves:
        return illegal(Reason.KING_IN_CHECK, f"{side}'s king would be in check after {word}.")
    moves = [move for move in moves if move.promotion == spelled.promotion]
    if not moves and spelled.promotion:
        return illegal(Reason.UNREACHABLE, f"A {name} does not promote on {target}.")
    if not moves:
        return illegal(Reason.MISSING_PROMOTION, f"The pawn must promote on {target}, but no piece is named.")
    if len(moves) > 1:
        explanation = f"{word} could be {' or '.join(sorted(map(board.san, moves)))}."
        return Verdict("ambiguous", None, word, False, Reason.AMBIGUOUS, name, explanation)
    return _legal(board, word, moves[0], name)


def _describe(origins: chess.Bitboard) -> str:
    square = chess.square_name(chess.lsb(origins))
    if origins in chess.BB_FILES:
        return f" on the {square[0]}-file"
    if origins in chess.BB_RANKS:
        return f" on rank {square[1]}"
    return "" if origins == chess.BB_ALL else f" on {square}"


def _castling_side(board: chess.Board, spelled: Spelled) -> bool | None:
    """Whether `e1g1` and its like castle kingside, or None if the move is not castling."""
    home = chess.E1 if board.turn == chess.WHITE else chess.E8
    if board.king(board.turn) != home or spelled.origins != chess.BB_SQUARES[home]:
        return None
    if spelled.piece not in (None, chess.KING) or spelled.promotion:
        return None
    step = spelled.target - home
    onto_rook = step in (3, -4) and board.piece_at(spelled.target) == chess.Piece(chess.ROOK, board.turn)
    return step > 0 if abs(step) == 2 or onto_rook else None


def _judge_castling(board: chess.Board, word: str, kingside: bool) -> Verdict:
    for move in board.generate_castling_moves():
        if board.is_kingside_castling(move) == kingside:
            return _legal(board, word, move, "king")
    home = chess.E1 if board.turn == chess.WHITE else chess.E8
    rook = home + 3 if kingside else home - 4
    if not board.clean_castling_rights() & chess.BB_SQUARES[rook]:
        cause = "the king or the rook has moved"
    elif board.occupied & chess.between(home, rook):
        cause = "a piece is in the way"
    elif board.is_check():
        cause = "the king is in check"
    else:
        cause = "the king would cross or land on an attacked square"
    explanation = f"Castling {'kingside' if kingside else 'queenside'} is not allowed: {cause}."
    return Verdict("illegal", None, word, False, Reason.CASTLING, "king", explanation)


def _legal(board: chess.Board, word: str, move: chess.Move, piece: str) -> Verdict:
    san = board.san(move)
    standard = word in (san, san.rstrip("+#"), san.replace("#", "+"))
    explanation = f"{word} is legal" + ("." if standard else f"; in standard notation it is {san}.")
    return Verdict("legal", move.uci(), word, standard, None, piece, explanation)
