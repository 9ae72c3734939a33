"""What an evaluation can say about chess beyond the rules: why a move fails, puzzles, and drawings."""

import re
from collections.abc import Iterator

import chess
import chess.svg

from llmenv.games.chess.drawing import data_url
from llmenv.games.chess.fen import parse_fen
from llmenv.games.chess.files import Puzzle, read_puzzles
from llmenv.games.chess.replies import Verdict, judge
from llmenv.games.chess.replies.judging import MISFRAMED
from llmenv.games.chess.spelling import Spelled, parse_spelling
from llmenv.games.files.skips import Skips
from llmenv.games.files.text import FilePath

_UCI = re.compile(r"(?:[a-h][1-8]){2}[qrbn]?")
_FLIP = str.maketrans("12345678", "87654321")
_COLORS = {"square light": "#ecdfc6", "square dark": "#b08c66", "margin": "#fff", "coord": "#626a73"}
_TARGET, _MOVER = "#d6333399", "#e8b00099"


class ChessReferee:
    has_engines = True

    def review(self, fen: str, answer: str, notation: str | None, accepted: bool) -> tuple[str, Verdict]:
        """An answer in a form that needs no format to be understood, and the verdict of `llmenv check` on it."""
        board = parse_fen(fen)
        if notation == "mirrored":
            # Anything but two squares would be misread as SAN, and on the wrong side of the board.
            answer = "" if not _UCI.fullmatch(answer) else answer if board.turn else answer.translate(_FLIP)
        verdict = judge(board, answer)
        if not accepted and (verdict.standard or verdict.move == verdict.text):
            answer = MISFRAMED + answer
            verdict = judge(board, answer)
        return answer, verdict

    def draw(self, fen: str, word: str) -> str:
        """The position as an HTML image, with the square that `word` names and the pieces it could mean marked."""
        board, spelled, fill = parse_fen(fen), parse_spelling(word), {}
        if isinstance(spelled, Spelled):
            own = board.pieces_mask(spelled.piece, board.turn) if spelled.piece else chess.BB_ALL
            fill = dict.fromkeys(chess.SquareSet(own & spelled.origins), _MOVER) | {spelled.target: _TARGET}
        check = board.king(board.turn) if board.is_check() else None
        svg = chess.svg.board(board, fill=fill, check=check, size=224, coordinates="outside", colors=_COLORS)
        return f'<img src="{data_url(svg)}" alt="{board.fen()}">'

    def read_puzzles(self, path: FilePath, skips: Skips) -> Iterator[Puzzle]:
        return read_puzzles(path, skips=skips)
