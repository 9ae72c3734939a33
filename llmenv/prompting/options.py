"""Changing a format's prompt and answer markers from plain options."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llmenv.common.errors import InputError
from llmenv.games.fields import check_fields, escape
from llmenv.games.game import Game
from llmenv.games.styles import FEEDBACK, Style, Template
from llmenv.prompting.renderer import find_style

PROMPT_OPTIONS = (
    *("format", "template", "answer", "reasoning", "list_moves"),
    *("system", "turns", "follow_up", "feedback", "chat_options"),
)


def take_style(game: Game, options: dict[str, Any], default: str | Style | None) -> Style:
    """The style that the prompt's options describe. They are taken out of `options`."""
    given = {name: options.pop(name) for name in PROMPT_OPTIONS if name in options}
    return restyle(game, find_style(game, given.pop("format", None) or default), **given)


def restyle(
    game: Game,
    style: Style,
    *,
    template: str | None = None,
    answer: str | None = None,
    reasoning: int | None = None,
    list_moves: bool = False,
    system: str | None = None,
    turns: int | None = None,
    follow_up: str | None = None,
    feedback: bool | str | None = None,
    chat_options: Mapping[str, Any] | None = None,
) -> Style:
    """`style` with each option that is given. All but `template` need a style that is a `Template`."""
    if template is not None:
        style = _own_template(game, template, style)
    if isinstance(feedback, bool):
        feedback = FEEDBACK if feedback else ""
    options: dict[str, Any] = {
        "reasoning": reasoning,
        "system": system,
        "turns": turns,
        "follow_up": follow_up,
        "feedback": feedback,
        "chat_options": chat_options,
    }
    changes = {name: value for name, value in options.items() if value is not None}
    if answer is None and not list_moves and not changes:
        return style
    if not isinstance(style, Template):
        names = " or ".join(name for name, each in game.formats.items() if isinstance(each, Template))
        raise InputError(f"changes to the prompt or the answer need a template, or the format {names}")
    if list_moves:
        style = replace(style, text=_listing(style.text), follow_up=style.follow_up and _listing(style.follow_up))
    if answer is not None:
        style = _with_answer(style, answer)
    return replace(style, **changes)


def upgrade_prompt(stored: Mapping[str, Any], usual: object = None) -> dict[str, Any]:
    """Options from a version 1 folder or recipe, rewritten to give the prompts and answers that they gave then."""
    texts = {
        name: escape(text)
        for name in ("template", "system", "follow_up", "feedback")
        if isinstance(text := stored.get(name), str)
    }
    in_san = stored.get("template") and (stored.get("format") or usual) in ("uci", "squares", "pieces")
    return {**stored, **texts, **({"format": "fen"} if in_san else {})}


def _listing(text: str) -> str:
    if "{legal_moves}" in text:
        return text
    head, newline, cue = text.rpartition("\n")
    return f"{head}{newline}Legal moves: {{legal_moves}}\n{cue}"


def _own_template(game: Game, text: str, base: Style) -> Template:
    """A prompt in the notation of `base`, sent the same way. The answer is a bare move unless it has a system text."""
    check_fields(text)
    if not any(f"{{{field}}}" in text for field in ("position", "board", "history", "legal_moves")):
        raise InputError("the template must show the game, with {position}, {board}, {history} or {legal_moves}")
    if isinstance(base, Template) and base.system:  # Its system prompt names its markers.
        return replace(base, text=text, follow_up="")
    chat = isinstance(base, Template) and base.chat
    notation = None if game.notation(base.notation) is game.notation() else base.notation
    # A space belongs to the move's first token, unless the move starts a line.
    return Template(text.rstrip(" "), "{move}" if chat or text.endswith("\n") else " {move}", notation, chat)


def _with_answer(old: Template, answer: str) -> Template:
    new = replace(old, answer=answer)
    # A built-in prompt that names the old markers must name the new ones.
    example = answer.replace("{move}", "MOVE").strip()
    text, system = (
        each.replace(f"between {old.opener} and {old.closer}", f'in the form "{example}"')
        for each in (old.text, old.system)
    )
    glued = new.opener and not (new.chat or text[-1:].isspace() or new.opener[0].isspace())
    return replace(new, text=f"{text}\n" if glued else text, system=system)
