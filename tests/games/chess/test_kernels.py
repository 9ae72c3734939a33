"""The kernels against the tensor rules, which `test_rules.py` holds to python-chess."""

import shutil
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from llmenv import InputError, RunError
from llmenv.games import Games, noise
from llmenv.games.chess import Chess
from llmenv.games.chess.kernel_check import check_kernels
from llmenv.games.chess.launch import compile_for_cuda
from llmenv.games.chess.tables import tables
from llmenv.games.rows import Rows

CPU = torch.device("cpu")
FENS = [
    None,
    "r3k2r/p1ppqpb1/bn2pnp1/3PN3/1p2P3/2N2Q1p/PPPBBPPP/R3K2R w KQkq - 0 1",
    "8/2p5/3p4/KP5r/1R3p1k/8/4P1P1/8 w - - 0 1",  # Pins across an en passant capture.
    "n1n5/PPPk4/8/8/8/8/4Kppp/5N1N b - - 0 1",
    "R6R/3Q4/1Q4Q1/4Q3/2Q4Q/Q4Q2/pp1Q4/kBNN1KB1 w - - 0 1",
    "4k3/8/8/8/8/8/4P3/1B2K1n1 w - - 80 60",
    "k7/8/8/p1p1p1p1/P1P1P1P1/8/8/K7 w - - 0 1",  # Repetitions.
]
pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
on_cuda = pytest.param(
    "cuda", marks=[pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
)


def random_play(game, copies=24):
    """Every field, list and drawn move over 100 plies, in which one row in eight sits out."""
    state = game.parse(FENS * copies)
    keys = noise.row_seeds(0, len(state), game.device)
    frames = []
    for ply in range(100):
        key = noise.mix(keys, ply)
        move = game.nth(state, noise.below(key, state.count))
        lists = {"move": move, "legal": game.all_legal(state), "few": game.legal(state, 3)}
        state = game.play_rows(state, move, Rows((state.count > 0) & (key >> 40 & 7 != 0), compact=False))
        frames.append({name: value.cpu() for name, value in (vars(state) | lists).items()})
    return frames


@pytest.mark.parametrize("device", ["cpu", on_cuda])
@pytest.mark.parametrize("game", [Chess(), Chess().without_claims()], ids=["claims", "no claims"])
def test_the_kernels_equal_the_tensor_rules_in_every_field(game, device, monkeypatch):
    assert tables(torch.empty(0, device=device).device).launch
    found = random_play(game.to(device))
    monkeypatch.setattr(tables(CPU), "launch", None)
    torch.testing.assert_close(found, random_play(game), rtol=0, atol=0)
    endings = torch.cat([frame["ending"] for frame in found]).unique().tolist()
    assert endings in ([0, 1, 2, 3, 4, 5], [0, 1, 3])


def test_the_kernels_compile_for_cuda():
    pytest.importorskip("cuda.bindings")
    assert compile_for_cuda(9, 0).startswith(b"\x7fELF")


@pytest.mark.parametrize("code", [-8, 10**9])
def test_a_number_that_is_no_move_is_refused(code):
    with pytest.raises(InputError, match=f"{code} is not the code of a chess move"):
        Chess().play(Chess().parse([None]), torch.tensor([code]))


def test_tensors_of_the_wrong_shape_never_reach_a_kernel():
    game, state = Chess(), Chess().parse([None, None])
    with pytest.raises(InputError, match=r"2 boards on cpu need torch.int64 of shape \[2\]"):
        game.play(state, game.legal(state, 1)[:1, 0])
    with pytest.raises(InputError, match=r"shape \[2, 19\]"):
        game.legal(replace(state, targets=state.targets[:, :4]), 20)


def test_a_subclass_keeps_its_own_play():
    class Clockless(Chess):
        def play(self, state, move):
            return replace(super().play(state, move), clock=state.clock + 7)

    games = Games(Clockless(), 2)
    games.play(games.random_moves(games.live), torch.tensor([True, False]))
    assert games.state.clock.tolist() == [7, 0]


@pytest.mark.parametrize(("kernel", "argument", "field"), [("play", 16, "clock"), ("list", 7, "legal"), ("", 0, "")])
def test_the_check_refuses_kernels_that_get_one_row_wrong(kernel, argument, field, monkeypatch):
    launch = tables(CPU).launch

    def faulty(name, rows, arguments):
        refused = launch(name, rows, arguments)
        if name == kernel:
            arguments[argument][64:65] += 8  # The first row of a GPU's second block.
        return refused

    monkeypatch.setattr(tables(CPU), "launch", faulty)
    check_kernels.cache_clear()
    with pytest.raises(RunError, match=f"wrong '{field}' on cpu") if kernel else nullcontext():
        check_kernels(CPU)
