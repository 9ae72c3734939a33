"""From the bitboards of targets to move codes. A *slot* is one bit of the 19 bitboards of a position."""

import torch
from torch import Tensor

from llmenv.games.chess.movegen import running_counts
from llmenv.games.chess.pieces import KIND
from llmenv.games.chess.tables import Tables

_BOARDS = 19
_GROUPS = 1 + 4 * 64
_ONES = 0x0101010101010101
_GUARDS = 64 * _ONES  # Not the top bit of each byte: compiled C++ may assume that a sign never flips.


class Lister:
    """Picks legal moves by their rank in each row's list. Its codes leave out the colour."""

    def __init__(self, squares: Tensor, occupied: Tensor, targets: Tensor, totals: Tensor, t: Tables) -> None:
        self.squares, self.occupied, self.targets, self.totals, self.t = squares, occupied, targets, totals, t
        self.rows = torch.arange(len(squares), device=squares.device)[:, None]

    def nth(self, rank: Tensor) -> Tensor:
        """[B] One move a row, without listing the others."""
        t, rank, first = self.t, rank[:, None], 64 * self.rows
        board = (self.totals[:, :-1] <= rank).sum(1)[:, None]
        move, origin = self._identify(self.rows, self._slots(board, rank))
        target = t.target.take(move)
        arrivals = self._origin(self.rows, t.first_slots + target)  # [B, 16]
        alike = (self.squares.take(first + arrivals) ^ self.squares.take(first + origin)) & KIND == 0
        origins = (((self.targets[:, :16] >> target) & alike) << arrivals).sum(1)[:, None]
        return (self._code(move, origin, origins) * (rank < self.totals[:, -1:]))[:, 0]

    def first(self, width: int) -> Tensor:
        """[B, width] Each row's moves, which `width` must cover."""
        ranks = torch.arange(width, device=self.rows.device).repeat(len(self.rows), 1)
        boards = torch.searchsorted(self.totals, ranks, right=True).clamp_(max=_BOARDS - 1)
        move, origin = self._identify(self.rows, self._slots(boards, ranks))
        return self._code_all(move * (ranks < self.totals[:, -1:]), origin)

    def _slots(self, board: Tensor, rank: Tensor) -> Tensor:
        """The slots at `rank` [B, M], given the `board` that holds each: first the byte in it, then the bit."""
        place = _BOARDS * self.rows + board
        word = self.targets.take(place)
        counts = running_counts(word)
        rank = (rank - self.totals.take(place) + (counts >> 56)) & 63
        # A bit for each byte whose count is at most `rank`.
        passed = (((rank * _ONES | _GUARDS) - counts) >> 6) & _ONES
        shift = ((passed * _ONES) >> 53) & 56
        from_top = ((counts >> shift) - rank - 1) & 7
        return 64 * board + shift + self.t.bit_from_top.take(((word >> shift) & 255) * 8 + from_top)

    def _identify(self, row: Tensor, slot: Tensor) -> tuple[Tensor, Tensor]:
        """The catalogue index and the origin of the move in each `slot` of each `row`."""
        t, origin, first = self.t, self._origin(row, slot), 64 * row
        piece = self.squares.take(first + origin).long()
        victim = self.squares.take(first + t.slot_target.take(slot)).long()
        key = t.slot_key.take(slot) + t.piece_key.take(piece) + 64 * 3 * origin + t.takes.take(victim)
        return t.move_index.take(key).long(), origin

    def _origin(self, row: Tensor, slot: Tensor) -> Tensor:
        """The nearest piece behind each slot's target: the highest bit if the move rises, else the lowest."""
        t = self.t
        behind = t.slot_behind.take(slot) & self.occupied.take(row)
        behind &= -behind | t.slot_rises.take(slot)
        exponent = behind.float().view(torch.int32) >> 23
        return ((exponent - 127) & 63).long()

    def _code_all(self, move: Tensor, origin: Tensor) -> Tensor:
        group = self.t.group.take(move)
        origins = move.new_zeros(len(move), _GROUPS).scatter_add_(1, group, 1 << origin)
        return self._code(move, origin, origins.gather(1, group))

    def _code(self, move: Tensor, origin: Tensor, origins: Tensor) -> Tensor:
        """Add what SAN must tell, given the `origins` of all like pieces that can reach the same target."""
        t = self.t
        rivals = ((1 << origin) ^ origins) & t.may_have_rivals.take(move)
        same_file = (rivals & t.file.take(origin)) != 0
        tell_file = torch.where(same_file, rivals & t.rank.take(origin), rivals) != 0
        return 8 * move + 4 * same_file + 2 * tell_file
