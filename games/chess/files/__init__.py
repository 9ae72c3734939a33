"""Games, positions and puzzles from PGN, FEN, EPD, CSV, TSV and JSON Lines files."""
