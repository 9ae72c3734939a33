import json
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import chess.pgn
import numpy as np
import pytest
from scipy.optimize import minimize

import llmenv
from llmenv.cli import main
from llmenv.evaluation.rating.fit import fit
from llmenv.games.chess.engine import Engine
from tests.support.runs import SMALL
from tests.support.stockfish import needs_stockfish

QUICK = ["--games=4", "--max-moves=12"]


def simulate(rng, strengths, pairs):
    """Neighbours and next neighbours meet. Each opening favours one side, and up to half the games are drawn."""
    results = {}
    for a in range(len(strengths)):
        for b in range(max(0, a - 2), a):
            share = 1 / (1 + 10 ** ((strengths[b] - strengths[a]) / 400))
            expected = share + min(share, 1 - share) * rng.uniform(-0.6, 0.6, (pairs, 1)) * [1, -1]
            draws, luck = np.minimum(expected, 1 - expected), rng.random((pairs, 2))
            results[a, b] = np.where(luck < draws, 0.5, luck < expected + draws / 2).tolist()
    return results


def test_the_fit_is_the_maximum_of_the_likelihood():
    results = simulate(np.random.default_rng(0), [0, 150, 200, 500], 30)

    def loss(elos):
        elos, total = [0, *(100 * elos)], 0
        for (a, b), pairs in results.items():
            share = 1 / (1 + 10 ** ((elos[b] - elos[a]) / 400))
            total -= (np.sum(pairs) + 0.25) * np.log(share) + (60 - np.sum(pairs) + 0.25) * np.log(1 - share)
        return total

    assert fit(results, 4, resamples=0)[0][1:] == pytest.approx(100 * minimize(loss, np.zeros(3)).x, abs=0.1)


def test_the_intervals_hold_the_truth_in_simulated_tournaments():
    rng, truth, held = np.random.default_rng(1), np.array([0, 120, 380, 450]), []
    for seed in range(100):
        low, high = np.quantile(fit(simulate(rng, truth, 25), 4, resamples=150, seed=seed)[1], [0.025, 0.975], axis=0)
        held += list((low <= truth) & (truth <= high))[1:]
    assert 0.92 <= np.mean(held) <= 0.98


def test_the_json_agrees_with_the_saved_games_and_a_finished_run_resumes_to_the_same(tmp_path, capsys):
    assert main(["rate", "greedy", "random", *QUICK, f"--out={tmp_path}", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    ratings = {each["player"]: each for each in found["ratings"]}
    assert (ratings["random"]["elo"], ratings["random"]["interval"]) == (0, [0, 0])
    assert ratings["greedy"]["interval"][0] < ratings["greedy"]["elo"] < ratings["greedy"]["interval"][1]
    points, endings = Counter(), Counter()
    with (tmp_path / "games.pgn").open() as file:
        for tags in iter(lambda: chess.pgn.read_headers(file), None):
            white = {"1-0": 1, "1/2-1/2": 0.5, "0-1": 0}[tags["Result"]]
            points[tags["White"], tags["Black"]] += white
            points[tags["Black"], tags["White"]] += 1 - white
            endings[tags["Termination"]] += 1
    assert all(points[each["player"], each["opponent"]] == each["points"] for each in found["pairings"])
    assert endings["adjudication"] == sum(sum(each["adjudicated"].values()) for each in found["pairings"]) > 0
    assert (tmp_path / "ratings.png").read_bytes().startswith(b"\x89PNG")
    assert llmenv.rate(resume=tmp_path).to_dict() == found


def test_a_player_that_loses_every_game_has_a_finite_rating_and_its_name_stays_text():
    def resigner(games, mask):
        return 0 * games.played

    resigner.__name__ = "<b>[red]"
    result = llmenv.rate(resigner, games=4, max_moves=5)
    assert -1500 < result["<b>[red]"].elo.value < -200
    assert "<b>[red]" in repr(result) and "&lt;b&gt;[red]" in result._repr_html_()
    assert "search,depth=1" not in repr(result)


def test_a_wide_cross_table_is_printed_with_every_score_whole():
    result = llmenv.rate("greedy", games=2, max_moves=2)
    (match, *_) = result.matches.values()
    match = replace(match, played=match.played * 50)
    names = ["random", *(f"player{number}" for number in range(12))]
    wide = replace(result, players=names[1:], matches=dict.fromkeys(pairwise(names), match))
    scores = [cell for row in wide.cross_table().rows for cell in row if "/" in cell]
    assert len(scores) == 24 and sorted(word for word in str(wide).split() if "/" in word) == sorted(scores)


def test_the_checkpoints_of_a_run_come_in_the_order_of_training(tmp_path):
    llmenv.train("moves", out=tmp_path, settings=SMALL | {"iterations": 10, "snapshot_every": 5})
    result = llmenv.rate(tmp_path, checkpoints=True, games=2, max_moves=2, legal_only=True)
    assert result.players == [str(tmp_path / name) for name in ("warmup", "iteration-5", "iteration-10", "model")]


@needs_stockfish
def test_a_calibrated_engine_gives_a_second_scale(monkeypatch):
    monkeypatch.setattr(Engine, "lowest_elo", lambda _: 1320)
    result = llmenv.rate("greedy", engine="stockfish", games=2, max_moves=3)
    anchor, greedy = result["uci:stockfish,skill=0,depth=1"], result["greedy"]
    assert anchor.engine_elo.interval == (1320, 1320)
    assert greedy.engine_elo.value == pytest.approx(1320 + greedy.elo.value - anchor.elo.value)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "at least one"),
        (["greedy", "--games=3"], "even"),
        (["greedy", "greedy"], "twice"),
        (["random", "--plot=a.gif"], "png"),
    ],
)
def test_bad_input_is_one_line(arguments, cause, capsys):
    assert main(["rate", *arguments]) == 2
    assert cause in capsys.readouterr().err
