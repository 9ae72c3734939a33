import pytest

from llmenv.games import Games, Starts
from llmenv.games.chess import Chess
from llmenv.games.match import take_turn
from llmenv.policies import RandomLegal, RandomPlayer
from llmenv.prompting.renderer import Renderer
from tests.support import envs

BARE = Starts.of(Chess(), ["4k3/8/8/8/8/8/8/4K2R b K - 3 9"])
STARTS = Starts.random(Chess(), (0, 9), count=6) + BARE.play_on((3, 3)) + BARE


@pytest.mark.parametrize("format", [name for name in Chess().formats if name not in ("chat", "dialogue")])
def test_a_prompt_as_text_is_the_context_that_the_envs_edits_build(format):
    table = envs.Table(envs.make(format=format, num_envs=8, positions=STARTS, color="random"))
    renderer, policy, games = Renderer(Chess(), format), RandomLegal(table.env), table.env.games
    fresh, compared = range(8), 0
    for _ in range(25):
        for row, text in zip(fresh, renderer.prompts(games, fresh), strict=True):
            # The model's own moves stay as it wrote them, without their suffixes.
            assert text.replace("+", "") == table.text(row).replace("+", "")
            compared += 1
        td = table.step(policy(table.td.copy())["action"])
        fresh = (td["moved"] & ~td["done"]).flatten().nonzero().flatten().tolist()
    assert compared > 24


def test_the_last_two_moves_are_known_across_the_start():
    games = Games(Chess(), 8, STARTS, in_order=True)
    for _ in range(3):
        found = [[Chess().notation("uci").words[move] for move in row] for row in games.recent().tolist()]
        assert found == [["", "", *record.moves][-2:] for record in games.records()]
        take_turn(games, RandomPlayer(), games.live)
