"""A player's turn, followed token by token if the player is a language model."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field

import torch
from tensordict import TensorDictBase

from llmenv.games.game import NO_MOVE
from llmenv.games.games import Games, Player
from llmenv.playing.answers import Answers, Candidate
from llmenv.playing.reading import is_mirrored, why_rejected
from llmenv.playing.table import ONE_ROW
from llmenv.policies.lm.contexts import Edits
from llmenv.policies.lm.player import ModelPlayer
from llmenv.transforms.readers import MarkerReader

_OPTIONS = 4
_REASONING_STRIDE = 8  # Reasoning can be long, so it is shown this many tokens at a time.


@dataclass(frozen=True)
class Option:
    """A token that could come next."""

    text: str
    probability: float
    """Over the whole vocabulary, even when only legal tokens may be drawn."""
    legal: bool | None
    """Whether the answer can still be a legal move after it. None while the model reasons."""
    ends: bool
    """Whether it only ends the move."""
    chosen: bool


@dataclass
class Attempt:
    legal_only: bool
    steps: list[list[Option]] = field(default_factory=list)
    """For each token, the likeliest options. The chosen one is always among them."""
    rejection: str = ""


@dataclass
class Thought:
    """What a player has done so far in one turn. Players that are not local models only have a `move`."""

    move: int = NO_MOVE
    """If this is still `NO_MOVE` when the turn is over, the player resigns."""
    prompt: str = ""
    mirrored: bool = False
    value: float | None = None
    """The reward that the model expects, if its value head was trained."""
    candidates: list[Candidate] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)


def think(player: Player, games: Games) -> Generator[Thought, None, None]:
    """Let `player` choose a move in a batch of one game, and yield the same `Thought` each time it has grown.

    A model that has used up its attempts gets more with legal tokens only, so that the game can go on.
    """
    thought = Thought()
    if not isinstance(player, ModelPlayer):
        thought.move = int(player(games, ONE_ROW))
        yield thought
        return
    yield from _write(player, games, thought)
    if thought.move == NO_MOVE and not player.legal_only:
        player.legal_only = True
        try:
            yield from _write(player, games, thought)
        finally:
            player.legal_only = False


def _write(player: ModelPlayer, games: Games, thought: Thought) -> Iterator[Thought]:
    position, notation = games.as_starts(), player.style.notation
    reader = player.env.format.reader
    lexicon, opener = reader.lexicon, reader.opener if isinstance(reader, MarkerReader) else ""
    answers, text, attempt = Answers(position, lexicon, notation), "", None
    thought.mirrored = is_mirrored(position, notation)
    keys = games.draw() + len(thought.attempts)  # Further attempts must not repeat the first ones' draws.

    for td in player.steps(position, keys):
        if attempt is None:
            thought.attempts.append(attempt := Attempt(player.legal_only))
        token, written = int(td["action"]), _answer(text, opener)
        attempt.steps.append(_options(player, td, answers, written))
        context = player.policy.decoder.contexts[0]
        if not thought.prompt:
            thought.prompt = lexicon.vocabulary.text(context)
            thought.value = float(td["state_value"]) if player.model.value_head.weight.any() else None
        if written == "" and not thought.candidates:
            thought.candidates = answers.rank(player.policy.sampling, context)
        if written is None or not answers.ends(written, token):
            text += lexicon.vocabulary.pieces[token]
        if td["next", "illegal"]:
            answer = _answer(text, opener)
            if answer is not None and lexicon.closer:
                answer = answer.partition(lexicon.closer)[0]
            attempt.rejection = why_rejected(position, notation, answer and answer.strip())
            text, attempt = "", None
        thought.move = int(player.chosen())
        if written is not None or attempt is None or len(attempt.steps) % _REASONING_STRIDE == 0:
            yield thought


def _answer(text: str, opener: str) -> str | None:
    """The part of an attempt that is its answer, or None while the model reasons."""
    if not opener:
        return text
    return text.partition(opener)[2] if opener in text else None


@torch.no_grad()
def _options(player: ModelPlayer, td: TensorDictBase, answers: Answers, written: str | None) -> list[Option]:
    features, _ = player.policy.observe(Edits.read(td))
    probabilities, chosen = player.policy.sampling.log_probs(features)[0].exp(), int(td["action"])
    tokens = probabilities.topk(min(_OPTIONS, len(probabilities))).indices.tolist()
    if chosen not in tokens:
        tokens[-1] = chosen
    pieces = player.env.format.reader.lexicon.vocabulary.pieces
    return [
        Option(
            text=pieces[token] or player.tokenizer.convert_ids_to_tokens(token) or "",
            probability=float(probabilities[token]),
            legal=None if written is None else answers.allows(written, token),
            ends=written is not None and answers.ends(written, token),
            chosen=token == chosen,
        )
        for token in tokens
    ]
