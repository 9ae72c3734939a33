"""What a chess GUI asks for, read from the words of UCI commands."""

from itertools import pairwise, takewhile
from typing import NamedTuple

import chess

from llmenv.common.errors import InputError
from llmenv.common.quoting import quote
from llmenv.games.chess.fen import parse_fen

_MOVES_TO_GO = 10  # A model takes what it takes, so its share of the clock is only a limit, and can be generous.
_LAG = 0.03  # Seconds for the answer to reach the GUI.


class Go(NamedTuple):
    moves: list[str]
    """The legal moves to choose from."""
    seconds: float | None
    """How long the search may take."""
    held: bool
    """Whether the answer must wait for `stop` or `ponderhit`."""


def read_position(words: list[str]) -> chess.Board:
    """The game after `position`: `startpos` or `fen FEN`, and then perhaps `moves …`."""
    start = list(takewhile(lambda word: word != "moves", words))
    if start[:1] not in (["startpos"], ["fen"]):
        raise InputError("position needs startpos or fen")
    board = chess.Board() if start[0] == "startpos" else parse_fen(" ".join(start[1:]))
    for word in words[len(start) + 1 :]:
        try:
            move = board.push_uci(word)
        except ValueError:
            raise InputError(f"{quote(word)} is not a legal move in {board.fen()}") from None
        if not move:  # A GUI passes the turn when it analyses. No notation can, so the game starts anew.
            board = parse_fen(board.fen())
    return board


def read_go(words: list[str], board: chess.Board) -> Go:
    """Limits on depth and nodes mean nothing to a model, and are ignored along with any word that is unknown."""
    legal = [move.uci() for move in board.legal_moves]
    listed = [word for word in dict.fromkeys(words) if word in legal]
    numbers = {name: int(value) for name, value in pairwise(words) if value.removeprefix("-").isdecimal()}
    side = "w" if board.turn == chess.WHITE else "b"
    limits = [numbers["movetime"]] if "movetime" in numbers else []
    if (clock := numbers.get(f"{side}time")) is not None:
        limits += [clock // _MOVES_TO_GO + numbers.get(f"{side}inc", 0), clock // 2]
    seconds = max(0.0, min(*limits, 10**9) / 1000 - _LAG) if limits else None
    return Go(listed or legal, seconds, "infinite" in words or "ponder" in words)


def read_temperature(words: list[str]) -> float:
    """The value after `setoption`. Temperature is the only option."""
    if [word.lower() for word in words[:3]] != ["name", "temperature", "value"]:
        raise InputError(f"unknown option {quote(' '.join(words[1:2]))}")
    value = " ".join(words[3:])
    if not (value.isdecimal() and int(value) <= 200):
        raise InputError(f"Temperature is in hundredths, from 0 to 200, not {quote(value)}")
    return int(value) / 100
