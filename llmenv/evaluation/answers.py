"""Asking a player for moves in many positions, and noting what became of each first try."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from llmenv.games import noise
from llmenv.games.games import Games
from llmenv.games.player import BasePlayer, Reply
from llmenv.games.starts import Starts


class Answer(NamedTuple):
    """A first try at a move."""

    number: int
    """Of the position. Its samples share it."""
    position: str
    ply: int
    reply: str
    """As the player wrote it."""
    answer: str
    """The part of the reply that stands for the move, as `llmenv check` can read it."""
    move: str | None = None
    """In the game's plain notation, if the env accepts the answer."""
    name: str = ""
    """The move as people write it if it is accepted, and otherwise the word that was taken for one."""
    attempts: int | None = None
    """The tries that it took to get a legal move, or None if none came."""
    readable: bool | None = None
    """Whether a lenient reader finds a legal move. None where the game has no such reader."""
    piece: str | None = None
    reason: str | None = None
    explanation: str = ""
    error: str | None = None
    """Why the request failed, so that there is no answer."""
    cut_short: bool = False
    """A request failed among the retries."""

    def to_dict(self) -> dict[str, Any]:
        if self.error:
            return {"fen": self.position, "answer": None, "error": self.error}
        verdict = {"accepted": self.move is not None, "move": self.move, "reason": self.reason}
        return {"fen": self.position, "answer": self.answer, "reply": self.reply, **verdict}


def collect_answers(
    player: BasePlayer, starts: Starts, samples: int, batch: int, seed: int, *, reviewed: bool = True
) -> Iterator[Answer]:
    """`samples` answers for each start, as they come. Unless `reviewed`, they do not say why they fail."""
    game = starts.game
    positions = game.describe(starts.state)
    plies = starts.state.ply.tolist()
    plain = game.notation(game.plain).words
    names = game.notation().words
    review = lru_cache(maxsize=4096)(game.review)

    def describe(number: int, replies: list[Reply]) -> Answer:
        first, last = replies[0], replies[-1]
        answer = Answer(number, positions[number], plies[number], first.text, first.answer, error=first.error)
        if first.error:
            return answer
        answer = answer._replace(attempts=len(replies) if last.move else None, cut_short=bool(last.error))
        if reviewed:
            answer = answer._replace(
                **review(answer.position, first.answer, player.notation, bool(first.move))._asdict()
            )
        if first.move:
            return answer._replace(move=plain[first.move], name=names[first.move], reason=None, explanation="")
        return answer

    keys = noise.stream_keys(seed, 0, len(starts) * samples)
    # The samples of a position stay in one batch, where their prompt is computed once.
    for rows in torch.arange(len(keys)).split(batch // samples * samples or batch):
        games = Games.at(starts.take(rows // samples), keys[rows])
        for row, replies in player.replies(games, games.live, keys[rows]):
            yield describe(int(rows[row]) // samples, replies)
