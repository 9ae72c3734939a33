"""How a board is stored: one byte a square, seen from the side to move.

    8 | 56 57 58 59 60 61 62 63      The mover always plays up the board. After each move the
    . |  .  .  .  .  .  .  .  .      ranks are mirrored and the sides swap, so the rules are
    2 |  8  9 10 11 12 13 14 15      written once, for White.
    1 |  0  1  2  3  4  5  6  7
         a  b  c  d  e  f  g  h

Each bit of the byte says one thing, so that bit `i` of all 64 bytes is a bitboard.
"""

PAWN, KNIGHT, BISHOP, ROOK, KING, OCCUPIED, MINE, FLAG = (1 << bit for bit in range(8))
"""FLAG marks a rook that may castle, or the empty square on which a pawn can be taken en passant."""
QUEEN = BISHOP | ROOK
KIND = PAWN | KNIGHT | QUEEN | KING

LETTERS = {PAWN: "P", KNIGHT: "N", BISHOP: "B", ROOK: "R", QUEEN: "Q", KING: "K"}
VALUES = {PAWN: 1, KNIGHT: 3, BISHOP: 3, ROOK: 5, QUEEN: 9}
UNDERPROMOTIONS = (KNIGHT, BISHOP, ROOK)

# As (files, ranks). In each group of eight, the last four are the opposites of the first four.
LINES = ((0, 1), (1, 1), (-1, 1), (1, 0), (0, -1), (-1, -1), (1, -1), (-1, 0))
JUMPS = ((1, 2), (-1, 2), (2, 1), (-2, 1), (-1, -2), (1, -2), (-2, -1), (2, -1))
NORTH, NORTH_EAST, NORTH_WEST, EAST, SOUTH, SOUTH_WEST, SOUTH_EAST, WEST = range(8)


def ray(square: int, direction: tuple[int, int], reach: int = 7) -> list[int]:
    """The squares from `square` towards the edge of an empty board."""
    (files, ranks), (rank, file) = direction, divmod(square, 8)
    steps = ((file + files * n, rank + ranks * n) for n in range(1, reach + 1))
    return [8 * rank + file for file, rank in steps if 0 <= file < 8 and 0 <= rank < 8]


def symbol(byte: int) -> str:
    """A square as one character, with the mover in capitals."""
    letter = LETTERS.get(byte & KIND, ".")
    if byte & FLAG:
        letter = "C" if letter == "R" else "*"
    return letter if byte & MINE else letter.lower()
