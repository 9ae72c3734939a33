"""The typography of moves: figurines, dashes and other signs that stand for plain letters."""

_PLAIN = str.maketrans(
    dict(zip("♔♕♖♗♘♚♛♜♝♞", "KQRBNKQRBN", strict=True))
    | dict.fromkeys("♙♟\ufe0e\ufe0f\u200b", "")
    | dict.fromkeys("‐‑‒–—−", "-")
    | {"×": "x", "…": "...", "†": "+", "‡": "#", "½": "1/2"}
)


def plain(text: str) -> str:
    """The text with such signs in ASCII: `♘×f3` becomes `Nxf3`."""
    return text if text.isascii() else text.translate(_PLAIN)
