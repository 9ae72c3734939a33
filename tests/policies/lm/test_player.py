import chess
import pytest
import torch
from tokenizers import Regex, Tokenizer
from tokenizers.decoders import Fuse
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Split
from transformers import TokenizersBackend

from llmenv import InputError
from llmenv.games import Games, Record, Starts
from llmenv.games.chess import Chess
from llmenv.games.match import play_out
from llmenv.policies import ModelPlayer, RandomPlayer
from tests.support import models

TOKENIZER = models.tokenizer()


def test_a_game_longer_than_the_context_goes_on():
    lm = models.model(TOKENIZER, max_position_embeddings=160)
    games = Games(Chess(), 2)
    games.side = torch.tensor([0, 1])
    list(play_out(games, ModelPlayer(lm, TOKENIZER, Chess(), "pgn", legal_only=True), RandomPlayer(), 25))
    assert games.played.tolist() == [50, 51]
    for record in games.records():
        board = chess.Board()
        for move in record.moves:
            board.push_uci(move)
        assert board.fen() in games.state.fens()


def test_a_model_that_finds_no_legal_move_resigns_after_its_attempts():
    player = ModelPlayer(models.model(TOKENIZER), TOKENIZER, Chess(), attempts=3)
    games = Games(Chess(), 1, Starts.of(Chess(), [Record(None, ("e2e4",))]))
    attempts = [reply for _, reply in player.replies(games, games.live, torch.tensor([0]))]
    assert [attempt.move for attempt in attempts] == [0, 0, 0]
    games = Games(Chess(), 1)
    list(play_out(games, player, RandomPlayer(), 5))
    assert games.endings() == ["forfeit"]
    assert games.result(0).tolist() == [-1]


def test_a_tokenizer_that_cannot_spell_a_fen_gets_the_end_of_a_long_game():
    letters = " #+-.0123456789;=BKNOQRabcdefghx"
    backend = Tokenizer(WordLevel({letter: number for number, letter in enumerate(letters)}))
    backend.pre_tokenizer, backend.decoder = Split(Regex("."), "isolated"), Fuse()
    tokenizer = TokenizersBackend(tokenizer_object=backend)
    player = ModelPlayer(models.model(tokenizer, max_position_embeddings=64), tokenizer, Chess(), "chessgpt")
    board = models.random_game(0, 40)
    (prompt,) = player.prompts(Starts.of(Chess(), [Record(None, tuple(map(str, board.move_stack)))]))
    assert len(prompt) > 50 and f"{chess.Board().variation_san(board.move_stack)} 21.".replace(". ", ".").endswith(
        tokenizer.decode(prompt)
    )
    with pytest.raises(InputError, match="games with their moves"):
        player.prompts(Starts.of(Chess(), [board.fen()]))
