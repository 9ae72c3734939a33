"""Parsing UCI commands."""

from itertools import pairwise, takewhile
from typing import NamedTuple

import chess

from llmenv.common.errors import InputError
from llmenv.common.quoting import quote
from llmenv.games.chess.fen import parse_fen

_MOVES_TO_GO = 10  # A model cannot use extra time, so its share of the clock is only a limit, and can be generous.
_PIECE_VALUES = (0, 100, 300, 300, 500, 900, 0)

SPINS = {"Temperature": (0, 200), "Move Overhead": (0, 60_000), "Threads": (1, 1024), "Hash": (1, 33_554_432)}
"""The numeric options, each with its least and its greatest value."""
IGNORED = {"SyzygyPath": "string default <empty>", "UCI_ShowWDL": "check default false"}
"""Options without effect, with their declarations. lichess-bot sets them, and stops at one that is not declared."""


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


def read_go(words: list[str], board: chess.Board, overhead: int) -> Go:
    """Parse `go`. Limits on depth and nodes, which a model cannot follow, are ignored, as are unknown words.

    `overhead` is the milliseconds that an answer takes to reach the GUI.
    """
    legal = [move.uci() for move in board.legal_moves]
    listed = [word for word in dict.fromkeys(words) if word in legal]
    numbers = {name: int(value) for name, value in pairwise(words) if value.removeprefix("-").isdecimal()}
    side = "w" if board.turn == chess.WHITE else "b"
    limits = [numbers["movetime"]] if "movetime" in numbers else []
    if (clock := numbers.get(f"{side}time")) is not None:
        limits += [clock // _MOVES_TO_GO + numbers.get(f"{side}inc", 0), clock // 2]
    seconds = max(0.0, (min(*limits, 10**9) - overhead) / 1000) if limits else None
    return Go(listed or legal, seconds, "infinite" in words or "ponder" in words)


def read_option(words: list[str]) -> dict[str, int]:
    """The name and the value after `setoption`, or nothing for an ignored option."""
    given = list(takewhile(lambda word: word.lower() != "value", words))
    name = " ".join(given[1:]).title()
    if name in map(str.title, IGNORED):
        return {}
    if name not in SPINS:
        raise InputError(f"unknown option {quote(' '.join(given[1:]))}")
    value = " ".join(words[len(given) + 1 :])
    least, most = SPINS[name]
    if not (value.isdecimal() and least <= int(value) <= most):
        raise InputError(f"{name} is a whole number from {least} to {most}, not {quote(value)}")
    return {name: int(value)}


def describe_move(board: chess.Board, move: str) -> str:
    """The `info` line for a move. A model has no evaluation, so the score is the material after it."""
    after = board.copy(stack=False)
    after.push_uci(move)
    lead = sum(_PIECE_VALUES[p.piece_type] * (1 if p.color == board.turn else -1) for p in after.piece_map().values())
    score = "mate 1" if after.is_checkmate() else f"cp {0 if after.is_game_over() else lead}"
    return f"info depth 1 score {score} pv {move}"
