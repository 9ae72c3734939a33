"""Mates in one as starts, starts in stages, and the puzzles that a run is measured on."""

import signal
import tomllib
from collections import Counter

import chess
import pytest
import torch

import llmenv
from llmenv.games import Starts
from llmenv.games.chess import Chess
from llmenv.games.held_out import held_out_endings, is_held_out
from tests.support.runs import SMALL, WINDOWS, build, outcome

MATES = {"positions.mate_share": 1, "evaluation.puzzles": "endgames", "model.format": "pieces"}
MATES |= {"positions.greedy_share": 0, "positions.winning_share": 0}


def mates_in(board):
    return [move for move in board.legal_moves if board.gives_check(move) and board.san(move).endswith("#")]


def seen_by_mover(starts):
    """Positions that differ only in colour have one prompt in a mirrored format."""
    boards = map(chess.Board, starts.state.fens())
    return [(board if board.turn else board.mirror()).epd() for board in boards]


def test_mates_are_those_of_the_won_endings():
    mates = Starts.mates(Chess(), count=400, seed=3)
    boards = list(map(chess.Board, mates.state.fens()))
    assert len(boards) == 400 and all(board.is_valid() and mates_in(board) for board in boards)
    parsed = Starts.of(Chess(), mates.records()).state
    assert all(torch.equal(value, getattr(parsed, name)) for name, value in vars(mates.state).items())
    assert Starts.mates(Chess(), count=9, seed=3).origins == mates.origins[:9]

    def armies(boards):
        return Counter((len(board.piece_map()), board.queens.bit_count()) for board in boards)

    filtered = [board for board in map(chess.Board, Chess().won_endings(1500, 0)) if mates_in(board)]
    for army, count in armies(filtered).items():
        assert armies(boards)[army] / 400 == pytest.approx(count / len(filtered), abs=0.12)


