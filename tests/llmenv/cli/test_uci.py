import io
import os
import random
import subprocess
import sys
from threading import Event

import chess
import chess.engine
import pytest

from llmenv.games.chess.uci.commands import read_go
from llmenv.games.chess.uci.server import UciEngine
from llmenv.playing.searcher import Searcher
from tests.support import models
from tests.support.jupyter import child_environment

COMMAND = [sys.executable, "-m", "llmenv", "uci"]
PLENTY = chess.engine.Limit(white_clock=600, black_clock=600, white_inc=1, black_inc=1)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """A model whose context holds about a dozen moves."""
    folder, tokenizer = tmp_path_factory.mktemp("model"), models.tokenizer()
    models.model(tokenizer, max_position_embeddings=128).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    command = [*COMMAND, str(folder), "--format", "pgn", "--seed", "0"]
    with chess.engine.SimpleEngine.popen_uci(command, timeout=120, env=child_environment()) as engine:
        yield engine
        engine.quit()
    assert engine.returncode.result(120) == 0


def own_move(engine, board, **options):
    """The move, which must be the model's and not the random one that stands in for it."""
    result = engine.play(board, PLENTY, info=chess.engine.INFO_ALL, **options)
    assert "string" not in result.info and result.move in board.legal_moves
    return result.move


def sharp_move(board, rng):
    """A mate, or else a capture, a pawn's move or a check if there is one, so that games are short."""

    def sharpness(move):
        after = board.copy(stack=False)
        after.push(move)
        return after.is_checkmate(), board.is_zeroing(move) + board.is_capture(move), after.is_check(), rng.random()

    return max(board.legal_moves, key=sharpness)


def converse(player, *lines):
    out = io.StringIO()
    UciEngine(lambda: Searcher(player, 1.0, 0), out, temperature=1.0, seed=0).serve(lines)
    return out.getvalue().splitlines()


@pytest.mark.parametrize("color", chess.COLORS)
def test_whole_games_go_on_past_the_models_context(engine, color):
    board, rng = chess.Board(), random.Random(0)
    while not board.is_game_over():
        board.push(own_move(engine, board, game=color) if board.turn == color else sharp_move(board, rng))
    assert len(chess.Board().variation_san(board.move_stack)) > 128


@pytest.mark.parametrize(
    ("fen", "moves"),
    [
        (chess.STARTING_FEN, "g1f3 g8f6 f3g1 f6g8 " * 5),
        ("4k3/8/8/8/8/8/8/R3K3 w - - 160 200", "a1a2"),
        ("4k3/8/8/8/8/8/8/4K3 b - - 0 1", ""),
    ],
)
def test_a_drawn_position_still_gets_a_move(engine, fen, moves):
    board = chess.Board(fen)
    for move in moves.split():
        board.push_uci(move)
    assert board.is_game_over() and own_move(engine, board)


def test_an_endless_search_ends_at_stop(engine):
    with engine.analysis(chess.Board()) as analysis:
        analysis.stop()
        assert analysis.wait().move in chess.Board().legal_moves


def test_temperature_zero_repeats_the_move(engine):
    assert len({own_move(engine, chess.Board(), options={"Temperature": 0}) for _ in range(4)}) == 1


def test_only_a_position_with_no_move_gets_none():
    assert converse("random", "position fen 7k/5Q2/6K1/8/8/8/8/8 b - - 0 1", "go") == ["bestmove (none)"]


def test_bad_commands_are_reported_and_change_nothing():
    bad = ["position fen x", "position startpos moves e2e5", "position", "setoption name Colour value 1"]
    *notes, ready, _, move = converse("greedy", "position fen 7k/8/8/8/8/8/r7/K7 w", *bad, "", "hm", "so isready", "go")
    assert [note.split()[:2] for note in notes] == [["info", "string"]] * 4
    assert (ready, move) == ("readyok", "bestmove a1a2")


def test_searchmoves_and_a_passed_turn_are_honoured():
    assert converse("greedy", "position startpos moves 0000", "go searchmoves h7h5 depth 3")[-1] == "bestmove h7h5"


@pytest.mark.parametrize(
    "lines", [["go movetime 50"], ["go infinite", "stop"], ["go ponder btime 9 wtime 9", "ponderhit"]]
)
def test_a_player_that_hangs_is_answered_for(lines):
    answered = Event()

    class Out(io.StringIO):
        def flush(self):
            if "bestmove" in self.getvalue():
                answered.set()

    out = Out()
    engine = UciEngine(
        lambda: Searcher(lambda games, mask: answered.wait(60) and 0, 1.0, 0), out, temperature=1.0, seed=0
    )
    engine.serve(lines)
    note, _, answer = out.getvalue().splitlines()
    assert "time ran out" in note and chess.Move.from_uci(answer.split()[1]) in chess.Board().legal_moves


@pytest.mark.parametrize(
    ("words", "seconds"),
    [
        ("depth 3", None),
        ("movetime 530", 0.5),
        ("wtime 10000 btime 1 winc 1030", 2),
        ("wtime 1060 winc 9000", 0.5),
        ("wtime -5", 0),
    ],
)
def test_the_clock_limits_a_search(words, seconds):
    assert read_go(words.split(), chess.Board(), 30).seconds == pytest.approx(seconds)


def test_the_handshake_needs_no_torch():
    code = "import sys, llmenv.cli.uci, llmenv.games.chess.uci.server; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env=child_environment()).returncode == 0


def test_a_player_that_cannot_load_ends_the_engine_with_one_line():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "uci:"], text=True, env=child_environment(), **pipes) as process:
        assert process.wait(120) == 2
        assert process.stdout.read() == "" and len(process.stderr.readlines()) == 1


def test_the_options_that_bots_set_exist_and_a_move_comes_with_a_score(engine):
    options = {"Move Overhead": 100, "Threads": 4, "Hash": 512, "SyzygyPath": "./syzygy/", "UCI_ShowWDL": True}
    assert own_move(engine, chess.Board(), options=options, ponder=True)
    assert converse("random", "setoption name syzygypath value /my tables", "isready") == ["readyok"]
    assert converse("greedy", "position fen 7k/7p/8/8/8/8/r6P/K7 w", "go")[0] == "info depth 1 score cp 0 pv a1a2"
    assert "score mate 1" in converse("search", "position fen 6k1/5ppp/8/8/8/8/8/R3K3 w", "go")[0]


def test_the_move_overhead_comes_off_the_clock():
    assert read_go(["movetime", "1000"], chess.Board(), 250).seconds == 0.75


def test_no_more_threads_are_used_than_there_are_cores():
    class Source:
        def search(self, record, temperature, threads, cancelled):
            used.append(threads)
            return "e2e4"

    used = []
    UciEngine(Source, io.StringIO(), temperature=1.0, seed=0).serve(["setoption name Threads value 1024", "go"])
    assert 1 <= used[0] <= os.cpu_count()
