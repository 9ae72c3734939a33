"""Games, positions and puzzles from PGN, FEN, EPD, CSV, TSV and JSON Lines files."""

from llmenv.games.chess.files.pgn import Game
from llmenv.games.chess.files.puzzles import Puzzle
from llmenv.games.chess.files.readers import read_games, read_puzzles, read_records

__all__ = ["Game", "Puzzle", "read_games", "read_puzzles", "read_records"]
