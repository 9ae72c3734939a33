"""The prompt formats of chess."""

from chess import SQUARE_NAMES

from llmenv.games.chess.piece_list import PIECES
from llmenv.games.chess.tables import SYMBOLS
from llmenv.games.styles import FEEDBACK, Grid, Style, Template, Transcript


def _pgn_opening(fen: str | None, ply: int) -> str:
    header = "" if fen is None else f'[FEN "{fen}"]\n\n'
    return f"{header}{ply // 2 + 1}{'...' if ply % 2 else '.'}"


def _pgn_number(ply: int) -> str:
    return "" if ply % 2 else f" {ply // 2 + 1}."


def _chessgpt_opening(fen: str | None, ply: int) -> str:
    return ";1." if fen is None else _pgn_opening(fen, ply)


def _chessgpt_number(ply: int) -> str:
    return _pgn_number(ply) or " "


def _uci_opening(fen: str | None, _ply: int) -> str:
    return f"position {'startpos' if fen is None else f'fen {fen}'} moves"


_CHAT = (
    "You are playing chess as {side}. The position in FEN is {position}\n"
    "Give your move in standard algebraic notation between <answer> and </answer>."
)
_DIALOGUE = Template(
    "You are {side}. The position in FEN is {position}",
    answer="<answer>{move}</answer>",
    chat=True,
    system="You are playing chess. Give each move in standard algebraic notation between <answer> and </answer>.",
    turns=4,
    follow_up="The last move was {last_move}. You are {side}. The position in FEN is {position}",
    feedback=FEEDBACK,
)

FORMATS: dict[str, Style] = {
    "pgn": Transcript("san", _pgn_opening, _pgn_number),
    "fen": Template("FEN: {position}\nMove:"),
    "squares": Grid("mirrored", SYMBOLS, names=tuple(SQUARE_NAMES)),
    "pieces": PIECES,
    "chat": Template(_CHAT, answer="<answer>{move}</answer>", chat=True),
    "dialogue": _DIALOGUE,
    "chessgpt": Transcript("san", _chessgpt_opening, _chessgpt_number, lead=""),
    "uci": Transcript("uci", _uci_opening),
}
