"""Puzzles, and checking a move against their solution."""

from dataclasses import dataclass

from llmenv.games.record import Record


@dataclass(frozen=True)
class Puzzle:
    """A position with the solver to move. It has a `solution`, or else `best` or `avoid` moves, as in a `Record`."""

    id: str
    position: Record
    solution: tuple[str, ...] = ()
    """The whole line: the solver's move, the opponent's reply, and so on."""
    best: frozenset[str] = frozenset()
    """The moves of which any one solves it."""
    avoid: frozenset[str] = frozenset()
    """The moves that fail it."""
    rating: int | None = None
    themes: tuple[str, ...] = ()

    def positions(self) -> list[Record]:
        """Each position along the solution in which the solver is to move."""
        start, moves = self.position
        return [Record(start, moves + self.solution[:ply]) for ply in range(0, max(1, len(self.solution)), 2)]

    def follow(self, position: Record, move: str, wins: bool) -> Record | bool:
        """After the solver's legal `move` in `position`: solved, failed, or the next position to solve.

        A move that `wins` the game solves any puzzle, unless it is listed as one to avoid.
        """
        if move in self.avoid or wins:
            return move not in self.avoid
        if not self.solution:
            return move in self.best or not self.best
        expected, *rest = self.solution[len(position.moves) - len(self.position.moves) :]
        if move != expected or len(rest) < 2:
            return move == expected
        return Record(position.start, (*position.moves, move, rest[0]))
