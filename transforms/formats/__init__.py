"""Renderers: each of a game's styles as text, and as the tokens of one tokenizer."""

from collections.abc import Sequence

from llmenv.common.errors import InputError
from llmenv.games.game import Game
from llmenv.games.games import Games
from llmenv.games.styles import Grid, Listing, Style, Template, Transcript
from llmenv.transforms.formats.base import Format, Renderer
from llmenv.transforms.formats.grid import GridRenderer, ListingRenderer
from llmenv.transforms.formats.template import TemplateRenderer
from llmenv.transforms.formats.transcript import TranscriptRenderer
from llmenv.transforms.vocabulary import Tokenizer, vocabulary

__all__ = ["Format", "Renderer", "find_renderer", "find_style", "make_format"]

_RENDERERS: dict[type, type[Renderer]] = {
    Transcript: TranscriptRenderer,
    Listing: ListingRenderer,
    Grid: GridRenderer,
    Template: TemplateRenderer,
}


def find_style(game: Game, style: str | Style | None) -> Style:
    """A game's style by name, or its default."""
    if style is None:
        return next(iter(game.formats.values()))
    if isinstance(style, Style):
        return style
    if style not in game.formats:
        raise InputError(f"unknown format {style!r}: {game.name} has {', '.join(game.formats)}")
    return game.formats[style]


def find_renderer(game: Game, style: str | Style | None) -> Renderer:
    style = find_style(game, style)
    return next(renderer for kind, renderer in _RENDERERS.items() if isinstance(style, kind))(game, style)


def make_format(
    games: Games,
    tokenizer: Tokenizer,
    style: str | Style | None = None,
    *,
    max_tokens: int | None = None,
    stop_tokens: Sequence[int] | None = None,
) -> Format:
    """The format for a style or its name. `max_tokens` limits a move; by default any spelling fits."""
    return find_renderer(games.game, style).tokenize(games, vocabulary(tokenizer, stop_tokens), max_tokens)
