"""Static evaluation of chess positions, in pawns."""

from dataclasses import dataclass

import torch
from torch import Tensor

from llmenv.games.chess.boards import Boards
from llmenv.games.chess.movegen import bitboards, count_bits
from llmenv.games.noise import signed

THREAT = 0.7
"""The share of the most valuable attacked piece that counts as lost."""
MOBILITY = 0.35
"""Penalty for each nat of the number of replies."""
CHECK, CHECK_WHEN_WON = 0.25, 1.5
"""Bonus for checks, which cannot stalemate. It is larger in a won game."""
SMOTHERING = 1.0
"""Penalty for leaving one or two replies without a check: a model that imitates this often stalemates."""
REPETITION = 3.0
"""Penalty for repeating a position. It outweighs a check."""
ENOUGH, SURPLUS = 12.0, 0.1
"""A lead that wins, and what each further pawn counts. More queens bring more stalemates, and hardly more mates."""
PAWN_STEP = 0.1
"""Bonus for each rank that a pawn has advanced."""
EDGE, CLOSENESS = 0.5, 0.3
"""Bonus in a won ending for each step of the loser's king from the centre, and of the winner's towards it."""
LEAD_LIMIT = 20.0
"""For shaping, the lead in material levels off towards this."""

_RANK_BITS = tuple(map(signed, (0xFF00FF00FF00FF00, 0xFFFF0000FFFF0000, 0xFFFFFFFF00000000)))


@dataclass
class _Army:
    """One side's pieces, as bitboards."""

    pawns: Tensor
    minors: Tensor
    rooks: Tensor
    queens: Tensor
    king: Tensor

    def __post_init__(self) -> None:
        self.material = _count(self.pawns) + 3 * _count(self.minors) + 5 * _count(self.rooks) + 9 * _count(self.queens)

    def pawn_ranks(self) -> Tensor:
        """The sum of the pawns' ranks, from 0 at the mover's end."""
        ones, twos, fours = (_count(self.pawns & mask) for mask in _RANK_BITS)
        return ones + 2 * twos + 4 * fours


def advantage(boards: Boards) -> Tensor:
    """[B] The mover's lead in material, in the advance of its pawns, and in cornering a beaten king."""
    mover, other = _armies(boards)
    return LEAD_LIMIT * (_lead(mover, other) / LEAD_LIMIT).tanh() + _cornering(mover, other)


def appraise(boards: Boards) -> Tensor:
    """[B] For the side that has just moved: its lead, its cornering, its safety and its pressure."""
    mover, other = _armies(boards)
    reach = boards.targets[:, :16]
    for half in (8, 4, 2, 1):
        reach = reach[:, :half] | reach[:, half:]
    threat = torch.zeros_like(boards.ply)
    for value, pieces in ((1, other.pawns), (3, other.minors), (5, other.rooks), (9, other.queens)):
        threat = threat.masked_fill(pieces & reach[:, 0] != 0, value)
    repeated = (boards.seen[:, 1:] == boards.seen[:, :1]).any(1)
    lead = -_lead(mover, other) - THREAT * threat
    lead = lead.minimum(ENOUGH + SURPLUS * (lead - ENOUGH))
    won = _is_won(other.material, mover.material) | (other.material - mover.material >= ENOUGH)
    check = torch.where(boards.mark > 0, torch.where(won, CHECK_WHEN_WON, CHECK), -SMOTHERING * (boards.count <= 2))
    pressure = check - MOBILITY * boards.count.clamp(min=1).log()
    return lead + pressure - _cornering(mover, other) - REPETITION * repeated


def _armies(boards: Boards) -> tuple[_Army, _Army]:
    """The mover's pieces, and the other side's."""
    pawns, knights, diagonal, straight, kings, _, mine, _ = bitboards(boards.squares.view(torch.int64))
    kinds = (pawns, knights | diagonal & ~straight, straight & ~diagonal, straight & diagonal, kings)
    return _Army(*(kind & mine for kind in kinds)), _Army(*(kind & ~mine for kind in kinds))


def _lead(mover: _Army, other: _Army) -> Tensor:
    steps = (mover.pawn_ranks() - _count(mover.pawns)) - (6 * _count(other.pawns) - other.pawn_ranks())
    return mover.material - other.material + PAWN_STEP * steps


def _cornering(mover: _Army, other: _Army) -> Tensor:
    ours = mover.material
    theirs = other.material
    our_file, our_rank = _place(mover.king)
    their_file, their_rank = _place(other.king)
    closeness = CLOSENESS * (14 - (our_file - their_file).abs() - (our_rank - their_rank).abs())
    winning = _is_won(ours, theirs) * (closeness + EDGE * _off_centre(their_file, their_rank))
    losing = _is_won(theirs, ours) * (closeness + EDGE * _off_centre(our_file, our_rank))
    return winning - losing


def _is_won(ours: Tensor, theirs: Tensor) -> Tensor:
    return (theirs <= 3) & (ours >= theirs + 5)


def _place(king: Tensor) -> tuple[Tensor, Tensor]:
    """A king's file and rank."""
    square = _count(~(king | -king))
    return square % 8, square // 8


def _off_centre(file: Tensor, rank: Tensor) -> Tensor:
    return (file - 3.5).abs() + (rank - 3.5).abs() - 1


def _count(pieces: Tensor) -> Tensor:
    return count_bits(pieces).float()
