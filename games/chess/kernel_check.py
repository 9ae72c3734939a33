"""A comparison of the kernels with the tensor rules, for devices on which they are compiled at run time."""

from functools import cache

import torch
from torch import Tensor

from llmenv.common.errors import RunError
from llmenv.games import noise
from llmenv.games.chess import boards
from llmenv.games.chess.tables import tables

_FENS = [
    "r3k2r/p1ppqpb1/bn2pnp1/3PN3/1p2P3/2N2Q1p/PPPBBPPP/R3K2R w KQkq - 0 1",  # Castling.
    "8/2p5/3p4/KP5r/1R3p1k/8/4P1P1/8 w - - 0 1",  # Pins across an en passant capture.
    "n1n5/PPPk4/8/8/8/8/4Kppp/5N1N b - - 0 1",  # Promotions.
    "R6R/3Q4/1Q4Q1/4Q3/2Q4Q/Q4Q2/pp1Q4/kBNN1KB1 w - - 0 1",  # The most moves, mates and stalemates.
    "4k3/8/8/8/8/8/4P3/1B2K1n1 w - - 90 60",  # Fifty moves.
    "k7/8/8/p1p1p1p1/P1P1P1P1/8/8/K7 w - - 0 1",  # Repetitions.
] * 12
_PLIES = 16


@cache
def check_kernels(device: torch.device) -> None:
    """Raise `RunError` if the kernels and the tensor rules differ in some random games. A pass is remembered."""
    t = tables(device)
    launch, state = t.launch, boards.Boards.from_fens(_FENS, device)
    keys = noise.row_seeds(0, len(state), device)
    for ply in range(_PLIES):
        index = noise.below(noise.mix(keys, ply), state.count)
        found = _play(state, index)
        try:
            t.launch = None
            expected = _play(state, index)
        finally:
            t.launch = launch
        for name, value in expected.items():
            if not torch.equal(found[name], value):
                raise RunError(f"the chess kernels give a wrong {name!r} on {device}: use the CPU, and report this")
        state = boards.Boards(*(expected[name] for name in boards.Boards.__match_args__))
        rows = state.count.nonzero()[:, 0]
        state, keys = state.take(rows), keys[rows]


def _play(state: boards.Boards, index: Tensor) -> dict[str, Tensor]:
    move = boards.nth(state, index)
    return {"legal": boards.legal(state, boards.MAX_LEGAL), "move": move} | vars(boards.play(state, move))
