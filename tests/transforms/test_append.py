import pytest
import torch

from llmenv import InputError
from llmenv.games import Record
from tests.support.envs import Scripted, Table, flags, make
from tests.support.games import Nim
from tests.support.models import tokenizer

TWO_KNIGHTS = "4k3/8/8/8/8/5N2/8/1N2K2R w K - 0 1"
PROMOTING = "7k/P7/8/8/8/8/8/4K3 w - - 0 1"
MATE_IN_ONE = "6k1/5ppp/8/8/8/8/8/R3K3 w - - 0 1"


def test_nothing_happens_until_the_end_token():
    table = Table(make(opponent=Scripted("e5")))
    assert flags(table.type(" Nf3"), "moved", "illegal", "reward", "ply") == (False, False, 0, 0)
    assert table.text() == "1. Nf3"
    assert flags(table.say(""), "moved", "illegal", "reward", "ply") == (True, False, 0, 2)
    assert table.text() == "1. Nf3 e5 2."


@pytest.mark.parametrize("kind", ["characters", "bpe", "sentencepiece"])
def test_any_token_that_starts_with_white_space_ends_the_move_and_is_dropped(kind):
    table = Table(make(tokens=tokenizer(kind), opponent=Scripted("e5")))
    table.type(" e4")
    assert table.step(table.vocabulary.enders[-1])["moved"].item()
    assert table.text() == "1. e4 e5 2."


@pytest.mark.parametrize(
    ("fen", "text"),
    [
        (TWO_KNIGHTS, " Qd1"),
        (TWO_KNIGHTS, " Nd2"),
        (TWO_KNIGHTS, " Nb1d2"),
        (TWO_KNIGHTS, " Nxc3"),
        (TWO_KNIGHTS, " b1c3"),
        (TWO_KNIGHTS, " 0-0"),
        (TWO_KNIGHTS, " O-O-O"),
        (TWO_KNIGHTS, " Nc3+"),
        (TWO_KNIGHTS, " Rh8#"),
        (TWO_KNIGHTS, " Rh8++"),
        (TWO_KNIGHTS, " Nc3!"),
        (TWO_KNIGHTS, " Nc"),
        (TWO_KNIGHTS, "Nc3"),
        (TWO_KNIGHTS, " hello"),
        (TWO_KNIGHTS, " --"),
        (TWO_KNIGHTS, " Z0"),
        (TWO_KNIGHTS, " 0000"),
        (TWO_KNIGHTS, ""),
        (PROMOTING, " a8"),
        (PROMOTING, " a8=K"),
    ],
)
def test_anything_but_a_legal_move_costs_the_penalty_and_is_rolled_back(fen, text):
    table = Table(make(positions=[fen], penalty=0.25))
    before = list(table.contexts[0])
    assert flags(table.say(text), "moved", "illegal", "reward", "score", "done") == (False, True, -0.25, 0, False)
    assert (table.contexts[0], table.env.fens()) == (before, [fen])
    assert table.td["count"].item() == 1


@pytest.mark.parametrize(
    ("fen", "text", "uci"),
    [
        (TWO_KNIGHTS, " Nbd2", "b1d2"),
        (TWO_KNIGHTS, " O-O", "e1g1"),
        (TWO_KNIGHTS, " Rh8", "h1h8"),
        (TWO_KNIGHTS, " Rh8+", "h1h8"),
        (PROMOTING, " a8=R+", "a7a8r"),
        (MATE_IN_ONE, " Ra8", "a1a8"),
        (MATE_IN_ONE, " Ra8+", "a1a8"),
        (MATE_IN_ONE, " Ra8#", "a1a8"),
    ],
)
def test_a_legal_move_is_played_with_or_without_a_true_suffix(fen, text, uci):
    table = Table(make(positions=[fen], opponent=None))
    assert flags(table.say(text), "moved", "illegal") == (True, False)
    assert table.env.games.records() == [Record(fen, (uci,))]


def test_an_attempt_that_never_ends_is_stopped_at_the_token_limit():
    table = Table(make())
    limit = table.env.format.reader.limit
    assert not table.type("e" * (limit - 1))["illegal"].item()
    assert table.type("e")["illegal"].item()
    assert table.text() == "1."


def test_retry_forfeits_at_the_fifth_failure_in_a_row():
    table = Table(make(Nim()))
    for _ in range(4):
        table.say(" four")
    assert table.say(" one")["moved"].item()
    outputs = [flags(table.say(" four"), "reward", "terminated", "truncated") for _ in range(5)]
    assert outputs == [(-1, False, False)] * 4 + [(-2, True, False)]
    assert table.env.games.endings() == ["forfeit"]


@pytest.mark.parametrize("color", ["first", "second"])
def test_forfeit_loses_at_once(color):
    table = Table(make(Nim(), on_illegal="forfeit", color=color, penalty=0.5))
    assert flags(table.say(" four"), "moved", "illegal", "score", "reward", "terminated") == (
        False,
        True,
        -1,
        -1.5,
        True,
    )


def test_random_plays_a_move_in_place_of_the_attempt_and_pays_nothing_for_it():
    table = Table(make(Nim(), num_envs=32, on_illegal="random", legal=0.5))
    td = table.say(" four")
    assert td["moved"].all() and td["illegal"].all() and (td["reward"] == -1).all() and not td["done"].any()
    records = table.env.games.records()
    assert [table.text(row) for row in range(32)] == ["Pile 13: {} {} ;".format(*each.moves) for each in records]
    assert {record.moves[0] for record in records} == {"one", "two", "three"}


def test_a_reset_forgets_the_attempt_and_the_failures():
    table = Table(make(Nim()))
    for _ in range(4):
        table.say(" four")
    table.type(" tw")
    table.see(table.env.reset())
    assert flags(table.say("o"), "illegal", "done") == (True, False)


def test_a_finished_row_ignores_its_tokens():
    table = Table(make(Nim(), positions=["2/0"]))
    assert flags(table.say(" two"), "reward", "done") == (1, True)
    text = table.text()
    assert flags(table.say(" one"), "moved", "illegal", "reward", "done", "count") == (False, False, 0, True, 0)
    assert table.text() == text


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (None, "one integer token id for each of 2 rows"),
        (torch.zeros(2), "one integer token id"),
        (torch.zeros(2, dtype=torch.bool), "one integer token id"),
        (torch.zeros(2, 3, dtype=torch.int64), "one integer token id"),
        (torch.tensor([0, -1]), "token id -1 is outside"),
        (torch.tensor([0, 98]), "token id 98 is outside the tokenizer's 98 tokens"),
    ],
)
def test_a_bad_action_is_refused(action, cause):
    env = make(Nim(), num_envs=2)
    td = env.reset()
    with pytest.raises(InputError, match=cause):
        env.step(td if action is None else td.set("action", action))
