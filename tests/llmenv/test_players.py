import pytest

from llmenv.catalog import find_game
from llmenv.common.errors import InputError
from llmenv.games import Template
from llmenv.players import find_player, game_of
from llmenv.policies import GreedyPlayer
from llmenv.policies.lm.loading import Card, Loaded, save_model
from tests.support import models

CHESS = find_game("chess")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return models.save_model(tmp_path_factory.mktemp("model"))


def test_a_player_passes_through():
    player = find_player("greedy", CHESS)
    assert isinstance(player, GreedyPlayer)
    assert find_player(player, CHESS) is player
    assert game_of("greedy") is game_of("uci:stockfish") is game_of(player) is None


def test_the_card_chooses_game_and_format(tmp_path):
    tokenizer, connect4 = models.tokenizer(), find_game("connect4")
    save_model(tmp_path / "model", Loaded(models.model(tokenizer), tokenizer, Card("connect4", "transcript")))
    assert game_of(tmp_path) == game_of(str(tmp_path)) == "connect4"
    assert find_player(tmp_path, connect4).style == connect4.formats["transcript"]
    assert find_player(tmp_path, connect4, format="grid").style == connect4.formats["grid"]


def test_without_a_card_a_chat_template_chooses_chat(folder, tmp_path):
    assert find_player(folder, CHESS).style == CHESS.formats["chat"]
    (models.save_model(tmp_path) / "chat_template.jinja").unlink()
    assert find_player(tmp_path, CHESS).style == CHESS.formats["pgn"]


def test_the_prompt_can_be_changed(folder):
    listed = find_player(folder, CHESS, format="fen", list_moves=True).style
    assert listed.text == "FEN: {position}\nLegal moves: {legal_moves}\nMove:"
    own = find_player(folder, CHESS, format="pgn", template="{board}", answer="I choose {move}!").style
    assert (own.text, own.chat) == ("{board}\n", False)
    assert find_player(folder, CHESS, template="{board}").style == Template("{board}", "{move}", chat=True)
    marked = find_player(folder, CHESS, answer="I choose {move}!", reasoning=9).style
    assert (marked.opener, marked.closer, marked.reasoning, marked.chat) == ("I choose", "!", 9, True)
    assert "I choose MOVE!" in marked.text
    assert "<answer>" not in marked.text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"format": "morse"}, "unknown format"),
        ({"format": "pgn", "list_moves": True}, "need a template"),
        ({"template": "Your move?"}, "must show the game"),
        ({"answer": "no move"}, "exactly once"),
        ({"temperature": -1}, "temperature"),
        ({"device": "cuda:99"}, "not available"),
    ],
)
def test_bad_options_are_bad_input(folder, options, cause):
    with pytest.raises(InputError, match=cause):
        find_player(folder, CHESS, **options)


def test_an_engine_plays_only_chess():
    with pytest.raises(InputError, match="plays chess"):
        find_player("uci:stockfish", find_game("connect4"))