@pytest.mark.parametrize("draw", [Starts.endgames, Starts.mates])
def test_held_out_endings_are_distinct_even_if_the_draws_repeat(draw):
    def twice(game, count, seed):
        return draw(game, count=count // 2, seed=seed).take(torch.arange(count) // 2)

    starts = held_out_endings(twice, Chess(), 20)
    assert len(set(seen_by_mover(starts))) == len(starts) == 20 and is_held_out(starts).all()
    assert is_held_out(Starts.of(Chess(), [chess.Board(fen).mirror().fen() for fen in starts.origins])).all()


def test_mates_take_their_share_of_a_pool_of_won_endings():
    pool = build(**{"positions.mate_share": 0.5, "positions.endgame_share": 1}).pools.draw(0, 200)
    boards = list(map(chess.Board, pool.state.fens()))
    assert not is_held_out(pool).any() and all(len(board.piece_map()) < 5 for board in boards)
    assert 0.45 < sum(bool(mates_in(board)) for board in boards) / len(boards) < 0.7


def test_the_puzzle_rate_counts_any_mate_at_the_first_try(monkeypatch):
    validator = build(**MATES | {"evaluation.positions": 24}).validator
    boards = [chess.Board(puzzle.position.start) for puzzle in validator.puzzles]
    assert any(len(mates_in(board)) > 1 for board in boards)
    words = Chess().notation("uci").words

    def replies(games, mask, keys):
        player = validator.player
        assert (player.temperature, player.legal_only, player.attempts) == (1, False, 1)
        legal = games.game.all_legal(games.state).tolist()
        for row, board in enumerate(map(chess.Board, games.state.fens())):
            mates = {move.uci() for move in mates_in(board)}
            moves = [move for move in legal[row] if move and (words[move] in mates) == (row % 4 > 0)]
            yield row, llmenv.games.player.Reply("", "", moves[row % len(moves)])

    monkeypatch.setattr(validator.player, "replies", replies)
    assert validator._solve() == {"puzzle_rate": 0.75, "puzzles": 24}


def test_each_stage_has_a_puzzle_rate_that_is_shown(tmp_path, capsys):
    settings = SMALL | MATES | {"iterations": 1, "evaluation.every": 1, "evaluation.best": "puzzle_rate"}
    result = llmenv.train("moves", out=tmp_path, settings=settings)
    assert all("puzzle_rate" in result.scores[stage] for stage in ("before", "warmup", "ppo"))
    card = (tmp_path / "model/README.md").read_text()
    assert "Puzzles solved" in card and "4 unseen mates in one" in card and (tmp_path / "best").exists()
    assert capsys.readouterr().err.count("puzzles 0%") == 3


@pytest.fixture(scope="module")
def lichess():
    """The lines of a file of puzzles of two moves each, rated in rising order."""
    records = Starts.random(Chess(), (12, 12), count=64).records()
    fens = Starts.of(Chess(), [each._replace(moves=each.moves[:8]) for each in records]).state.fens()
    rows = enumerate(zip(fens, records, strict=True))
    return ["PuzzleId,FEN,Moves,Rating", *(f"{n},{fen},{' '.join(r.moves[8:])},{500 + 10 * n}" for n, (fen, r) in rows)]


@pytest.mark.parametrize("own_file", [False, True])
def test_no_position_of_a_measured_puzzle_is_a_start(tmp_path, lichess, own_file):
    (every := tmp_path / "all.csv").write_text("\n".join(lichess))
    (some := tmp_path / "some.csv").write_text("\n".join(lichess[:21] + lichess[1:3]))
    settings = {"positions.file": every, "reward.puzzle": 1, "evaluation.positions": 100}
    trainer = build(**settings, **{"evaluation.puzzles": some if own_file else every})
    puzzles = trainer.validator.puzzles
    assert len(puzzles) == 20 if own_file else 0 < len(puzzles) < 20
    measured = Starts.of(Chess(), [position for puzzle in puzzles for position in puzzle.positions()])
    assert not is_held_out(measured).all()
    assert set(seen_by_mover(measured)).isdisjoint(seen_by_mover(trainer.pools.draw(0, 2000)))


@pytest.mark.parametrize("changes", [WINDOWS, {"env.opponent": "random", "env.max_moves": 3}])
def test_a_game_that_reaches_a_measured_position_learns_nothing_there(changes):
    def play(measured):
        positions = []
        trainer = build(rewards={"seen": lambda turn: positions.append(turn.position) or 1}, **MATES | changes)
        trainer.pools.draw = lambda seed: Starts.endgames(Chess(), count=50)
        if measured:
            trainer.pools.measured = Chess().fingerprint(Chess().parse(measured))
        batches, update = [], trainer.ppo.update
        trainer.ppo.update = lambda batch, *rest: batches.append(batch) or update(batch, *rest)
        assert trainer.iterate(0)["first_ratio_error"] < 1e-4
        return positions, batches[0]

    positions, whole = play([])
    _, batch = play(positions[-1:])
    dropped, times = whole.valid & ~batch.valid, positions.count(positions[-1])
    tokens = int(whole.moved[0].int().argmax()) + 1
    assert (dropped & whole.moved).sum() == times and dropped.sum() == tokens * times


def test_starts_come_in_stages_of_rating(tmp_path, lichess):
    (path := tmp_path / "all.csv").write_text("\n".join(lichess))
    stages = [{"rating": [0, 690]}, {"rating": [700, 890], "weight": 2}, {}]
    settings = {"positions.file": path, "positions.rating": [900, 2000], "reward.puzzle": 1, "iterations": 4}
    trainer = build(**settings, **{"positions.stages": stages})
    ratings = {row[1]: int(row[3]) for row in (line.split(",") for line in lichess[1:])}
    bands = [(1, 0, 690), (2, 700, 890), (2, 700, 890), (3, 900, 2000)]
    for trainer.progress.iterations, (stage, low, high) in enumerate(bands):
        assert trainer.iterate(0)["starts_stage"] == stage
        games = trainer.collector.env.games
        assert all(low <= ratings[record.start] <= high for record in games.records())


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        ({"rating": [3000, 4000]}, "no puzzle to train on that is rated from 3000 to 4000"),
        ({"ratings": [0, 1]}, "stage 2 of positions.stages: ratings"),
        ({"plies": [0, 1]}, "plies are for random play"),
    ],
)
def test_a_bad_stage_is_refused_before_the_run(tmp_path, lichess, stage, message):
    (path := tmp_path / "all.csv").write_text("\n".join(lichess))
    with pytest.raises(llmenv.InputError, match=message):
        build(**{"positions.file": path, "positions.stages": [{}, stage]})


def test_generated_starts_in_stages_resume_exactly_and_reach_the_card(tmp_path):
    def stop(line):
        if (line["phase"], line["iteration"]) == ("ppo", 2):
            signal.raise_signal(signal.SIGINT)

    stages = [{"plies": [0, 0]}, {"plies": [10, 10], "weight": 2}, {"endgame_share": 1}]
    settings = SMALL | WINDOWS | {"positions.stages": stages, "positions.greedy_share": 0, "warmup.steps": 0}
    settings |= {"iterations": 4}
    whole = llmenv.train("moves", out=tmp_path / "whole", settings=settings)
    with pytest.raises(KeyboardInterrupt):
        llmenv.train("moves", out=tmp_path / "run", settings=settings, callback=stop)
    assert outcome(llmenv.train(resume=tmp_path / "run", settings=settings).folder) == outcome(whole.folder)
    longer = llmenv.train(resume=whole.folder, settings={"iterations": 6}).metrics
    assert [line["starts_stage"] for line in longer if line["phase"] == "ppo"] == [1, 2, 2, 3, 3, 3]
    recipe = tomllib.loads((whole.folder / "model/README.md").read_text().split("````")[1].removeprefix("toml"))
    assert recipe["positions"]["stages"] == [{"weight": 1} | stage for stage in stages]


def test_a_line_of_progress_has_the_share_of_one_move_episodes_that_were_won(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("llmenv.training.reporting.monitor._PAUSE", 0)
    result = llmenv.train("moves", out=tmp_path, settings=SMALL | MATES | {"iterations": 1, "ppo.envs": 256})
    (wins,) = (line["wins"] for line in result.metrics if line["phase"] == "ppo")
    assert wins > 0 and f"won {wins:.0%}  legal" in capsys.readouterr().err
