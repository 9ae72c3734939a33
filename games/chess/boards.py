"""A batch of chess positions."""

from collections.abc import Sequence
from dataclasses import dataclass

import chess
import numpy as np
import torch
from torch import Tensor

from llmenv.games.chess import pieces
from llmenv.games.chess.fen import parse_fen
from llmenv.games.chess.listing import Lister, running_counts
from llmenv.games.chess.movegen import survey
from llmenv.games.chess.pieces import FLAG, KIND, MINE, OCCUPIED
from llmenv.games.chess.tables import Tables, tables
from llmenv.games.errors import InputError
from llmenv.games.game import PLAYING, Ending
from llmenv.games.noise import signed
from llmenv.games.state import State

ENDINGS = (
    PLAYING,
    Ending("checkmate", -1),
    Ending("insufficient material", 0),
    Ending("stalemate", 0),
    Ending("fifty moves", 0),
    Ending("threefold repetition", 0),
)
CHECKMATE, INSUFFICIENT, STALEMATE, FIFTY_MOVES, REPETITION = range(1, 6)

MAX_LEGAL = 288
"""A position from a game has at most 218 moves. Set-up positions can have more."""

_MEMORY = 100  # Plies. The fifty-move rule ends a game before an older position can come back.
_OCCUPIED_BITS = OCCUPIED * 0x0101010101010101
_KINDS = dict(zip(chess.PIECE_TYPES, pieces.LETTERS, strict=True))
_TYPES = {kind: piece_type for piece_type, kind in _KINDS.items()}
_STIR = signed(0xD6E8FEB86659FD93)


@dataclass(frozen=True, eq=False)
class Boards(State):
    """Chess positions with their legal moves worked out. See `pieces` for how a board is stored."""

    squares: Tensor  # [B, 64] uint8
    clock: Tensor  # [B] Plies since the last capture or pawn move.
    seen: Tensor  # [B, 100] Hashes of this position and the ones before it, latest first.
    occupied: Tensor  # [B] A bitboard.
    targets: Tensor  # [B, 19] The legal moves, as `movegen` gives them.
    counts: Tensor  # [B, 152] Their `running_counts`.

    @classmethod
    def from_fens(cls, fens: Sequence[str], device: torch.device | str = "cpu") -> "Boards":
        """Read positions. A bad FEN raises `InputError`."""
        if isinstance(fens, str):
            raise InputError("from_fens takes a list of FENs, not one string")
        parsed = {fen: parse_fen(fen) for fen in dict.fromkeys(fens)}
        placements = {fen: _encode(board) for fen, board in parsed.items()}
        squares = np.array([placements[fen] for fen in fens], np.uint8).reshape(-1, 64)
        boards = _settle(
            torch.from_numpy(squares).view(torch.int64),
            ply=torch.tensor([parsed[fen].ply() for fen in fens], dtype=torch.int64),
            clock=torch.tensor([parsed[fen].halfmove_clock for fen in fens], dtype=torch.int64),
            seen=torch.zeros(len(fens), _MEMORY, dtype=torch.int64),
            claims=True,
        )
        for row in (boards.count > MAX_LEGAL).nonzero().flatten().tolist():
            raise InputError(f"FEN {fens[row]!r} has more than {MAX_LEGAL} legal moves")
        return boards.to(torch.device(device))

    def fens(self) -> list[str]:
        """The positions as FENs, with an en passant square only where the capture is legal."""
        rows = zip(self.squares.tolist(), self.ply.tolist(), self.clock.tolist(), strict=True)
        return [_decode(*row).fen() for row in rows]

    def legal_moves(self, notation: str = "san") -> list[list[str]]:
        """Each position's legal moves, in standard `san` or in `uci`."""
        from llmenv.games.chess.game import Chess

        return Chess().to(self.ply.device).list_moves(self, notation, marks=True)

    def _repr_html_(self) -> str:
        from llmenv.games.chess.drawing import draw_boards

        return "".join(draw_boards(self.take(torch.arange(min(len(self), 8), device=self.ply.device))))

    def _lister(self) -> Lister:
        return Lister(self.squares, self.occupied, self.targets, self.counts, tables(self.ply.device))


def legal(boards: Boards, width: int) -> Tensor:
    codes = boards._lister().first(width)
    return codes + boards.turn[:, None] * (codes != 0)


def nth(boards: Boards, index: Tensor) -> Tensor:
    return boards._lister().nth(index) + boards.turn


def play(boards: Boards, move: Tensor, claims: bool = True) -> Boards:
    t, index = tables(move.device), move >> 3
    ranks = boards.squares.view(torch.int64) & t.keep.index_select(0, index) | t.put.index_select(0, index)
    ranks = (ranks ^ ((ranks & _OCCUPIED_BITS) << 1)).flip(1)  # The other side's view.
    return _settle(ranks, boards.ply + 1, (boards.clock + 1) * t.reversible.take(index), boards.seen, claims)


def _settle(ranks: Tensor, ply: Tensor, clock: Tensor, seen: Tensor, claims: bool) -> Boards:
    """Work out the moves and the outcome of placements [B, 8] that follow the positions in `seen`."""
    t = tables(ranks.device)
    found = survey(ranks, t)
    # An en passant square makes positions differ only if the capture is legal.
    ranks = ranks & ~(t.sixth_rank_flags * ~found.en_passant[:, None])
    counts = running_counts(found.targets)
    count = counts[:, -1].long()
    stuck = count == 0
    mate = stuck & found.check
    key = _hash(ranks, t)
    ending = stuck * STALEMATE
    if claims:
        repeated = (seen[:, 1::2] == key).sum(1) >= 2
        ending = torch.where(stuck, ending, torch.where(clock >= 100, FIFTY_MOVES, repeated * REPETITION))
        ending = ending.masked_fill(found.insufficient, INSUFFICIENT)
    return Boards(
        ply=ply,
        count=count,
        mark=found.check.long() + mate,
        ending=ending.masked_fill(mate, CHECKMATE),
        squares=ranks.view(torch.uint8),
        clock=clock,
        seen=torch.cat([key, seen[:, :-1]], 1),
        occupied=found.occupied,
        targets=found.targets,
        counts=counts,
    )


def _hash(ranks: Tensor, t: Tables) -> Tensor:
    """[B, 1] Castling and en passant rights are flags on squares, so they count."""
    x = ranks ^ t.hash_salt
    for _ in range(2):
        x = (x ^ (x >> 32)) * _STIR
    return x.sum(1, keepdim=True)


def _encode(board: chess.Board) -> list[int]:
    mirror = 0 if board.turn == chess.WHITE else 56
    squares = [0] * 64
    for square, piece in board.piece_map().items():
        squares[square ^ mirror] = _KINDS[piece.piece_type] | OCCUPIED | MINE * (piece.color == board.turn)
    for square in chess.scan_forward(board.clean_castling_rights()):
        squares[square ^ mirror] |= FLAG
    if board.ep_square is not None:
        squares[board.ep_square ^ mirror] = FLAG
    return squares


def _decode(squares: list[int], ply: int, clock: int) -> chess.Board:
    board = chess.Board(None)
    board.turn, board.fullmove_number, board.halfmove_clock = ply % 2 == 0, ply // 2 + 1, clock
    for index, byte in enumerate(squares):
        square = index ^ 56 * (ply % 2)
        if byte & OCCUPIED:
            board.set_piece_at(square, chess.Piece(_TYPES[byte & KIND], bool(byte & MINE) == board.turn))
            board.castling_rights |= chess.BB_SQUARES[square] if byte & FLAG else 0
        elif byte:
            board.ep_square = square
    return board
