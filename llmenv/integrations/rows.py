"""Positions as the rows of a data set, in the shapes that TRL's trainers take."""

from typing import Any

from llmenv.games.games import Games
from llmenv.games.starts import Starts
from llmenv.prompting.renderer import Renderer
from llmenv.prompting.turn import Turn


def prompt_rows(renderer: Renderer, starts: Starts) -> list[dict[str, Any]]:
    """For each start, its `prompt` (messages in a chat format, and otherwise text) and its position."""
    games = Games(starts.game, len(starts), starts, capacity=0, in_order=True)
    turn = Turn(renderer, len(starts))
    turn.ask(games, range(len(starts)))
    prompts = [each if renderer.chat else each[0]["content"] for each in map(turn.messages, range(len(starts)))]
    positions = starts.game.describe(starts.state)
    return [{"prompt": text, starts.game.position_name: each} for text, each in zip(prompts, positions, strict=True)]


def completion(renderer: Renderer, move: str) -> str | list[dict[str, str]]:
    """What follows such a prompt to play the `move`."""
    text = renderer.example(move)
    if renderer.chat:
        return [{"role": "assistant", "content": text}]
    return text.removeprefix(Turn(renderer, 0).cue)
