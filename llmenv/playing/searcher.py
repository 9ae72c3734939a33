"""The part of the UCI engine that needs torch: a player, and the position that it is asked about."""

from threading import Event

from llmenv.catalog import find_game
from llmenv.games.game import NO_MOVE
from llmenv.games.record import Record
from llmenv.playing.reading import read_move
from llmenv.playing.seats import load_player
from llmenv.playing.table import ONE_ROW, Table
from llmenv.policies.lm.player import ModelPlayer


class Searcher:
    """The GUI decides when a game is drawn, so these rules go on for as long as there is a legal move."""

    def __init__(self, player: str, format: str | None, temperature: float, seed: int | None) -> None:
        game = find_game("chess").without_claims()
        self._table = Table(game, seed=seed)
        self._player = load_player(game, player, format=format, temperature=temperature)
        if isinstance(self._player, ModelPlayer):
            self.search(Record(), temperature, Event())  # A model's first move is slow: make it off the clock.

    def search(self, record: Record, temperature: float, cancelled: Event) -> str | None:
        """The player's move in UCI, or None if it resigns or is `cancelled`."""
        if cancelled.is_set():
            return None
        self._follow(record)
        player, games = self._player, self._table.games()
        if hasattr(player, "temperature"):
            player.temperature = temperature
        if isinstance(player, ModelPlayer):
            player.legal_only = True
            for _ in player.steps(self._table.position, games.draw()):
                if cancelled.is_set():
                    break
            move = int(player.chosen())
        else:
            move = int(player(games, ONE_ROW))
        return None if move == NO_MOVE else games.game.notation("uci").words[move]

    def _follow(self, record: Record) -> None:
        """A GUI sends the whole game each time. Only the moves that are new are played."""
        table = self._table
        if record.start != table.record.start:
            table.restart(record.start)
        known = table.record.moves
        shared = min(len(known), len(record.moves))
        table.rewind(next((n for n in range(shared) if known[n] != record.moves[n]), shared))
        for move in record.moves[table.played :]:
            table.play(read_move(table.position, move))
