"""From the bitboards of targets to move codes."""

import torch
from torch import Tensor

from llmenv.games.chess.pieces import KIND
from llmenv.games.chess.tables import Tables

_GROUPS = 1 + 4 * 64


def running_counts(targets: Tensor) -> Tensor:
    """[B, 152] How many moves lie in each byte of `targets` [B, 19] and the bytes before it."""
    x = targets - ((targets >> 1) & 0x5555555555555555)
    x = (x & 0x3333333333333333) + ((x >> 2) & 0x3333333333333333)
    x = (x + (x >> 4)) & 0x0F0F0F0F0F0F0F0F
    return x.view(torch.uint8).cumsum(1, dtype=torch.int16)


class Lister:
    """Picks legal moves by their rank in each row's list."""

    def __init__(self, squares: Tensor, occupied: Tensor, targets: Tensor, counts: Tensor, t: Tables) -> None:
        self.squares, self.occupied, self.targets, self.counts = squares, occupied[:, None], targets, counts
        self.t = t

    def first(self, width: int) -> Tensor:
        """[B, width] Colourless codes of the first moves. `width` must cover every row's moves."""
        ranks = torch.arange(width, dtype=torch.int16, device=self.squares.device)
        move, origin = self._find(ranks.expand(self.squares.shape[0], -1).contiguous())
        group = self.t.group.take(move)
        origins = move.new_zeros(move.shape[0], _GROUPS).scatter_add_(1, group, 1 << origin).gather(1, group)
        return self._code(move, origin, origins)

    def nth(self, rank: Tensor) -> Tensor:
        """[B] The colourless code of one move a row, without listing the others."""
        move, origin = self._find(rank.to(torch.int16)[:, None])
        target = self.t.target.take(move)
        arrivals = self._origin(self.t.first_slots + target)  # [B, 16]
        alike = (self.squares.gather(1, arrivals) ^ self.squares.gather(1, origin)) & KIND == 0
        origins = (((self.targets[:, :16] >> target) & alike) << arrivals).sum(1, keepdim=True)
        return self._code(move, origin, origins).squeeze(1)

    def _find(self, rank: Tensor) -> tuple[Tensor, Tensor]:
        """The catalogue index and the origin of the moves at `rank` [B, M]. Past the last move, index 0."""
        t, counts = self.t, self.counts
        byte = torch.searchsorted(counts, rank, right=True).clamp(max=counts.shape[1] - 1)
        from_top = counts.gather(1, byte) - rank - 1
        bits = self.targets.view(torch.uint8).gather(1, byte).long()
        slot = 8 * byte + t.bit_from_top.take(8 * bits + (from_top & 7))
        origin = self._origin(slot)
        piece = self.squares.gather(1, origin).long()
        victim = self.squares.gather(1, t.slot_target.take(slot)).long()
        exists = from_top >= 0
        key = t.slot_key.take(slot) + t.piece_key.take(piece) + origin * (64 * 3) + t.takes.take(victim)
        return t.move_index.take(key * exists), origin

    def _origin(self, slot: Tensor) -> Tensor:
        """The nearest piece behind each slot's target: the highest bit if the move rises, else the lowest."""
        behind = self.occupied & self.t.slot_behind.take(slot)
        behind = behind & (-behind | self.t.slot_rises.take(slot))
        exponent = behind.float().view(torch.int32) >> 23
        return ((exponent - 127) & 63).long()

    def _code(self, move: Tensor, origin: Tensor, origins: Tensor) -> Tensor:
        """Add what SAN must tell, given the `origins` of all like pieces that can reach the same target."""
        t = self.t
        rivals = (origins ^ (1 << origin)) * (t.group.take(move) != 0)
        same_file = rivals & t.file.take(origin) != 0
        tell_file = torch.where(same_file, rivals & t.rank.take(origin), rivals) != 0
        return 8 * move + 4 * same_file + 2 * tell_file
