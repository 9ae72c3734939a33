import chess
import torch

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
