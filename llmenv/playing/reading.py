"""Reading a written move, and saying what is wrong with it. Chess has fuller reasons than other games."""

import chess

from llmenv.games.chess.game import Chess
from llmenv.games.chess.replies import Verdict, judge_move
from llmenv.games.errors import InputError
from llmenv.games.quoting import quote
from llmenv.games.starts import Starts

_OTHER_WAY_UP = str.maketrans("12345678", "87654321")


def legal_codes(position: Starts) -> list[int]:
    count = int(position.state.count)
    return position.game.legal(position.state, max(1, count))[0, :count].tolist()


def read_move(position: Starts, text: str) -> int:
    """The code of the move that a person typed. If it is not a legal one, `InputError` says why."""
    game, text = position.game, text.strip()
    if isinstance(game, Chess):
        verdict = _judge(position, text)
        if verdict.move is None:
            raise InputError(verdict.explanation)
        text = verdict.move
    codes = legal_codes(position)
    for notation in (game.notation(game.plain), game.notation()):
        for code in codes:
            if notation.words[code] == text:
                return code
    raise InputError(f"{quote(text)} is not a legal move.")


def why_rejected(position: Starts, notation: str | None, answer: str | None) -> str:
    """Why the env refused a model's `answer`, which is None if it never began one."""
    if answer is None:
        return "The reasoning ended without an answer."
    if not isinstance(position.game, Chess):
        return f"{quote(answer)} is not a legal move."
    verdict = _judge(position, answer.translate(_OTHER_WAY_UP) if is_mirrored(position, notation) else answer)
    if verdict.move is None:
        return verdict.explanation
    word = position.game.notation(notation).words[read_move(position, verdict.move)]
    if word == answer or (word == answer.rstrip("+#") and verdict.standard):
        return "The move is legal, but the answer did not end after it."
    return f"The move is legal, but this format writes it {word}."


def is_mirrored(position: Starts, notation: str | None) -> bool:
    """Whether the model sees Black's side as White's, so that its `e2` is e7."""
    return notation == "mirrored" and bool(position.state.turn)


def _judge(position: Starts, text: str) -> Verdict:
    return judge_move(chess.Board(position.game.describe(position.state)[0]), text)
