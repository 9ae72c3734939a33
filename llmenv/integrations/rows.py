"""Positions as the rows of a data set, in the shapes that TRL's trainers take."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from llmenv.common.errors import InputError
from llmenv.common.files.skips import Skips
from llmenv.common.reasoning import has_marks
from llmenv.games.game import Game
from llmenv.games.games import Games
from llmenv.games.player import BasePlayer
from llmenv.games.starts import Starts
from llmenv.games.styles import Template
from llmenv.integrations.sources import Batch
from llmenv.policies.traces import TraceStyle, check_style, write_traces
from llmenv.prompting.exchange import as_reasoning
from llmenv.prompting.options import PromptOptions, refuse_force_answer
from llmenv.prompting.renderer import Renderer
from llmenv.prompting.turn import Turn

_MARKERS = "<answer>{move}</answer>"
_SHORT_BUDGET, _BUDGET = 96, 768  # Bytes, which no tokenizer exceeds in tokens.
# A budget of the user's is held to an estimate: tokenizers split text into such pieces, and some of them further.
_PIECE, _MARGIN = re.compile(r"[A-Z]?[a-z]{2,}+(?!\d)|\S|\n"), 1.2


@dataclass
class Written:
    rows: int = 0
    repeated: int = 0
    held_out: int = 0
    skips: Skips = field(default_factory=Skips)
    stopped: str | None = None
    """Why there are fewer rows than were asked for, if the cost was the cause."""
    options: dict[str, Any] = field(default_factory=dict)
    """The prompt options under which the env takes the completions."""
    _seen: set[int] = field(default_factory=set, repr=False, compare=False)

    def admit(self, keys: Iterable[int], held_out: Iterable[bool], limit: int | None) -> list[int]:
        """Count candidates until there are `limit` rows. Returns the places of those that are new and not held out."""
        new = []
        for place, (key, is_held) in enumerate(zip(keys, held_out, strict=True)):
            if self.rows == limit:
                break
            self.held_out += is_held
            self.repeated += key in self._seen
            if not is_held and key not in self._seen:
                self._seen.add(key)
                self.rows += 1
                new.append(place)
        return new


def prompt_rows(renderer: Renderer, starts: Starts) -> list[dict[str, Any]]:
    """For each start, its `prompt` (messages in a chat format, and otherwise text) and its position."""
    games = Games(starts.game, len(starts), starts, capacity=0, in_order=True)
    turn = Turn(renderer, len(starts))
    turn.ask(games, range(len(starts)))
    prompts = [each if renderer.chat else each[0]["content"] for each in map(turn.messages, range(len(starts)))]
    positions = starts.game.describe(starts.state)
    return [{"prompt": text, starts.game.position_name: each} for text, each in zip(prompts, positions, strict=True)]


class RowMaker:
    """Makes rows whose completions play a move, after a trace if there is a `style`.

    For traces, a template, markers and a reasoning budget are chosen where the prompt options have none.
    """

    def __init__(self, game: Game, prompt: PromptOptions, style: TraceStyle | None = None) -> None:
        self.style, self.options = style, prompt.given()
        if style is not None:
            check_style(style)
            self.options = _for_traces(game, self.options, _SHORT_BUDGET if style == "short" else _BUDGET)
        self.chose_budget = prompt.reasoning is None and "reasoning" in self.options
        self.renderer = Renderer(game, PromptOptions.of(self.options).style(game))
        refuse_force_answer(self.renderer.style)
        self.cue = Turn(self.renderer, 0).cue

    def rows(self, batch: Batch, teacher: BasePlayer) -> list[dict[str, Any]]:
        (starts, moves, solutions), renderer, style = batch, self.renderer, self.style
        rows = prompt_rows(renderer, starts)
        words = map(renderer.notation.spell, moves.tolist(), starts.game.play(starts.state, moves).mark.tolist())
        texts = [renderer.example(word).removeprefix(self.cue) for word in words]
        about = {"options": json.dumps(self.options, default=_as_json)}
        if style is not None:
            notation = renderer.style.notation
            traces = write_traces(starts, moves, solutions=solutions, teacher=teacher, style=style, notation=notation)
            texts = list(map(self._after, traces, texts, rows))
            about["traces"] = style if isinstance(style, str) else _as_json(style)
        return [
            row | {"completion": [{"role": "assistant", "content": text}] if renderer.chat else text} | about
            for row, text in zip(rows, texts, strict=True)
        ]

    def _after(self, trace: str, answer: str, row: dict[str, Any]) -> str:
        """The trace and then the answer, as a reply in which the env finds that answer."""
        renderer = self.renderer
        where = f"the trace of {row[renderer.game.position_name]}"
        if renderer.opener.strip() in trace or has_marks(trace):
            raise InputError(f"{where} holds the marker {renderer.opener!r} or a tag like <think>: change one of them")
        text = as_reasoning(renderer, row["prompt"], trace)
        size = len(text.encode())
        if (size if self.chose_budget else min(size, _MARGIN * len(_PIECE.findall(text)))) > renderer.reasoning:
            raise InputError(f"{where} may not fit {renderer.reasoning} tokens: set reasoning to {size} or more")
        return text + answer


def _for_traces(game: Game, options: dict[str, Any], budget: int) -> dict[str, Any]:
    """The prompt options, with what they lack for reasoning before a marked answer."""
    templates = [name for name, each in game.formats.items() if isinstance(each, Template)]
    if templates and not options.keys() & {"format", "template"}:
        options = {"format": templates[0]} | options
    style = PromptOptions.of({name: options[name] for name in options.keys() & {"format", "template"}}).style(game)
    if not isinstance(style, Template):
        raise InputError(f"traces need a template, or the format {' or '.join(templates)}")
    if options.get("reasoning") == 0:
        raise InputError("traces need a reasoning budget above 0")
    markers = {} if style.opener and style.closer else {"answer": _MARKERS}
    return options | markers | ({} if style.reasoning else {"reasoning": budget}) | options


def _as_json(value: Any) -> Any:
    return value.to_dict() if isinstance(value, Template) else getattr(value, "__name__", type(value).__name__)
