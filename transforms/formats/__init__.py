"""Formats: a game's styles, in the tokens of one tokenizer."""

from llmenv.games.errors import InputError
from llmenv.games.game import Game
from llmenv.games.games import Games
from llmenv.games.styles import Grid, Style, Transcript
from llmenv.transforms.formats.base import Format
from llmenv.transforms.formats.grid import GridFormat
from llmenv.transforms.formats.template import TemplateFormat
from llmenv.transforms.formats.transcript import TranscriptFormat
from llmenv.transforms.vocabulary import Tokenizer, vocabulary

__all__ = ["Format", "find_style", "make_format"]


def find_style(game: Game, style: str | Style | None) -> Style:
    """A game's style by name, or its default."""
    if style is None:
        return next(iter(game.formats.values()))
    if isinstance(style, Style):
        return style
    if style not in game.formats:
        raise InputError(f"unknown format {style!r}: {game.name} has {', '.join(game.formats)}")
    return game.formats[style]


def make_format(
    games: Games, tokenizer: Tokenizer, style: str | Style | None = None, *, max_tokens: int | None = None
) -> Format:
    """The format for a style or its name. `max_tokens` limits a move; by default any spelling fits."""
    style, words = find_style(games.game, style), vocabulary(tokenizer)
    if isinstance(style, Transcript):
        return TranscriptFormat(games, words, style, max_tokens)
    if isinstance(style, Grid):
        return GridFormat(games, words, style, max_tokens)
    return TemplateFormat(games, words, style, max_tokens)
