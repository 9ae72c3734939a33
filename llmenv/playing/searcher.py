"""The part of the UCI engine that needs torch: a player, and the position that it is asked about."""

from concurrent.futures import CancelledError
from threading import Event
from typing import Any

import torch

from llmenv.catalog import find_game
from llmenv.games.match import take_turn
from llmenv.games.record import Record
from llmenv.playing.seats import load_player
from llmenv.playing.table import ONE_ROW, Table


class Searcher:
    """Chooses moves for the UCI server. It plays on in drawn positions, since the GUI decides on draws."""

    def __init__(self, player: str, temperature: float, seed: int | None, **options: Any) -> None:
        game = find_game("chess").without_claims()
        self._table = Table(game, seed=seed)
        self._player = load_player(game, player, temperature=temperature, **options)
        if "on_token" in self._player.settings:
            self.search(Record(), temperature, 0, Event())  # A model's first move is slow: make it off the clock.

    def search(self, record: Record, temperature: float, threads: int, cancelled: Event) -> str | None:
        """The player's move in UCI, or None if it resigns or is `cancelled`."""

        def stop_if_cancelled(*_: object) -> None:
            if cancelled.is_set():
                raise CancelledError

        if threads:
            torch.set_num_threads(threads)
        try:
            stop_if_cancelled()
            self._follow(record)
            games = self._table.games()
            with self._player.configured(temperature=temperature, legal_only=True, on_token=stop_if_cancelled):
                take_turn(games, self._player, ONE_ROW)
        except CancelledError:
            return None
        return None if games.resigned else games.records()[0].moves[-1]

    def _follow(self, record: Record) -> None:
        """Bring the table up to `record` by playing only its new moves. A GUI sends the whole game each time."""
        table = self._table
        if record.start != table.record.start:
            table.restart(record.start)
        known = table.record.moves
        shared = min(len(known), len(record.moves))
        table.rewind(next((n for n in range(shared) if known[n] != record.moves[n]), shared))
        for move in record.moves[table.played :]:
            table.play(move)
