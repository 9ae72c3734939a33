"""The functions of `kernels.c`, as operators that `torch.compile` and CUDA graphs can hold."""

from collections.abc import Sequence

import torch
from torch import Tensor

from llmenv.common.errors import InputError
from llmenv.games.chess.tables import tables

_NUMBER = (torch.int64, ())
_FIELDS = (*[_NUMBER] * 4, (torch.uint8, (64,)), _NUMBER, *[(torch.int64, (50,))] * 2, _NUMBER)
_FIELDS += ((torch.int64, (19,)),) * 2
"""The type and the shape of a row in each field of `Boards`."""
_LISTED = tuple(_FIELDS[field] for field in (0, 1, 4, 8, 9))

Layout = tuple[torch.dtype, tuple[int, ...]]


def play(boards: list[Tensor], move: Tensor, mask: Tensor, claims: bool) -> list[Tensor]:
    """The fields of `Boards` after `move` [B] where `mask` [B] is true."""
    return (_play_operator if torch.compiler.is_compiling() else _play)(boards, move, mask, claims)


def list_moves(boards: list[Tensor], first: Tensor, width: int) -> Tensor:
    """[B, width] The moves from rank `first` [B] on, from `ply`, `count`, `squares`, `occupied` and `targets`."""
    return (_list_operator if torch.compiler.is_compiling() else _list)(boards, first, width)


def _play(boards: list[Tensor], move: Tensor, mask: Tensor, claims: bool) -> list[Tensor]:
    *old, move, mask = _checked([*boards, move, mask], (*_FIELDS, _NUMBER, (torch.bool, ())))
    t = tables(move.device)
    moves = t.keep.shape[0]
    new = list(map(torch.empty_like, old))
    assert t.launch is not None
    lookups = (moves, t.keep, t.put, t.reversible, t.hash_salt)
    if t.launch("play", move.shape[0], [*old, *new, move, mask, claims, *lookups]):
        unknown = mask & ((move < 0) | (move >> 3 >= moves))
        raise InputError(f"{int(move[unknown][0])} is not the code of a chess move")
    return new


def _list(boards: list[Tensor], first: Tensor, width: int) -> Tensor:
    inputs = _checked([*boards, first], (*_LISTED, _NUMBER))
    t = tables(first.device)
    codes = _empty_list(boards, first, width)
    lookups = (t.slot_target, t.slot_behind, t.slot_rises, t.slot_key, t.piece_key, t.takes, t.move_index)
    assert t.launch is not None
    t.launch("list", first.shape[0], [*inputs, width, codes, *lookups])
    return codes


def _empty_boards(boards: list[Tensor], *_: object) -> list[Tensor]:
    return [torch.empty_like(field.contiguous()) for field in boards]


def _empty_list(boards: list[Tensor], first: Tensor, width: int) -> Tensor:
    return first.new_zeros((first.shape[0], width))


def _checked(tensors: Sequence[Tensor], layouts: Sequence[Layout]) -> list[Tensor]:
    """The tensors made contiguous, after a check of their types and shapes, since a kernel sees only addresses."""
    rows, device = tensors[0].shape[0], tensors[0].device
    for tensor, (dtype, shape) in zip(tensors, layouts, strict=True):
        if tensor.dtype is not dtype or tensor.shape != (rows, *shape) or tensor.device != device:
            raise InputError(
                f"{rows} boards on {device} need {dtype} of shape {[rows, *shape]} there, "
                f"not {tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}"
            )
    return [tensor.contiguous() for tensor in tensors]


# A call through the dispatcher costs more than a small batch's work, so only the compiler makes one.
_play_operator = torch.library.custom_op("llmenv::chess_play", _play, mutates_args=())
_play_operator.register_fake(_empty_boards)
_list_operator = torch.library.custom_op("llmenv::chess_list", _list, mutates_args=())
_list_operator.register_fake(_empty_list)
