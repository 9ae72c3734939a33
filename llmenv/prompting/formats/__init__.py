"""Formats as tokens: each of a game's styles for one tokenizer and one batch of games."""

from collections.abc import Sequence

from llmenv.games.games import Games
from llmenv.games.styles import Grid, Style, Template
from llmenv.prompting.formats.base import Format
from llmenv.prompting.formats.grid import GridFormat
from llmenv.prompting.formats.template import TemplateFormat
from llmenv.prompting.formats.transcript import TranscriptFormat
from llmenv.prompting.reader import Reader
from llmenv.prompting.renderer import Renderer
from llmenv.prompting.vocabulary import Tokenizer, vocabulary

__all__ = ["Format", "make_format"]


def make_format(
    games: Games,
    tokenizer: Tokenizer,
    style: str | Style | None = None,
    *,
    max_tokens: int | None = None,
    stop_tokens: Sequence[int] | None = None,
) -> Format:
    """The format for a style or its name. `max_tokens` limits a move; by default any spelling fits."""
    reader = Reader(games, Renderer(games.game, style), vocabulary(tokenizer, stop_tokens), max_tokens)
    if isinstance(reader.renderer.style, Template):
        return TemplateFormat(reader)
    return GridFormat(reader) if isinstance(reader.renderer.style, Grid) else TranscriptFormat(reader)
