"""Players by name."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from llmenv.catalog import find_device
from llmenv.common.credentials import gets_openai_key
from llmenv.common.errors import InputError
from llmenv.common.options import parse_options, refuse_secrets, split_options
from llmenv.common.options import without_secrets as without_secrets
from llmenv.games.game import Game
from llmenv.games.player import BasePlayer, Player, as_player
from llmenv.games.styles import Style
from llmenv.policies.players import GreedyPlayer, RandomPlayer
from llmenv.policies.search import SearchOptions, SearchPlayer
from llmenv.prompting.options import restyle
from llmenv.prompting.renderer import Renderer, find_style

PlayerLike = str | os.PathLike[str] | Player

_SIMPLE: dict[str, type[Player]] = {"random": RandomPlayer, "greedy": GreedyPlayer}
_ENGINE = "uci:"
_ENDPOINT = ("http://", "https://")
_LIKE_URL = re.compile(r"\w\w:|//\w+\.|,\s*(?:model|key_env)=")
_SEARCH = re.compile(r"search(,.*)?")


def find_player(
    player: PlayerLike,
    game: Game,
    *,
    format: str | Style | None = None,
    temperature: float = 1.0,
    legal_only: bool = False,
    attempts: int = 5,
    device: str | torch.device | None = None,
    template: str | None = None,
    answer: str | None = None,
    reasoning: int | None = None,
    list_moves: bool = False,
    system: str | None = None,
    turns: int | None = None,
    follow_up: str | None = None,
    feedback: bool | str | None = None,
    chat_options: Mapping[str, Any] | None = None,
) -> Player:
    """The player that a name stands for. A `Player` is returned as it is.

    The names are `random`, `greedy`, `search`, `uci:COMMAND`, an endpoint's URL, and a Hugging Face name, model folder
    or run folder. Engines and endpoints have `close()`. The options concern language models only.

    Args:
        format: The default is the one on the model's card, else `chat` where there is a chat template or a
            chat endpoint, else the game's first.
        attempts: Illegal answers in a row before the model resigns.
        device: Where a local model runs. The default is the game's.
        template, answer, reasoning: Replace the `text`, `answer` and `reasoning` of the format's `Template`.
        list_moves: Add the legal moves to the prompt.
        system, turns, follow_up, feedback, chat_options: As in `Template`. `feedback=True` takes the usual text.
    """
    if not isinstance(player, str | os.PathLike):
        if not callable(player) or isinstance(player, torch.nn.Module):
            raise InputError(f"expected a player or its name, not {type(player).__name__}: wrap a model in ModelPlayer")
        return player
    if not 0 <= temperature < math.inf:
        raise InputError(f"the temperature must be 0 or more, not {temperature}")
    if attempts < 1:
        raise InputError(f"attempts must be at least 1, not {attempts}")
    given = None if format is None else find_style(game, format)
    name = _checked(player)
    refuse_secrets(chat_options or {})

    def style(saved: str | Style | None, chat: bool) -> Style:
        default = saved or ("chat" if chat and "chat" in game.formats else None)
        return restyle(
            game,
            given or find_style(game, default),
            template=template,
            answer=answer,
            reasoning=reasoning,
            list_moves=list_moves,
            system=system,
            turns=turns,
            follow_up=follow_up,
            feedback=feedback,
            chat_options=chat_options,
        )

    if isinstance(name, str) and name in _SIMPLE:
        return _SIMPLE[name]()
    if isinstance(name, str) and name.startswith(_ENGINE):
        return game.open_engine(name)
    if isinstance(name, str) and _SEARCH.fullmatch(name):
        return SearchPlayer(**parse_options(name, SearchOptions)[1].model_dump())
    if isinstance(name, str) and name.startswith(_ENDPOINT):
        from llmenv.policies.endpoint import Endpoint
        from llmenv.policies.remote import EndpointPlayer

        if legal_only:
            raise InputError("an endpoint cannot be held to legal moves: that needs a local model")
        endpoint = Endpoint(name)
        chosen = style(None, endpoint.api != "completions")
        return EndpointPlayer(endpoint, Renderer(game, chosen), temperature=temperature, attempts=attempts)

    from llmenv.policies.lm.loading import load_model
    from llmenv.policies.lm.model import has_bf16
    from llmenv.policies.lm.player import ModelPlayer

    device = game.device if device is None else find_device(device)
    lm, tokenizer, card, value_head = load_model(name, device, torch.bfloat16 if has_bf16(device) else torch.float32)
    chosen = style(card.format if card.game in (None, game.name) else None, bool(tokenizer.chat_template))
    found = ModelPlayer(lm, tokenizer, game, chosen, temperature=temperature, legal_only=legal_only, attempts=attempts)
    if value_head is not None:
        found.model.value_head.load_state_dict(value_head)
    return found


@contextmanager
def open_player(player: PlayerLike, game: Game, **options: Any) -> Iterator[BasePlayer]:
    """As `find_player`, but it is closed afterwards if it was opened here, and must be made for this game."""
    found = as_player(find_player(player, game, **options))
    with closing(found) if isinstance(player, str | os.PathLike) else nullcontext():
        if found.game is not None and found.game.name != game.name:
            raise InputError(f"{found.name} was made for {found.game.name}, not {game.name}")
        yield found


def game_of(player: PlayerLike) -> str | None:
    """The name of the game that a saved model was trained on, or that a player was built for."""
    if not isinstance(player, str | os.PathLike):
        return getattr(getattr(player, "game", None), "name", None)
    if isinstance(player, str) and (
        player in _SIMPLE or _SEARCH.fullmatch(player) or player.startswith((_ENGINE, *_ENDPOINT))
    ):
        return None
    from llmenv.policies.lm.loading import read_card

    return read_card(_checked(player)).game


def needs_consent(player: object) -> bool:
    """Whether opening this player's text would start a command, or send a key from the environment to a URL."""
    if not isinstance(player, str) or not player.startswith((_ENGINE, *_ENDPOINT)):
        return False
    url, options = split_options(player)
    return player.startswith(_ENGINE) or bool(options.get("key_env")) or gets_openai_key(url)


def _checked(player: str | os.PathLike[str]) -> str | Path:
    """The name, if an error may show it."""
    text = os.fspath(player)
    if not os.path.exists(text):  # noqa: PTH110 (`Path.exists` raises for a long name.)
        refuse_secrets(text)
        if _LIKE_URL.search(text) and not (isinstance(player, str) and text.startswith((_ENGINE, *_ENDPOINT))):
            raise InputError("an endpoint's URL starts with http:// or https://, and an engine's command with uci:")
    return player if isinstance(player, str) else Path(player)
