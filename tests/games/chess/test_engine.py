import gc
import os
import shlex
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import chess
import pytest
import torch

from llmenv.catalog import find_game
from llmenv.common.errors import InputError, RunError
from llmenv.games import Games, Record, Starts
from llmenv.games.chess.engine import Engine
from tests.support.stockfish import needs_stockfish

MATE_IN_ONE = "6k1/5ppp/8/8/8/8/8/R3K3 w - - 0 1"

# Writes its own id and that of a child, and then does as its argument says when told to search.
FAKE = """
import os, subprocess, sys, time
child = subprocess.Popen(["sleep", "60"], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
open(sys.argv[2], "w").write(f"{os.getpid()} {child.pid}")
for line in sys.stdin:
    word = line.split()[0]
    if word == "go":
        exec(sys.argv[1])
    print({"uci": "uciok", "isready": "readyok"}.get(word, ""), flush=True)
time.sleep(60)
"""


@pytest.fixture
def fake(tmp_path):
    """Makes the command of a faulty engine, and a check that its processes have ended."""
    (tmp_path / "fake.py").write_text(FAKE)

    def ended():
        pids = (tmp_path / "pids").read_text().split()
        for _ in range(100):
            states = subprocess.run(["ps", "-o", "stat=", "-p", ",".join(pids)], capture_output=True, text=True)
            if all(state.startswith("Z") for state in states.stdout.split()):
                return True
            time.sleep(0.05)
        return False

    return lambda go: shlex.join([sys.executable, "-S", f"{tmp_path}/fake.py", go, f"{tmp_path}/pids"]), ended


@needs_stockfish
def test_scores_are_for_the_side_to_move():
    with closing(Engine("stockfish,depth=6")) as engine:
        assert engine.centipawns(Record(MATE_IN_ONE), 5000) == 5000
        assert engine.centipawns(Record("k7/8/1K6/8/8/8/8/7R b - - 0 1"), 5000) == -5000
        assert engine.centipawns(Record(MATE_IN_ONE, ("a1a8",)), 1000) == -1000
        assert engine.centipawns(Record("7k/5Q2/6K1/8/8/8/8/8 b - - 0 1"), 1000) == 0
        queen_hangs = Record(None, ("e2e4", "d7d5", "d1g4"))
        assert engine.centipawns(queen_hangs, 1000) > 300
        assert engine.centipawns(Record(None, (*queen_hangs.moves, "c8g4")), 1000) < -300


@needs_stockfish
def test_a_score_does_not_depend_on_earlier_searches():
    with closing(Engine("uci:stockfish,nodes=3000,Hash=1")) as engine:
        first = engine.centipawns(Record(), 1000)
        engine.centipawns(Record(None, ("e2e4",)), 1000)
        assert engine.centipawns(Record(), 1000) == first


@needs_stockfish
def test_the_player_moves_only_on_its_rows():
    game = find_game("chess")
    games = Games(game, 2, Starts.of(game, [None, MATE_IN_ONE]), in_order=True)
    with closing(Engine("stockfish,depth=4")) as engine:
        moves = engine(games, torch.tensor([False, True]))
    assert [game.notation("uci").words[move] for move in moves] == ["", "a1a8"]


@needs_stockfish
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("no-such-engine", "cannot find"),
        ("stockfish,depth=0", "depth must be"),
        ("stockfish,seconds=soon", "seconds must be"),
        ("stockfish,skill=99", "at most 20"),
        ("stockfish,colour=red", "does not support option colour"),
        ("true", "died"),
        ("cat,timeout=0.2", "did not answer"),
    ],
)
def test_an_unusable_engine_is_bad_input(text, cause):
    with pytest.raises(InputError, match=cause):
        Engine(text)


@pytest.mark.parametrize(
    ("go", "cause"),
    [
        ("time.sleep(60)", "did not answer"),
        ("os._exit(3)", "died"),
        ("print('bestmove e2e5')", "e2e5"),
        *[(f"print('bestmove {move}')", "null move or none") for move in ("a1a1", "0000", "(none)")],
    ],
)
def test_a_fault_is_a_clear_error_and_leaves_no_process(fake, go, cause):
    command, ended = fake
    engine = Engine(command(go))
    engine.timeout = 1
    with pytest.raises(RunError, match=cause):
        engine.best_move(Record(chess.STARTING_FEN))
    assert ended()
    with pytest.raises(RunError, match="closed"):
        engine.best_move(Record())


def test_garbage_collection_ends_the_process(fake):
    command, ended = fake
    assert Engine(command("print('bestmove e2e4')")).best_move(Record()) == "e2e4"
    gc.collect()
    assert ended()


def test_python_exits_with_an_engine_open_and_ends_it(fake):
    command, ended = fake
    script = f"from llmenv.games.chess.engine import Engine; engine = Engine({command('pass')!r})"
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[3], env=os.environ, timeout=120)
    assert done.returncode == 0
    assert ended()
