"""Games and devices by name."""

import re
from importlib import import_module

import torch

from llmenv.common.errors import InputError
from llmenv.games.game import Game

_GAMES = {"chess": "llmenv.games.chess.game:Chess", "connect4": "llmenv.games.connect4:Connect4"}


def find_game(game: str | Game, device: str | torch.device = "cpu") -> Game:
    """A built-in game by name, or any `Game`, for states on `device`."""
    if isinstance(game, str):
        if game not in _GAMES:
            raise InputError(f"unknown game {game!r}: choose from {', '.join(_GAMES)}")
        module, _, name = _GAMES[game].partition(":")
        game = getattr(import_module(module), name)()
    if not isinstance(game, Game):
        raise InputError(f"expected a game's name or a Game, not {game!r}")
    return game.to(find_device(device))


def find_device(device: str | torch.device) -> torch.device:
    """A device that exists on this machine, with its index. `auto` is CUDA, or else the CPU."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"(cpu|cuda|meta)(:(0|[1-9][0-9]?))?", str(device)):
        raise InputError(f"unknown device {str(device)!r}: use cpu, cuda, cuda:N or auto")
    device = torch.device(device)
    if device.type != "cuda":
        return torch.device(device.type)
    if (device.index or 0) >= (present := torch.cuda.device_count() if torch.cuda.is_available() else 0):
        raise InputError(f"the device {device} is not available: PyTorch finds {present} of that kind here")
    return torch.empty(0, device=device).device
