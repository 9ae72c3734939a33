"""Legal moves for a batch of boards, without a branch or a loop over games.

Moves are found a direction at a time, for all pieces at once. In one direction a target has only one
possible origin, the nearest piece behind it, so 16 bitboards of targets hold every move. Directions
are stacked in one dimension to keep the number of tensor operations small. Bitboards are int64, whose
right shift copies the sign: every shift is followed by a mask that clears those bits.
"""

from typing import NamedTuple

import torch
from chess import BB_DARK_SQUARES, BB_LIGHT_SQUARES, BB_RANK_3
from torch import Tensor

from llmenv.games.chess.tables import Tables
from llmenv.games.noise import signed

_TRANSPOSE = ((7, 0x00AA00AA00AA00AA), (14, 0x0000CCCC0000CCCC), (28, 0x00000000F0F0F0F0))
_LIGHT, _DARK = signed(BB_LIGHT_SQUARES), signed(BB_DARK_SQUARES)


class Survey(NamedTuple):
    targets: Tensor  # [B, 19] 16 directions, then the three underpromotions, with a byte a direction.
    occupied: Tensor  # [B]
    check: Tensor  # [B] bool
    en_passant: Tensor  # [B] bool: such a capture is legal.
    insufficient: Tensor  # [B] bool: neither side can mate.


def survey(ranks: Tensor, t: Tables) -> Survey:
    """Everything that follows from the placement alone. `ranks` [B, 8] holds eight squares in each int64."""
    boards = bitboards(ranks)
    pawns, knights, diagonal, straight, kings, occupied, us, flags = boards
    them, empty, king, our_pawns = occupied ^ us, ~occupied, kings & us, pawns & us
    sliders = boards.index_select(0, t.slider_bit)  # [8, B]
    leapers = boards.index_select(0, t.leaper_bit)  # [16, B]
    their_sliders = sliders & them
    their_leapers = (leapers | (pawns & t.their_pawn_attacks)) & them

    # Taking en passant changes three squares, so the king's lines are traced again for each capturer.
    passant = flags & empty
    victim = passant >> 8
    capturers = (passant >> t.capturer_offset) & our_pawns  # [2, B]
    emptied = (empty | capturers | victim) & ~passant
    open_squares = _propagators(torch.cat([empty[None], empty[None], emptied])[:, None], t)
    rays = _slide(their_sliders & t.first_layer | king & ~t.first_layer, open_squares, t)  # [4, 8, B]
    their_rays, king_rays = rays[0], rays[1]
    their_leaps, king_leaps = _step(their_leapers, t), _step(king, t)

    seen = rays[1:] & their_sliders  # [3, 8, B] Sliders in sight of the king: now, and after each capture.
    slider_checks = seen[0] != 0
    leaper_checks = king_leaps & their_leapers.index_select(0, t.opposite)
    leaper_checkers = leaper_checks.sum(0)
    checks = slider_checks.sum(0) + (leaper_checks != 0).sum(0)
    remedies = (king_rays * slider_checks).sum(0) | leaper_checkers
    allowed = torch.where(checks == 0, -1, remedies * (checks == 1)) & ~us

    attacked = their_rays | their_leaps[:8] | their_leaps[8:] | _advance(their_rays & king, t)
    for half in (4, 2, 1):
        attacked = attacked[:half] | attacked[half:]

    pins = king_rays & their_rays.index_select(0, t.opposite[:8])
    pins = pins | pins.index_select(0, t.opposite[:8])  # [8, B] A pinned piece may move both ways along its line.
    pinned = pins[:4].sum(0)
    free = us & ~(pinned ^ pins)

    slides = _slide(sliders & free, [each[0] for each in open_squares], t)
    jumps = _step(knights & us & ~pinned, t)[8:]
    pawn_steps = ((pawns & free[:3]) << t.left[:3]) & t.landing[:3]
    pushes = pawn_steps[:1] & empty
    pushes = pushes | ((pushes & BB_RANK_3) << 8) & empty
    safe = (seen[1:].sum(1) | (leaper_checkers & ~victim)) == 0
    passing = ((capturers << t.capturer_offset) & t.landing[1:3]) * safe
    pawn_moves = torch.cat([pushes & allowed, pawn_steps[1:] & them & allowed | passing])

    hindered = (occupied & t.castling_empty) | (attacked & t.castling_safe) | (~flags & t.castling_rook)
    king_moves = king_leaps[:8] & ~(attacked | us) | t.castling_target * (hindered == 0)

    lines = slides & allowed | king_moves
    promotions = (((pawn_moves >> 56) & 0xFF) << t.promotion_offset).sum(0)[None]
    targets = torch.cat([lines[:3] | pawn_moves, lines[3:], jumps & allowed, *[promotions] * 3])

    # One minor piece cannot mate, and neither can any number of bishops on squares of one colour.
    minors = knights | diagonal
    one_colour = ((knights | diagonal & _LIGHT) == 0) | ((knights | diagonal & _DARK) == 0)
    insufficient = ((pawns | straight) == 0) & (((minors & (minors - 1)) == 0) | one_colour)
    return Survey(targets.T.contiguous(), occupied, checks != 0, (passing[0] | passing[1]) != 0, insufficient)


def bitboards(ranks: Tensor) -> Tensor:
    """[8, B] A bitboard for each bit of a square's byte: the bits of each rank are transposed, then the bytes."""
    for distance, mask in _TRANSPOSE:
        swapped = ((ranks >> distance) ^ ranks) & mask
        ranks = (swapped << distance) ^ swapped ^ ranks
    return ranks.view(torch.uint8).reshape(-1, 8).T.contiguous().view(8, len(ranks), 8).view(torch.int64)[..., 0]


def count_bits(words: Tensor) -> Tensor:
    return running_counts(words) >> 56


def running_counts(words: Tensor) -> Tensor:
    """In each byte of each int64, the number of bits set in that byte and the ones below it."""
    x = words - ((words >> 1) & 0x5555555555555555)
    x = ((x >> 2) & 0x3333333333333333) + (x & 0x3333333333333333)
    return (((x >> 4) + x) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101


def _shift(pieces: Tensor, left: Tensor, right: Tensor, mask: Tensor) -> Tensor:
    """In each direction one of the two distances is 0."""
    moved = pieces << left
    moved >>= right
    moved &= mask
    return moved


def _step(pieces: Tensor, t: Tables) -> Tensor:
    """[16, B] One step along each line, and each jump."""
    return _shift(pieces, t.left, t.right, t.landing)


def _advance(pieces: Tensor, t: Tables) -> Tensor:
    """[..., 8, B] One step along each line."""
    return _shift(pieces, *t.strides[0], t.line_landing)


def _propagators(empty: Tensor, t: Tables) -> list[Tensor]:
    """The squares that a slider can reach over runs of 1, 2 and 4 empty squares."""
    runs = [empty & t.line_landing]
    for left, right in t.strides[:2]:
        runs.append(_shift(runs[-1], left, right, runs[-1]))
    return runs


def _slide(pieces: Tensor, propagators: list[Tensor], t: Tables) -> Tensor:
    """[..., 8, B] The squares attacked along each line, the first blocker included (a Kogge-Stone fill)."""
    for run, (left, right) in zip(propagators, t.strides, strict=True):
        pieces = _shift(pieces, left, right, run) | pieces
    return _advance(pieces, t)
