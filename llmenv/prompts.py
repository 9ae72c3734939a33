"""Changing a format's prompt and answer markers from plain options."""

from dataclasses import replace

from llmenv.common.errors import InputError
from llmenv.games.game import Game
from llmenv.games.styles import Style, Template


def restyle(
    game: Game, style: Style, text: str | None, answer: str | None, reasoning: int | None, list_moves: bool
) -> Style:
    """`style` with each option that is given. Only a `Template` has markers, reasoning or listed moves."""
    if text is not None:
        style = _own_template(text, style)
    if answer is None and reasoning is None and not list_moves:
        return style
    if not isinstance(style, Template):
        names = " or ".join(name for name, each in game.formats.items() if isinstance(each, Template))
        raise InputError(f"answer markers, reasoning and listed moves need a template, or the format {names}")
    if list_moves and "{legal_moves}" not in style.text:
        head, newline, cue = style.text.rpartition("\n")
        style = replace(style, text=f"{head}{newline}Legal moves: {{legal_moves}}\n{cue}")
    if answer is not None:
        style = _with_answer(style, answer)
    return style if reasoning is None else replace(style, reasoning=reasoning)


def _own_template(text: str, base: Style) -> Template:
    """A prompt that is sent the way `base` is, and answered with a bare move."""
    if not any(f"{{{field}}}" in text for field in ("position", "board", "history", "legal_moves")):
        raise InputError("the template must show the game, with {position}, {board}, {history} or {legal_moves}")
    chat, notation = (base.chat, base.notation) if isinstance(base, Template) else (False, None)
    # A space belongs to the move's first token, unless the move starts a line.
    return Template(text.rstrip(" "), "{move}" if chat or text.endswith("\n") else " {move}", notation, chat)


def _with_answer(old: Template, answer: str) -> Template:
    new = replace(old, answer=answer)
    # A built-in prompt that names the old markers must name the new ones.
    example = answer.replace("{move}", "MOVE").strip()
    text = old.text.replace(f"between {old.opener} and {old.closer}", f'in the form "{example}"')
    glued = new.opener and not (new.chat or text[-1:].isspace() or new.opener[0].isspace())
    return replace(new, text=f"{text}\n" if glued else text)
