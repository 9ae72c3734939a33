"""The ways that people and models spell a move, apart from any position."""

import re
from typing import NamedTuple

import chess

_PLAIN = str.maketrans(
    dict(zip("♔♕♖♗♘♚♛♜♝♞", "KQRBNKQRBN", strict=True))
    | dict.fromkeys("♙♟\ufe0e\ufe0f\u200b", "")
    | dict.fromkeys("‐‑‒–—−", "-")
    | {"×": "x", "…": "...", "†": "+", "‡": "#", "½": "1/2"}
)
_SUFFIX = r"(?:\ ?e\.?p\.?)? (?:\+\+?|\#)? [!?]{0,2}"
_CASTLING = re.compile(rf"(?: [O0o]-[O0o] (-[O0o])? | OO(O)? ) {_SUFFIX}", re.VERBOSE)
_MOVE = re.compile(
    rf"""
    # A small b is the b-file unless both squares follow it: bxc3 is not Bxc3.
    (?P<piece> [KQRBNPkqrnp] | b(?=[a-h][1-8][-x]?[a-h][1-8]) )? (?:(?<=[KQRBN])\ )?
    (?P<file>[a-h])? (?P<rank>[1-8])? (?P<link>[-x] | \ ?x\ | \ x | \ to\  | \ ?(?:->|→)\ ?)?
    (?P<target>[a-h][1-8])
    (?: (?:\ ?=\ ?)? (?P<promotion>[QRBNqrbn]) | \((?P<bracketed>[QRBN])\) )?
    {_SUFFIX}
    """,
    re.VERBOSE,
)
# BXC3 is left unread: it could be the bishop or the pawn.
_CAPITALS = re.compile(r"(?!BX[AC])([KQRN]|B(?=[A-HX]))?([A-H]?[1-8]?[-X]?[A-H][1-8]=?[QRBN]?[+#!?]*)")


class Castling(NamedTuple):
    kingside: bool


class Spelled(NamedTuple):
    """The parts of a move that a word gives."""

    piece: chess.PieceType | None
    """None when the word gives only squares, as UCI does."""
    origins: chess.Bitboard
    target: chess.Square
    promotion: chess.PieceType | None


def plain(text: str) -> str:
    """The text with figurines, dashes and such signs in ASCII: `♘×f3` becomes `Nxf3`."""
    return text if text.isascii() else text.translate(_PLAIN)


def parse_spelling(word: str) -> Castling | Spelled | None:
    """The parts of a move in `word`, or None if it is not a move in any position."""
    word = plain(word)
    if castling := _CASTLING.fullmatch(word):
        return Castling(kingside=not any(castling.groups()))
    if capitals := _CAPITALS.fullmatch(word):
        word = (capitals[1] or "") + capitals[2].lower()
    match = _MOVE.fullmatch(word)
    if not match:
        return None
    letter, file, rank, link, target = match.group("piece", "file", "rank", "link", "target")
    piece = _piece(letter)
    if not piece and not (file and rank):
        if not file and (rank or link):
            return None
        piece = chess.PAWN
    if piece == chess.PAWN and not file:
        file = target[0]
    origins = chess.BB_FILES[chess.parse_file(file)] if file else chess.BB_ALL
    origins &= chess.BB_RANKS[chess.parse_rank(rank)] if rank else chess.BB_ALL
    return Spelled(piece, origins, chess.parse_square(target), _piece(match["promotion"] or match["bracketed"]))


def _piece(letter: str | None) -> chess.PieceType | None:
    return chess.PIECE_SYMBOLS.index(letter.lower()) if letter else None
