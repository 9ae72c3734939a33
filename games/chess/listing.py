"""From the bitboards of targets to move codes. A *slot* is one bit of the 19 bitboards of a position."""

import numpy as np
import torch
from torch import Tensor

from llmenv.games.chess.arrays import Array, cast, running_counts, sum_into
from llmenv.games.chess.pieces import KIND
from llmenv.games.chess.tables import Tables

_BOARDS = 19
_GROUPS = 1 + 4 * 64
_ONES = 0x0101010101010101
_GUARDS = 64 * _ONES  # Not the top bit of each byte: compiled C++ may assume that a sign never flips.


class Lister:
    """Picks legal moves by their rank in each row's list. Its codes leave out the colour."""

    def __init__(self, squares: Array, occupied: Array, targets: Array, totals: Array, t: Tables) -> None:
        self.squares, self.occupied, self.targets, self.totals, self.t = squares, occupied, targets, totals, t
        self.rows = t.xp.arange(len(squares), device=squares.device)[:, None]

    def nth(self, rank: Array) -> Array:
        """[B] One move a row, without listing the others."""
        t, rank, first = self.t, rank[:, None], 64 * self.rows
        board = (self.totals[:, :-1] <= rank).sum(1)[:, None]
        move, origin = self._identify(self.rows, self._slots(board, rank))
        target = t.target.take(move)
        arrivals = self._origin(self.rows, t.first_slots + target)  # [B, 16]
        alike = (self.squares.take(first + arrivals) ^ self.squares.take(first + origin)) & KIND == 0
        origins = (((self.targets[:, :16] >> target) & alike) << arrivals).sum(1)[:, None]
        return (self._code(move, origin, origins) * (rank < self.totals[:, -1:]))[:, 0]

    def first_of_tensors(self, width: int) -> Tensor:
        """[B, width] Each row's moves, which `width` must cover, with fixed shapes."""
        ranks = torch.arange(width, device=self.rows.device).repeat(len(self.rows), 1)
        boards = torch.searchsorted(self.totals, ranks, right=True).clamp_(max=_BOARDS - 1)
        move, origin = self._identify(self.rows, self._slots(boards, ranks))
        return self._code_all(self.rows, move * (ranks < self.totals[:, -1:]), origin)

    def first_of_numpy(self, width: int) -> np.ndarray:
        """The same, with no work spent on padding."""
        count, bits = self.totals[:, -1], np.unpackbits(self.targets.view(np.uint8), bitorder="little")
        row = self.rows.repeat(count)
        slot = np.flatnonzero(bits.view(bool)) - 64 * _BOARDS * row
        codes = np.zeros((len(count), width), np.int64)
        move, origin = self._identify(row, slot)
        # Few moves have a rival, so those are found first: they are not the last to write to their group.
        group, number = self.t.group.take(move) + _GROUPS * row, np.arange(len(row), dtype=np.int32)
        last = np.empty(len(count) * _GROUPS, np.int32)
        last[group] = number
        last[group[(last.take(group) != number) & (self.t.may_have_rivals.take(move) != 0)]] = -1
        rivals = np.flatnonzero(last.take(group) < 0)
        listed = 8 * move
        if len(rivals):
            _, group = np.unique(group.take(rivals), return_inverse=True)
            origin = origin.take(rivals)
            listed[rivals] = self._code(move.take(rivals), origin, sum_into(len(group), group, 1 << origin).take(group))
        codes[np.arange(width) < count[:, None]] = listed
        return codes

    def _slots(self, board: Array, rank: Array) -> Array:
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

    def _identify(self, row: Array, slot: Array) -> tuple[Array, Array]:
        """The catalogue index and the origin of the move in each `slot` of each `row`."""
        t, origin, first = self.t, self._origin(row, slot), 64 * row
        piece = cast(self.squares.take(first + origin), t.xp.int64)
        victim = cast(self.squares.take(first + t.slot_target.take(slot)), t.xp.int64)
        key = t.slot_key.take(slot) + t.piece_key.take(piece) + 64 * 3 * origin + t.takes.take(victim)
        return t.move_index.take(key), origin

    def _origin(self, row: Array, slot: Array) -> Array:
        """The nearest piece behind each slot's target: the highest bit if the move rises, else the lowest."""
        t = self.t
        behind = t.slot_behind.take(slot) & self.occupied.take(row)
        behind &= -behind | t.slot_rises.take(slot)
        exponent = cast(behind, t.xp.float32).view(t.xp.int32) >> 23
        return cast((exponent - 127) & 63, t.xp.int64)

    def _code_all(self, row: Array, move: Array, origin: Array) -> Array:
        group = self.t.group.take(move) + _GROUPS * row
        return self._code(move, origin, sum_into(len(self.rows) * _GROUPS, group, 1 << origin).take(group))

    def _code(self, move: Array, origin: Array, origins: Array) -> Array:
        """Add what SAN must tell, given the `origins` of all like pieces that can reach the same target."""
        t = self.t
        rivals = ((1 << origin) ^ origins) & t.may_have_rivals.take(move)
        same_file = (rivals & t.file.take(origin)) != 0
        tell_file = t.xp.where(same_file, rivals & t.rank.take(origin), rivals) != 0
        return 8 * move + 4 * same_file + 2 * tell_file
