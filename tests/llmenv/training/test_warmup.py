import chess
import pytest
import torch

from llmenv.games import Record, Starts
from llmenv.games.chess import Chess
from tests.support.runs import build
from tests.support.stockfish import needs_stockfish

MATE = "6k1/5ppp/8/8/8/8/8/R3K3 w - - 0 1"


@pytest.mark.parametrize("teacher", ["search", pytest.param("uci:stockfish,depth=2", marks=needs_stockfish)])
def test_a_teachers_targets_cover_the_legal_moves_and_put_a_mate_first(teacher):
    trainer = build(**{"warmup.teacher": teacher})
    targets = trainer.warmup.source.label(Starts.of(Chess(), [MATE, None]))
    words = Chess().notation("uci").words
    assert words[targets.moves[0, targets.shares[0].argmax()]] == "a1a8" and targets.shares[0].max() > 0.99
    taught = {words[move] for move in targets.moves[1, targets.shares[1] > 0].tolist()}
    assert taught == {move.uci() for move in chess.Board().legal_moves}


def test_the_loss_is_the_cross_entropy_of_plain_passes():
    trainer = build(**{"model.format": "pieces", "warmup.teacher": "search", "warmup.temperature": 2.0})
    targets = trainer.warmup.source.label(Starts.of(Chess(), [MATE, Record(None, ("e2e4",))]))
    trainer.warmup.source.draw, trainer.warmup.batch = lambda _: targets, 2
    player, words, expected = trainer.validator.player, Chess().notation("pieces").words, 0
    for prompt, moves, shares in zip(player.prompts(targets.starts), targets.moves, targets.shares, strict=True):
        for move, share in zip(moves[shares > 0.003].tolist(), shares[shares > 0.003], strict=True):
            answer = player.tokenizer.encode(words[move])
            log_probs = player.model.lm(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 :].log_softmax(1)
            expected -= (share * log_probs[range(3), answer].sum()).item() / 2
    assert trainer.warmup.update(0, 0.0)["loss"] == pytest.approx(expected, rel=1e-4)


def test_the_models_own_games_differ_from_the_teachers():
    def positions(own_share):
        settings = {"warmup.teacher": "search", "warmup.moves": 9, "warmup.own_share": own_share}
        return set(build(**settings).warmup.source.draw(0).starts.state.fens())

    assert positions(0) == positions(0) and len(positions(0) & positions(1)) < len(positions(0)) / 2


@pytest.mark.parametrize("format", ["pgn", "squares"])
def test_puzzles_teach_only_the_solvers_moves(tmp_path, format):
    (tmp_path / "a.csv").write_text(f"PuzzleId,FEN,Moves\na,{chess.STARTING_FEN},f2f3 e7e5 g2g4 d8h4\n")
    targets = build(**{"warmup.file": tmp_path / "a.csv", "model.format": format}).warmup.source.draw(0)
    words = Chess().notation("uci").words
    taught = zip(targets.starts.records(), targets.moves[:, 0].tolist(), strict=True)
    assert {(record.moves, words[move]) for record, move in taught} == {
        (("f2f3",), "e7e5"),
        (("f2f3", "e7e5", "g2g4"), "d8h4"),
    }
