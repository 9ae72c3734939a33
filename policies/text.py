"""A format as plain text, for a model whose tokens are out of reach."""

from collections.abc import Sequence

from llmenv.games import history
from llmenv.games.game import Game
from llmenv.games.games import Games
from llmenv.games.state import State
from llmenv.games.styles import Grid, Style, Template
from llmenv.transforms.formats.template import fill


def write_prompts(style: Style, games: Games, rows: Sequence[int], *, opener: bool) -> list[str]:
    """The prompt for each of `rows`. With `opener`, a template's ends in the marker that opens the answer."""
    if isinstance(style, Template):
        return [text + style.opener * opener for text in fill(style, games, rows)]
    if isinstance(style, Grid):
        cells = games.game.cells(games.state).tolist()
        return ["".join(style.symbols[cell] for cell in cells[row]) + style.cue for row in rows]
    notation, plies, prompts = games.game.notation(style.notation), games.state.ply.tolist(), []
    for row, (origin, line) in zip(rows, games.lines(rows), strict=True):
        first = plies[row] - len(line)
        moves = enumerate(history.spell(line, notation), first + 1)
        prompts.append(style.opening(origin, first) + "".join(style.lead + m + style.before(ply) for ply, m in moves))
    return prompts


def marked_word(style: Style, reply: str, *, opened: bool) -> str | None:
    """What a reply has where the format wants the move, or None if a marker is missing.

    `opened` says that the prompt held the opening marker. Otherwise the last one in the reply counts.
    """
    opener, closer = (style.opener, style.closer) if isinstance(style, Template) else ("", "")
    if opener and not opened:
        before = reply.rpartition(closer)[0] + closer if closer and closer in reply else reply
        _, found, reply = before.rpartition(opener)
        if not found:
            return None
    if not closer:
        return next(iter(reply.split()), "")
    word, found, _ = reply.partition(closer)
    return word.strip() if found else None


def legal_with_marks(game: Game, state: State, notation: str | None) -> list[list[tuple[int, int]]]:
    """Each row's legal moves as (code, mark), once for every suffix that is true of the move, or none."""
    counts, last = state.count.tolist(), len(game.notation(notation).marks) - 1
    moves = game.legal(state, max([1, *counts]))
    earned = game.expand(state, moves).mark.view_as(moves).clamp(max=last) if last else moves * 0
    return [
        [(move, mark) for move, most in zip(row[:count], marks, strict=False) for mark in range(most + 1)]
        for row, marks, count in zip(moves.tolist(), earned.tolist(), counts, strict=True)
    ]


def accepted_words(game: Game, state: State, notation: str | None) -> list[dict[str, int]]:
    """For each row, the words that the env takes as moves, with their codes."""
    spell = game.notation(notation).spell
    return [{spell(move, mark): move for move, mark in row} for row in legal_with_marks(game, state, notation)]
