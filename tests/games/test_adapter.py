import io
import json
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_map_only

import llmenv
from llmenv import InputError
from llmenv.games import Games, Starts, adapter
from llmenv.games.adapter import adapt
from llmenv.policies import GreedyPlayer, RandomLegal
from llmenv.policies.lm.tiny import tiny_tokenizer
from tests.support.games import TicTacToe
from tests.support.models import tokenizer


class Race:
    """Count up to `goal` in steps. Whoever gets there loses. A `leap` is legal only after twenty steps of one."""

    def __init__(self, goal=60):
        self.goal, self.steps = goal, []

    def legal_moves(self):
        return {"1", "2"} | ({"leap"} if self.steps == [1] * 20 else set())

    def play(self, move):
        self.steps.append(5 if move == "leap" else int(move))

    def outcome(self):
        return None if sum(self.steps) < self.goal else -1 if len(self.steps) % 2 else 1

    def render(self):
        return str(self.steps)


def replay(moves):
    position = TicTacToe()
    for move in moves:
        position.play(move)
    return position


def test_the_whole_game_tree_has_the_known_results():
    game, results = adapt(TicTacToe), []
    state = game.parse(["5 1"])
    while len(state):
        moves = game.legal(state, 9)
        state = game.expand(state, moves).take(moves.flatten().nonzero().flatten())
        values = torch.tensor([ending.value for ending in game.endings])[state.ending] * (1 - 2 * state.turn)
        results += values[state.ending != 0].tolist()
        state = state.take((state.ending == 0).nonzero().flatten())

    def walk(moves):
        position = replay(moves)
        if position.outcome() is not None:
            return [position.outcome()]
        return [result for move in position.legal_moves() for result in walk([*moves, move])]

    assert sorted(results) == sorted(walk(["5", "1"]))


def test_a_game_can_be_lost_by_the_side_that_moved_last():
    game = adapt(partial(Race, goal=3), sides=("red", "blue"))
    games = Games(game, 2, Starts.of(game, ["2", "1 1"]), in_order=True)
    games.play(games.random_moves(games.live), games.live)
    assert (game.name, games.result(0).tolist(), games.endings()) == ("Race", [1, -1], ["loss", "loss"])


@pytest.mark.parametrize("format", ["board", "transcript"])
@pytest.mark.parametrize("cached", [4, 16_384])
def test_the_token_env_plays_the_users_rules_whatever_is_cached(format, cached, monkeypatch):
    monkeypatch.setattr(adapter, "_CACHED", cached)
    game = adapt(TicTacToe, sides=("x", "o"))
    tokens, starts = tiny_tokenizer(game, game.formats[format]), Starts.random(game, (0, 3), count=64)
    env = llmenv.make(game, tokens, num_envs=24, format=format, positions=starts, color="o", legal_only=True)
    policy, td, total = RandomLegal(env), env.reset(), torch.zeros(24)
    while not td["done"].all():
        td = policy(td)
        assert td["mask"][env.move_tokens == td["action"][:, None]].all()
        td = env.step(td)["next"]
        total += td["reward"][:, 0]
    finals = [replay(record.moves) for record in env.games.records()]
    assert total.tolist() == [-final.outcome() for final in finals]
    assert game.render(env.games.state) == [final.render() for final in finals]
    assert len(game._cache) <= cached


def test_the_prompt_is_the_drawing_and_the_side():
    td = llmenv.make(adapt(TicTacToe), tokenizer(), positions=["5 1 9"]).reset()
    assert tokenizer().decode(td["tokens"][0, : td["count"][0, 0]]) == "o..\n.x.\n..x\nsecond:"


def test_two_ways_to_one_position_share_a_fingerprint():
    game = adapt(TicTacToe)
    one, same, other = game.fingerprint(game.parse(["1 5 9", "9 5 1", "1 9 5"]))
    assert one == same != other


def test_greedy_takes_a_win():
    game = adapt(TicTacToe)
    games = Games(game, 2, Starts.of(game, ["1 4 2 5", "1 4 2 5 9"]), in_order=True)
    assert [game.notation().words[move] for move in GreedyPlayer()(games, games.live)] == ["3", "6"]


def test_a_snapshot_is_tensors_and_json_and_restores_into_a_fresh_game():
    first, second = (llmenv.make(adapt(TicTacToe), tokenizer(), num_envs=4) for _ in range(2))
    td, file = first.rollout(4, RandomLegal(first))[:, -1]["next"], io.BytesIO()
    json.dumps(tree_map_only(torch.Tensor, torch.Tensor.tolist, first.state_dict()))
    torch.save(first.state_dict(), file)
    second.reset()
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for env in (first, second):
        env.rollout(20, RandomLegal(env), auto_reset=False, tensordict=td.clone(), break_when_any_done=False)
    assert first.pgns() == second.pgns()


def test_a_move_that_random_play_missed_is_an_error_until_it_is_listed():
    rare = " ".join(["1"] * 20)
    with pytest.raises(InputError, match=r"Race, after the moves '1 1 .*'leap' is legal.*moves="):
        adapt(Race).parse([rare])
    game = adapt(Race, ["1", "2", "leap"])
    assert game.list_moves(game.parse([rare])) == [["1", "2", "leap"]]


def test_bad_input_is_refused():
    with pytest.raises(InputError, match="move 2, '5', is illegal"):
        adapt(TicTacToe).parse(["5 5"])
    with pytest.raises(InputError, match="moves= holds 1"):
        adapt(TicTacToe, range(1, 10))
    with pytest.raises(InputError, match="over 4 plies long: raise max_plies"):
        Starts.random(adapt(TicTacToe, max_plies=4), (5, 5), count=2)
