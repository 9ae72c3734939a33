"""Won endings: a king and one or two heavy pieces against a bare king."""

import random

import chess

ARMIES = ("Q", "R", "QR", "RR", "QQ")


def won_endings(count: int, seed: int) -> list[str]:
    """FENs with the winner, of either colour, to move. Each army is as likely, and so is each legal placement."""
    rng = random.Random(seed)
    return [_place(rng.choice(ARMIES), rng) for _ in range(count)]


def _place(army: str, rng: random.Random) -> str:
    board = chess.Board(None)
    while True:
        squares = rng.sample(chess.SQUARES, len(army) + 2)
        board.set_piece_map(dict(zip(squares, map(chess.Piece.from_symbol, f"kK{army}"), strict=True)))
        if not board.was_into_check():
            board.fullmove_number = 60
            return (board.mirror() if rng.random() < 0.5 else board).fen()
