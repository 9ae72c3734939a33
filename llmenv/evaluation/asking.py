"""Getting answers from any kind of player."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch
from torch import Tensor

from llmenv.games import noise
from llmenv.games.errors import RunError
from llmenv.games.game import NO_MOVE
from llmenv.games.games import Games, Player
from llmenv.games.starts import Starts
from llmenv.games.styles import Template
from llmenv.policies.endpoint import EndpointPlayer, Reply
from llmenv.policies.lm.player import ModelPlayer
from llmenv.policies.text import marked_word


def writes(player: Player) -> TypeGuard[ModelPlayer | EndpointPlayer]:
    """Whether the player is a language model, whose answers can be illegal."""
    return isinstance(player, ModelPlayer | EndpointPlayer)


@contextmanager
def adjusted(player: Player, **values: Any) -> Iterator[None]:
    """Change a language model's settings for a while. None leaves one as it is."""
    names = [name for name, value in values.items() if value is not None and writes(player) and hasattr(player, name)]
    before = {name: getattr(player, name) for name in names}
    vars(player).update({name: values[name] for name in names})
    try:
        yield
    finally:
        vars(player).update(before)


def row_keys(seed: int, stream: int, rows: int) -> Tensor:
    """[rows] Random keys that do not depend on how the rows are batched."""
    return noise.mix(noise.row_seeds(seed, rows, torch.device("cpu")), -(2**20) - stream)


def ask(player: Player, starts: Starts, keys: Tensor) -> Iterator[tuple[int, list[Reply]]]:
    """Each start's number as it is answered, with the tries up to the first legal one. `keys` [N] seed them."""
    if isinstance(player, ModelPlayer):
        for row, attempts in enumerate(player.try_moves(starts, keys)):
            yield row, [Reply(_text(player, attempt.tokens), attempt.move) for attempt in attempts]
        return
    games = Games(starts.game, len(starts), starts, seed=keys.tolist(), capacity=2, in_order=True)
    games.reset(games.live)
    if isinstance(player, EndpointPlayer):
        yield from player.try_moves(games, range(len(games)), keys)
        return
    words, legal = starts.game.notation().words, games.legal(games.rows(games.live)).tolist()
    for row, move in enumerate(player(games, games.live).tolist()):
        if move != NO_MOVE and move not in legal[row]:
            raise RunError(f"the player chose a move that is not legal in {starts.game.describe(starts.state)[row]}")
        yield row, [Reply(words[move] if move != NO_MOVE else "", move)]


def answer_in(player: Player, reply: Reply) -> str:
    """The part of a reply where the player's format has the move, or all of it if the markers are missing."""
    if not writes(player):
        return reply.text
    chat, closer = isinstance(player, EndpointPlayer) and player.chat, getattr(player.style, "closer", "")
    if chat and not (closer or reply.move):  # Nothing has led up to the move, so it can be anywhere.
        return reply.text.strip()
    reasons = isinstance(player.style, Template) and player.style.reasoning
    opened = player.prefilled if isinstance(player, EndpointPlayer) else not reasons
    word = marked_word(player.style, reply.text, opened=opened)
    return reply.text.strip() if word is None else word


def _text(player: ModelPlayer, tokens: list[int]) -> str:
    """An attempt as text, with special tokens by name and without the token that only ended it."""
    lexicon = player.env.format.reader.lexicon
    pieces, last = lexicon.vocabulary.pieces, tokens[-1]
    if last == lexicon.vocabulary.eos or (not lexicon.closer and pieces[last][:1].isspace()):
        tokens = tokens[:-1]
    return "".join(pieces[token] or player.tokenizer.convert_ids_to_tokens(token) or "" for token in tokens)
