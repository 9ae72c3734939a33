"""Games and devices by name."""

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
    """A device that exists on this machine, with its index. `auto` is CUDA, or else MPS, or else the CPU."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(device)
    except RuntimeError:
        raise InputError(f"unknown device {device!r}: use cpu, cuda, cuda:N, mps or auto") from None
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    present = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    if (device.index or 0) >= present:
        raise InputError(f"the device {device} is not available: PyTorch finds {present} of that kind here")
    return torch.empty(0, device=device).device
