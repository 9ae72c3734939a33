import shutil

import pytest

needs_stockfish = pytest.mark.skipif(
    not (shutil.which("stockfish") or shutil.which("stockfish", path="/usr/games")), reason="stockfish is not installed"
)
