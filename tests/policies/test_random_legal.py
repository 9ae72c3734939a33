from collections import Counter

import chess
import pytest

from llmenv import Template
from llmenv.policies import RandomLegal
from tests.support.envs import Table, make, rollout
from tests.support.games import Nim
from tests.support.models import tokenizer


def finish(table):
    """Let `RandomLegal` write until the first attempt of row 0 ends."""
    policy = RandomLegal(table.env)
    while not (table.td["moved"][0] or table.td["illegal"][0]):
        table.step(policy(table.td.copy())["action"])
    return table.td


@pytest.mark.parametrize("kind", ["characters", "bpe", "sentencepiece"])
@pytest.mark.parametrize(
    "format",
    [
        "story",
        "pile",
        "question",
        Template("{position}", "<m>{move}</m>"),
        Template("{position}", "So: {move}.", reasoning=4),
    ],
    ids=["transcript", "grid", "template", "markers", "reasoning"],
)
def test_it_is_never_illegal_and_stays_within_the_mask(format, kind):
    env = make(Nim(), tokenizer(kind), format=format, num_envs=4, legal_only=True, max_moves=2)
    steps = rollout(env, 30, RandomLegal(env))
    assert steps["next", "done"].any() and not steps["next", "illegal"].any()
    offered = (steps["mask"] & (env.move_tokens == steps["action"][..., None])).any(-1, keepdim=True)
    assert offered[steps.get("answering", offered | True)].all()


def test_it_is_uniform_over_moves_and_not_over_tokens():
    env = make(num_envs=2000, opponent=None)
    env.rollout(5, RandomLegal(env))
    counts = Counter(record.moves[0] for record in env.games.records())
    assert counts.keys() == {move.uci() for move in chess.Board().legal_moves}
    assert sum((count - 100) ** 2 / 100 for count in counts.values()) < 43.8  # χ² with 19 degrees, p = 0.001.


def test_its_choice_does_not_give_away_the_opponents():
    env = make(Nim(), num_envs=200, max_moves=1)
    env.rollout(7, RandomLegal(env), break_when_any_done=False, break_when_all_done=True)
    assert len({record.moves for record in env.games.records()}) == 9


def test_it_finishes_a_move_that_another_policy_began():
    table = Table(make(opponent=None))
    table.type(" Nh")
    assert finish(table)["moved"].item() and table.env.games.records()[0].moves == ("g1h3",)


def test_it_ends_an_attempt_that_cannot_be_saved():
    table = Table(make())
    table.type(" Q")
    assert finish(table)["illegal"].item()
