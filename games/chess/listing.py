"""From the bitboards of targets to move codes. A *slot* is one bit of the 19 bitboards of a position."""

import torch
from torch import Tensor

from llmenv.games.chess.pieces import KIND
from llmenv.games.chess.tables import Tables

_GROUPS = 1 + 4 * 64
_ONES = 0x0101010101010101
_GUARDS = 64 * _ONES  # Not the top bit of each byte: compiled C++ may assume that a sign never flips.


def running_counts(words: Tensor) -> Tensor:
    """In each byte of each word, the number of bits set in that byte and the ones below it."""
    x = words - (words >> 1).bitwise_and_(0x5555555555555555)
    x = (x >> 2).bitwise_and_(0x3333333333333333).add_(x & 0x3333333333333333)
    return (x >> 4).add_(x).bitwise_and_(0x0F0F0F0F0F0F0F0F).mul_(_ONES)


class Lister:
    """Picks legal moves by their rank in each row's list. Its codes leave out the colour."""

    def __init__(self, squares: Tensor, occupied: Tensor, targets: Tensor, totals: Tensor, t: Tables) -> None:
        self.squares, self.occupied, self.targets, self.totals, self.t = squares, occupied, targets, totals, t
        self.all_squares = squares.flatten()
        self.rows = torch.arange(len(squares), device=squares.device)[:, None]

    def nth(self, rank: Tensor) -> Tensor:
        """[B] One move a row, without listing the others."""
        rank = rank[:, None]
        move, origin = self._identify(self.rows, self._slots(rank))
        target = self.t.target.take(move)
        arrivals = self._origin(self.rows, self.t.first_slots + target)  # [B, 16]
        alike = (self.squares.gather(1, arrivals) ^ self.squares.gather(1, origin)) & KIND == 0
        origins = (((self.targets[:, :16] >> target) & alike) << arrivals).sum(1, keepdim=True)
        return (self._code(move, origin, origins) * (rank < self.totals[:, -1:])).squeeze(1)

    def first(self, width: int) -> Tensor:
        """[B, width] Each row's moves, which `width` must cover, with fixed shapes."""
        ranks = torch.arange(width, device=self.rows.device).repeat(len(self.rows), 1)
        move, origin = self._identify(self.rows, self._slots(ranks))
        return self._code_all(self.rows, move * (ranks < self.totals[:, -1:]), origin)

    def first_on_host(self, width: int) -> Tensor:
        """The same, with no work spent on padding."""
        octets = self.targets.view(torch.uint8)
        row, octet = octets.nonzero(as_tuple=True)
        owner, bit = self.t.bits.index_select(0, _look(octets.flatten(), row * octets.shape[1] + octet).long()).nonzero(
            as_tuple=True
        )
        row, slot = row.index_select(0, owner), (8 * octet).index_select(0, owner) + bit
        count = self.totals[:, -1]
        place = torch.arange(len(row)) + (self.rows.squeeze(1) * width + count - count.cumsum(0)).index_select(0, row)
        codes = self._code_all(row, *self._identify(row, slot))
        return codes.new_zeros(len(self.rows) * width).index_copy_(0, place, codes).view(-1, width)

    def _slots(self, rank: Tensor) -> Tensor:
        """The slots at `rank` [B, M]: first the bitboard, then the byte in it, then the bit."""
        board = torch.searchsorted(self.totals, rank, right=True).clamp_(max=self.totals.shape[1] - 1)
        word = self.targets.gather(1, board)
        counts = running_counts(word)
        rank = (rank - self.totals.gather(1, board) + (counts >> 56)) & 63
        passed = (
            ((rank * _ONES | _GUARDS) - counts) >> 6
        ) & _ONES  # A bit for each byte whose count is at most `rank`.
        shift = ((passed * _ONES) >> 53) & 56
        from_top = ((counts >> shift) - rank - 1) & 7
        return 64 * board + shift + self.t.bit_from_top.take(((word >> shift) & 255) * 8 + from_top)

    def _identify(self, row: Tensor, slot: Tensor) -> tuple[Tensor, Tensor]:
        """The catalogue index and the origin of the move in each `slot` of each `row`."""
        t, origin, first = self.t, self._origin(row, slot), 64 * row
        piece = _look(self.all_squares, first + origin).long()
        victim = _look(self.all_squares, first + _look(t.slot_target, slot)).long()
        key = (
            _look(t.slot_key, slot)
            .add_(_look(t.piece_key, piece))
            .add_(origin, alpha=64 * 3)
            .add_(_look(t.takes, victim))
        )
        return _look(t.move_index, key.clamp_(max=len(t.move_index) - 1)), origin  # An empty slot gives any key.

    def _origin(self, row: Tensor, slot: Tensor) -> Tensor:
        """The nearest piece behind each slot's target: the highest bit if the move rises, else the lowest."""
        behind = _look(self.t.slot_behind, slot).bitwise_and_(_look(self.occupied, row))
        behind &= (-behind).bitwise_or_(_look(self.t.slot_rises, slot))
        exponent = behind.float().view(torch.int32) >> 23
        return exponent.sub_(127).bitwise_and_(63).long()

    def _code_all(self, row: Tensor, move: Tensor, origin: Tensor) -> Tensor:
        group = _look(self.t.group, move).add_(row, alpha=_GROUPS)
        origins = move.new_zeros(len(self.rows) * _GROUPS).scatter_add_(0, group.flatten(), (1 << origin).flatten())
        return self._code(move, origin, _look(origins, group))

    def _code(self, move: Tensor, origin: Tensor, origins: Tensor) -> Tensor:
        """Add what SAN must tell, given the `origins` of all like pieces that can reach the same target."""
        t = self.t
        rivals = (1 << origin).bitwise_xor_(origins).bitwise_and_(_look(t.may_have_rivals, move))
        same_file = (rivals & _look(t.file, origin)).bool()
        tell_file = torch.where(same_file, rivals & _look(t.rank, origin), rivals).bool()
        return (8 * move).add_(same_file, alpha=4).add_(tell_file, alpha=2)


def _look(table: Tensor, index: Tensor) -> Tensor:
    """`table.take(index)`, by a route that is twice as fast for flat indices."""
    return table.index_select(0, index) if index.ndim == 1 else table.take(index)
