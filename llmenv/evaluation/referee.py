"""The seam between an evaluation, which serves any game, and what only chess can tell it."""

from typing import NoReturn

from llmenv.games.chess.referee import ChessReferee
from llmenv.games.errors import InputError
from llmenv.games.files.skips import Skips
from llmenv.games.files.text import FilePath
from llmenv.games.game import Game


class PlainReferee:
    """Knows no more than the rules say."""

    has_engines = False

    def __init__(self, game: Game) -> None:
        self.game = game

    def review(self, position: str, answer: str, notation: str | None, accepted: bool) -> tuple[str, None]:
        return answer, None

    def draw(self, position: str, word: str) -> str:
        return self.game.draw(self.game.parse([position]))[0]

    def read_puzzles(self, path: FilePath, skips: Skips) -> NoReturn:
        raise InputError(f"puzzles are for chess, not {self.game.name}")


Referee = ChessReferee | PlainReferee


def referee_for(game: Game) -> Referee:
    return ChessReferee() if game.name == "chess" else PlainReferee(game)
