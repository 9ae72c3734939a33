"""Which replies of a language model are played, and which are asked for."""

import chess
import pytest
import torch

from llmenv import Template
from llmenv.catalog import find_game
from llmenv.games import Games, Starts
from llmenv.players import find_player
from llmenv.playing.table import ONE_ROW
from llmenv.policies import ModelPlayer
from tests.support import models
from tests.support.endpoint import serve

pytest.importorskip("openai")

CHESS = find_game("chess")
AFTER_E4 = "rnbqkbnr/pppppppp/8/8/4P3/8/PPPP1PPP/RNBQKBNR b KQkq - 0 1"


@pytest.fixture(autouse=True)
def direct(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def cut_off(text):
    return {"message": {"role": "assistant", "content": text}, "finish_reason": "length"}


def played(reply, position=None, game=CHESS, **options):
    """The move that an endpoint which always gives `reply` plays, and how many requests that takes."""
    with serve(lambda _: reply) as server:
        player = find_player(server.url, game, **options)
        move = player(Games.at(Starts.of(game, [position]), torch.tensor([0])), ONE_ROW)
        player.close()
    return game.notation(game.plain).words[move], len(server.requests)


@pytest.mark.parametrize("reply", ["I play **e2e4**.", "<answer>e2-e4</answer>", "<think>d4?</think>Final answer: e4"])
def test_a_legal_move_is_played_in_any_spelling(reply):
    assert played(reply) == ("e2e4", 1)


@pytest.mark.parametrize(
    "reply",
    [
        cut_off("I play **e2e4**."),
        "<think>I play **e2e4**.",
        {"message": {"content": None, "refusal": "I play **e2e4**."}},
        "I play **e2e5**.",
    ],
)
def test_a_draft_a_refusal_or_an_illegal_move_uses_up_the_tries(reply):
    assert played(reply) == ("", 5)


@pytest.mark.parametrize(
    ("notation", "answer", "move"),
    [
        ("mirrored", "Ng1f3", "g8f6"),
        ("mirrored", "Ng8f6", ""),
        ("mirrored", "Nf6", ""),
        ("pieces", "e2e4", "e7e5"),
        ("pieces", "e7e5", ""),
        ("pieces", "P:Pg1f3", ""),
        ("pieces", "B:Bg1f3", ""),
    ],
)
def test_a_mirrored_answer_is_read_on_the_mirrored_board_and_with_the_piece_that_it_names(notation, answer, move):
    style = Template("{position}", "<a>{move}</a>", notation, chat=True)
    assert played(f"<a>{answer}</a>", AFTER_E4, format=style)[0] == move
    assert CHESS.review(AFTER_E4, answer, notation, False).readable == bool(move)


def test_another_game_takes_a_move_without_its_markers():
    game, style = find_game("connect4"), Template("{position}", "<a>{move}</a>", chat=True)
    word = game.list_moves(game.parse([None]), game.plain)[0][3]
    assert (played(word, game=game, format=style), played("9", game=game, format=style)) == ((word, 1), ("", 5))


@pytest.mark.parametrize(("format", "requests"), [("chat", 1), ("dialogue", 5)])
def test_at_temperature_0_only_a_retry_with_feedback_is_asked_for(format, requests):
    assert played("<answer>Ke2</answer>", format=format, temperature=0) == ("", requests)


@pytest.mark.parametrize(("text", "move", "attempts"), [(" e2e4 ", "e2e4", 1), (" e2e5  d4 ", "d2d4", 2)])
def test_the_board_plays_a_local_models_move_in_any_spelling(text, move, attempts, monkeypatch):
    tokenizer, thoughts = models.tokenizer(), []
    player = ModelPlayer(models.model(tokenizer), tokenizer, CHESS, "pgn", temperature=0)
    tokens = iter(tokenizer.convert_tokens_to_ids(list(text)))
    monkeypatch.setattr(player.sampler.sampling, "sample", lambda *_: (torch.tensor([next(tokens)]), torch.zeros(1)))
    with player.configured(on_thought=thoughts.append):
        found = player(Games.at(Starts.of(CHESS, [chess.STARTING_FEN]), torch.tensor([0])), ONE_ROW)
    assert (CHESS.notation("uci").words[found], thoughts[-1].move) == (move, found)
    assert [(each.legal_only, bool(each.rejection)) for each in thoughts[-1].attempts] == (
        [(False, False)] if attempts == 1 else [(False, True), (True, False)]
    )
