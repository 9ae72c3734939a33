"""Asking a player for moves in many positions, and noting what became of each first try."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from llmenv.evaluation.asking import answer_in, ask, row_keys, writes
from llmenv.evaluation.referee import referee_for
from llmenv.games.games import Player
from llmenv.games.starts import Starts
from llmenv.policies.endpoint import Reply

UNFRAMED = "legal, but not in the format"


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


def collect_answers(player: Player, starts: Starts, samples: int, batch: int, seed: int) -> Iterator[Answer]:
    """`samples` answers for each start, as they come."""
    game, positions, plies = starts.game, starts.game.describe(starts.state), starts.state.ply.tolist()
    notation = player.style.notation if writes(player) else None
    plain, names, known = game.notation(game.plain).words, game.notation().words, set(game.notation(notation).words[1:])
    review = lru_cache(maxsize=4096)(referee_for(game).review)

    def describe(number: int, replies: list[Reply]) -> Answer:
        first, last = replies[0], replies[-1]
        bare = Answer(number, positions[number], plies[number], first.text, "", error=first.error)
        if first.error:
            return bare
        text, verdict = review(bare.position, answer_in(player, first), notation, bool(first.move))
        answer = bare._replace(answer=text, attempts=len(replies) if last.move else None, cut_short=bool(last.error))
        if verdict is not None:
            answer = answer._replace(readable=verdict.move is not None, piece=verdict.piece, name=verdict.text)
        if first.move:
            return answer._replace(move=plain[first.move], name=names[first.move])
        if verdict is None:
            (legal,) = game.list_moves(starts.state.take(torch.tensor([number])), notation)
            return answer._replace(reason=UNFRAMED if text in legal else "illegal" if text in known else "malformed")
        return answer._replace(reason=str(verdict.reason or UNFRAMED), explanation=verdict.explanation)

    keys = row_keys(seed, 0, len(starts) * samples)
    # The samples of a position stay in one batch, where their prompt is computed once.
    for rows in torch.arange(len(keys)).split(batch // samples * samples or batch):
        numbers = rows // samples
        for row, replies in ask(player, starts.take(numbers), keys[rows]):
            yield describe(int(numbers[row]), replies)
