import chess
import pytest
import torch

from llmenv.catalog import find_game
from llmenv.evaluation import evaluate
from llmenv.games import Starts, Template
from llmenv.policies.lm.player import ModelPlayer
from tests.support import models

CHESS = find_game("chess")
FENS = ["6k1/5ppp/8/8/8/8/8/R3K3 w - - 0 1", "7k/8/8/8/8/8/p7/4K3 b - - 0 9", "6k1/5ppp/8/8/8/8/8/R3K3 w - - 0 1"]


@torch.no_grad()
def plain_mass(lm, tokenizer, fen, closer, temperature):
    """One plain pass for each spelling of each of python-chess's legal moves."""
    board, total = chess.Board(fen), 0.0
    prompt = tokenizer(f"{fen}:")["input_ids"]
    pieces = [tokenizer.decode([token]) for token in range(len(tokenizer))]
    enders = [tokenizer.eos_token_id, *(token for token, piece in enumerate(pieces) if piece[:1].isspace())]
    for san in map(board.san, board.legal_moves):
        for word in {san, san.rstrip("+#"), san.replace("#", "+")}:
            answer = tokenizer(f" {word}{closer}")["input_ids"]
            logits = lm(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 :].double()
            probs = (logits / temperature).softmax(1)
            total += float(probs[range(len(answer)), answer].prod() * (1 if closer else probs[-1, enders].sum()))
    return total


@pytest.mark.parametrize(
    ("kind", "architecture", "closer", "temperature"),
    [("characters", "gpt2", "", 1.0), ("bpe", "llama", "", 0.7), ("bpe", "gpt2", "!", 1.0), ("bpe", "bloom", "", 1.0)],
)
def test_the_mass_is_the_sum_over_plain_passes(kind, architecture, closer, temperature):
    tokenizer, style = models.tokenizer(kind), Template("{position}:", " {move}" + closer)
    lm = models.model(tokenizer, architecture)
    found = ModelPlayer(lm, tokenizer, CHESS, style, temperature=temperature).legal_mass(Starts.of(CHESS, FENS))
    assert found == pytest.approx(
        [plain_mass(lm, tokenizer, fen, closer, temperature) for fen in FENS], rel=1e-3, abs=0
    )


def test_the_mass_agrees_with_a_large_sample_on_characters(half_taught):
    validity = evaluate(half_taught(), plies=(0, 3), limit=8, samples=500, attempts=1).validity
    assert 0.1 < validity.legal_rate < 0.9
    assert validity.legal_mass.value == pytest.approx(validity.legal_rate, abs=3.5 * (0.25 / 4000) ** 0.5)
