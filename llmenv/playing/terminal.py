"""A game in the terminal, for any `Game`."""

from rich.console import Console
from rich.text import Text

from llmenv.common.errors import InputError
from llmenv.common.quoting import printable, quote
from llmenv.games.game import NO_MOVE
from llmenv.games.match import take_turn
from llmenv.games.player import BasePlayer
from llmenv.playing.seats import Seat
from llmenv.playing.table import ONE_ROW, Table
from llmenv.policies.lm.thought import Attempt, Thought

_HELP = "Type a move, or one of: moves, undo, resign, quit."
_STYLES = {True: "green", False: "red", None: "dim"}
_CANDIDATES = 5


class Terminal:
    def __init__(self, table: Table, seats: list[Seat]) -> None:
        self.table, self.seats = table, seats
        self.console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)

    def run(self) -> None:
        """Play until the game is over or the person leaves. However it stops, the moves so far are printed."""
        table = self.table
        if any(seat.player is None for seat in self.seats):
            self.console.print(_HELP)
        try:
            while not table.over:
                seat = self.seats[table.turn]
                if seat.player is not None:
                    self._players_turn(seat.name, seat.player)
                elif not self._persons_turn():
                    return
            self._draw()
            self.console.print(f"{table.outcome}.", style="bold")
        finally:
            self.console.print(f"\n{table.export([seat.name for seat in self.seats])}")

    def _draw(self) -> None:
        self.console.print(f"\n{self.table.game.render(self.table.position.state)[0]}\n")

    def _persons_turn(self) -> bool:
        """Ask until the game changes. False if the person leaves."""
        table = self.table
        self._draw()
        while True:
            try:
                line = self.console.input(f"Your move as {table.game.sides[table.turn]}: ").strip()
            except EOFError:
                return False
            try:
                match line.lower():
                    case "quit" | "exit":
                        return False
                    case "" | "help" | "?":
                        self.console.print(_HELP)
                        continue
                    case "moves":
                        self.console.print(*sorted(table.game.list_moves(table.position.state)[0]))
                        continue
                    case "undo":
                        table.take_back(table.turn)
                    case "resign":
                        table.resigned = table.turn
                    case _:
                        table.play(line)
            except InputError as error:
                self.console.print(printable(str(error)), style="red")
            else:
                return True

    def _players_turn(self, name: str, player: BasePlayer) -> None:
        table = self.table
        if table.turn and table.game.notation(player.notation).mirrored:
            self.console.print("  (the model sees the board mirrored: its rank 1 is rank 8)", style="dim")
        games = table.games()
        with player.configured(on_thought=self._show):
            take_turn(games, player, ONE_ROW)
        table.follow(games)
        if table.resigned is None:
            self.console.print(f"{printable(name)} plays {table.moves[-1]}", style="bold")

    def _show(self, thought: Thought) -> None:
        if thought.attempts[-1].rejection or thought.move != NO_MOVE:
            self.console.print(_tokens(thought.attempts[-1]))
        if thought.candidates and thought.move != NO_MOVE:
            likeliest = [f"{each.move} {each.probability:.1%}" for each in thought.candidates[:_CANDIDATES]]
            value = "" if thought.value is None else f"; value {thought.value:+.2f}"
            self.console.print(f"  likeliest: {', '.join(likeliest)}{value}", style="dim")


def _tokens(attempt: Attempt) -> Text:
    line = Text(" ")
    for option in (option for step in attempt.steps for option in step if option.chosen):
        if option.legal is None:
            line.append(printable(option.text), _STYLES[None])
        else:
            line.append(f" {quote(option.text)}", _STYLES[option.legal]).append(f" {option.probability:.0%}", "dim")
    if attempt.forced:
        line.append("  (forced to answer)", "dim")
    if attempt.rejection:
        return line.append(f"  rejected: {printable(attempt.rejection)}", "red")
    return line.append("  (legal tokens only)" if attempt.legal_only else "", "dim")
