"""The constant tensors of the rules, built once for each device."""

from collections.abc import Iterable

import numpy as np
import torch
from chess import C1, D1, E1, F1, G1, H1
from torch import Tensor

from llmenv.games.chess import pieces
from llmenv.games.chess.launch import load_kernels
from llmenv.games.chess.moves import CAPTURE, CASTLING_ROOKS, EN_PASSANT, QUIET, Move, catalogue
from llmenv.games.chess.pieces import EAST, FLAG, JUMPS, KIND, KING, LINES, MINE, OCCUPIED, PAWN, ROOK, WEST
from llmenv.games.noise import mix, signed

SYMBOLS = tuple(".PNBRQKCpnbrqkc*")
_KINDS = tuple(pieces.LETTERS)
_PER_ORIGIN = 64 * 3  # Targets, times what stands there.
_PER_KIND = 64 * _PER_ORIGIN


def _bits(squares: Iterable[int]) -> int:
    return signed(sum(1 << square for square in squares))


def _back(square: int, direction: tuple[int, int], reach: int) -> list[int]:
    return pieces.ray(square, (-direction[0], -direction[1]), reach)


class Tables:
    """Lookup tables. Shapes that end in 1 broadcast over the batch, which the move generator keeps last."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.launch = load_kernels(device)
        self._build_directions()
        self._build_slots()
        self._build_squares()
        self._build_moves()

    def _tensor(self, values: object, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.tensor(values, dtype=dtype).to(self._device)

    def _column(self, values: Iterable[int]) -> Tensor:
        return self._tensor([[value] for value in values])

    def _build_directions(self) -> None:
        """By direction: eight lines, then eight jumps."""
        offsets = [files + 8 * ranks for files, ranks in LINES + JUMPS]
        self.left = self._column(max(offset, 0) for offset in offsets)
        self.right = self._column(max(-offset, 0) for offset in offsets)
        self.landing = self._column(_bits(s for s in range(64) if _back(s, d, 1)) for d in LINES + JUMPS)
        self.line_landing = self.landing[:8]
        self.strides = [(self.left[:8] * n, self.right[:8] * n) for n in (1, 2, 4)]
        self.opposite = self._tensor([direction ^ 4 for direction in range(16)])
        self.slider_bit = self._tensor([3 if 0 in line else 2 for line in LINES])
        self.leaper_bit = self._tensor([4] * 8 + [1] * 8)
        down = (pieces.SOUTH_WEST, pieces.SOUTH_EAST)
        self.their_pawn_attacks = self._column(-(direction in down) for direction in range(16))
        self.first_layer = self._column([-1, 0, 0, 0])[:, None]
        self.capturer_offset = self._column([9, 7])
        self.promotion_offset = self._column([0, 8, 16])

        def by_wing(east: Iterable[int], west: Iterable[int]) -> Tensor:
            return self._column(_bits({EAST: east, WEST: west}.get(line, ())) for line in range(8))

        self.castling_rook = by_wing([H1], [0])
        self.castling_empty = by_wing([F1, G1], [1, C1, D1])
        self.castling_safe = by_wing([E1, F1, G1], [E1, D1, C1])
        self.castling_target = by_wing([G1], [C1])

    def _build_slots(self) -> None:
        """By slot: one bit of `Boards.targets`, which stands for a direction and a target."""
        slots = [(direction, target, 0) for direction in range(16) for target in range(64)]
        for piece in range(len(pieces.UNDERPROMOTIONS)):
            slots += [(bit // 8, 56 + bit % 8, len(_KINDS) + piece) for bit in range(64)]
        behind = [_back(target, (LINES + JUMPS)[d], 7 if d < 8 else 1) for d, target, _ in slots]
        self.slot_target = self._tensor([target for _, target, _ in slots])
        self.slot_behind = self._tensor([_bits(squares) for squares in behind])
        self.slot_rises = self._tensor([-(direction & 4 == 0) for direction, _, _ in slots])
        self.slot_key = self._tensor([kind * _PER_KIND + 3 * target for _, target, kind in slots])
        self.first_slots = self._tensor([64 * direction for direction in range(16)])
        ones = [[bit for bit in reversed(range(8)) if byte >> bit & 1] for byte in range(256)]
        self.bit_from_top = self._tensor([bits + [0] * (8 - len(bits)) for bits in ones])

    def _build_squares(self) -> None:
        """By the byte on a square, or by square."""
        every = range(256)
        kinds = [_KINDS.index(byte & KIND) if byte & KIND in _KINDS else 0 for byte in every]
        self.piece_key = self._tensor([kind * _PER_KIND for kind in kinds])
        self.takes = self._tensor([CAPTURE if b & OCCUPIED else EN_PASSANT if b else QUIET for b in every])
        values = [pieces.VALUES.get(byte & KIND, 0) * (1 if byte & MINE else -1) for byte in every]
        self.value = self._tensor(values, torch.float32)
        self.symbol = self._tensor([SYMBOLS.index(pieces.symbol(byte)) for byte in every])
        self.file = self._tensor([_bits(range(square % 8, 64, 8)) for square in range(64)])
        self.rank = self._tensor([signed(0xFF << (square & 56)) for square in range(64)])
        self.sixth_rank_flags = self._tensor([signed(0x8080808080808080) * (rank == 5) for rank in range(8)])
        self.hash_salt = self._tensor(mix(torch.arange(8), 0).tolist())

    def _build_moves(self) -> None:
        """By index in the catalogue."""
        moves = catalogue()
        # An empty slot may add any piece's key to an underpromotion's, so the index has room for both.
        index = np.zeros((2 * len(_KINDS) + len(pieces.UNDERPROMOTIONS), 64, 64, 3), np.int64)
        keep, put = np.full((len(moves), 64), 0xFF, np.uint8), np.zeros((len(moves), 64), np.uint8)
        keep[:, 40:48] = 0xFF ^ FLAG  # The right to take en passant lasts one move.
        for number, move in enumerate(moves[1:], start=1):
            kind = _KINDS.index(move.piece)
            if move.promotion in pieces.UNDERPROMOTIONS:
                kind = len(_KINDS) + pieces.UNDERPROMOTIONS.index(move.promotion)
            index[kind, move.origin, move.target, move.takes] = number
            if move.piece != PAWN and move.takes == QUIET:
                index[kind, move.origin, move.target, EN_PASSANT] = number
            if move.piece == KING:
                keep[number, :8] = 0xFF ^ FLAG
            for square, byte in _changes(move).items():
                keep[number, square], put[number, square] = 0, byte
        self.move_index = self._tensor(index.ravel(), torch.int32)
        self.keep, self.put = self._tensor(keep.view(np.int64)), self._tensor(put.view(np.int64))
        self.reversible = self._tensor([move.piece != PAWN and not move.takes for move in moves])
        self.origin = self._tensor([move.origin for move in moves])
        self.target = self._tensor([move.target for move in moves])
        # Moves that SAN must tell apart share a group. Pawns and kings, which never need it, get group 0.
        groups = [0 if m.piece in (0, PAWN, KING) else 64 * _KINDS.index(m.piece) - 63 + m.target for m in moves]
        self.group, self.may_have_rivals = self._tensor(groups), self._tensor([-(group != 0) for group in groups])
        bonus = [pieces.VALUES.get(move.promotion, 1) - 1 + (move.takes == EN_PASSANT) for move in moves]
        self.bonus = self._tensor(bonus, torch.float32)


def _changes(move: Move) -> dict[int, int]:
    """The new byte of each square that a move touches."""
    changes = {move.origin: 0, move.target: (move.promotion or move.piece) | OCCUPIED | MINE}
    if move.castles:
        changes |= {CASTLING_ROOKS[move.target]: 0, (E1 + move.target) // 2: ROOK | OCCUPIED | MINE}
    elif move.takes == EN_PASSANT:
        changes[move.target - 8] = 0
    elif move.piece == PAWN and move.target - move.origin == 16:
        changes[move.origin + 8] = FLAG
    return changes


# A plain dict, because torch.compile traces through functools.cache.
_BUILT: dict[torch.device, Tables] = {}


def tables(device: torch.device) -> Tables:
    if device not in _BUILT:
        _BUILT[device] = Tables(device)
        # Until a block this large has been freed, glibc hands each big temporary back to the system, and
        # the page faults of getting it again cost more than the arithmetic.
        torch.empty(30 << 20, dtype=torch.uint8)
    return _BUILT[device]
