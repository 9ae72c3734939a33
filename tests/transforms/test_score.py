"""Rewards and ends of games, which `Opponent`, `Score` and `MoveLimit` settle together."""

import chess
import pytest
import torch

from llmenv.policies import RandomLegal
from tests.support.envs import Scripted, Table, flags, make, rollout
from tests.support.games import Nim

END = ("reward", "terminated", "truncated")
VALUES = {chess.PAWN: 1, chess.KNIGHT: 3, chess.BISHOP: 3, chess.ROOK: 5, chess.QUEEN: 9, chess.KING: 0}


def play(mine, theirs, **options):
    table = Table(make(opponent=Scripted(*theirs.split()), **options))
    return table, [flags(table.say(f" {move}"), *END) for move in mine.split()]


@pytest.mark.parametrize(
    ("color", "mine", "theirs", "reward", "result"),
    [
        ("white", "f3 g4", "e5 Qh4", -1, "0-1"),
        ("black", "e5 Qh4#", "f3 g4", 1, "0-1"),
        ("white", "e4 d4 Qh5#", "f6 g5", 1, "1-0"),
        ("black", "f6 g5", "e4 d4 Qh5", -1, "1-0"),
        ("white", "Nf3 Ng1 Nf3 Ng1", "Nf6 Ng8 Nf6 Ng8", 0, "1/2-1/2"),
        ("white", "e4 d4", "e5", 1, "1-0"),
    ],
    ids=["mated as white", "mates as black", "mates as white", "mated as black", "repetition", "resignation"],
)
def test_the_result_is_paid_once_from_the_agents_side(color, mine, theirs, reward, result):
    table, outputs = play(mine, theirs, color=color, result=2.0)
    assert outputs == [(0, False, False)] * (len(outputs) - 1) + [(2 * reward, True, False)]
    assert f'[Result "{result}"]' in table.env.pgns()[0]
    assert flags(table.say(" a3"), *END) == (0, True, False)


def test_without_an_opponent_the_side_that_moved_is_paid():
    table = Table(make(opponent=None, material=1.0))
    rewards = [table.say(f" {move}")["reward"].item() for move in ("f4", "e5", "fxe5", "d6", "g4", "dxe5", "a3", "Qh4")]
    assert rewards == [0, 0, 1, 0, 0, 1, 0, 1]


def test_a_game_that_the_opponent_ends_in_the_reset_is_reported_by_the_first_step():
    table = Table(make(Nim(), positions=["1/0"], color="second"))
    assert not table.td["done"].item()
    assert flags(table.type(" "), *END, "illegal") == (-1, True, False, False)


def test_material_rewards_add_up_to_the_lead_that_python_chess_counts():
    env = make(num_envs=8, color="alternate", opponent="greedy", material=0.5, result=0.0, max_moves=15)
    table, policy, total = Table(env), RandomLegal(env), torch.zeros(8)
    while not table.td["done"].all():
        total += table.step(policy(table.td.copy())["action"])["reward"][:, 0]
    leads = [
        sum(
            VALUES[p.piece_type] * (1 if p.color == (row % 2 == 0) else -1)
            for p in chess.Board(fen).piece_map().values()
        )
        for row, fen in enumerate(env.fens())
    ]
    assert (2 * total).tolist() == table.td["material"][:, 0].tolist() == leads
    assert any(leads[::2]) and any(leads[1::2])


def test_the_legal_reward_and_scorers_pay_for_legal_moves_only():
    table = Table(make(Nim(), legal=0.25, scorers=[lambda games, moved: games.played * 10.0]))
    assert flags(table.say(" four"), "score", "reward") == (0, -1)
    assert flags(table.type(" one"), "score", "reward") == (0, 0)
    assert flags(table.say(""), "score", "reward") == (20.25, 20.25)


@pytest.mark.parametrize(("color", "plies"), [("white", 4), ("black", 5)])
def test_the_move_limit_truncates_after_the_reply_and_is_no_draw(color, plies):
    moves = {"white": ("e4 d4", "e6 d6"), "black": ("e6 d6", "e4 d4 c4")}[color]
    table, outputs = play(*moves, color=color, max_moves=2)
    assert outputs == [(0, False, False), (0, False, True)]
    assert flags(table.td, "done", "ply") == (True, plies)
    assert '[Result "*"]' in table.env.pgns()[0]


def test_a_mate_on_the_last_allowed_move_is_a_result_and_no_truncation():
    assert play("f3 g4", "e5 Qh4", max_moves=2)[1][-1] == (-1, True, False)


def test_each_color_option_seats_the_agent():
    def sides(color):
        return make(Nim(), num_envs=64, color=color, positions=["13/1"]).reset()["ply"][:, 0] % 2

    assert sides("first").tolist() == [0] * 64
    assert sides("second").tolist() == sides("mover").tolist() == [1] * 64
    assert sides("alternate").tolist() == [0, 1] * 32
    assert 16 < sides("random").sum() < 48


def test_every_finished_game_pays_exactly_once_across_resets():
    env = make(Nim(), num_envs=8, color="random", penalty=0.0)
    steps = rollout(env, 150)["next"]
    assert torch.equal(steps["reward"] != 0, steps["terminated"])
    assert set(steps["reward"].unique().tolist()) == {-1, 0, 1}
